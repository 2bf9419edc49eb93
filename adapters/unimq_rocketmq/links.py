"""One connection's channels, and the servers that the client has stopped waiting for.

A frozen server resets no connection. So where another server can do the work, one that leaves a ping
unanswered is *silent*, for all of the client's connections, until it answers.
"""

from contextlib import suppress
from typing import NamedTuple

from unimq.net import Network
from unimq.port import Deadline, Endpoint, Unavailable, steady_time
from unimq_rocketmq.remoting import Channel

_TO_CONNECT = 2.0
_AFTER_REFUSAL = 1.0
#: A caller waits this long for a silent server to accept a new connection, and then to answer on it...
_TO_PROBE = 0.25
#: ...and only one of the client's callers in this long does.
_BETWEEN_PROBES = 3.0


class _Silence(NamedTuple):
    since: float
    why: str
    next_probe: Deadline


class Links:
    def __init__(self, endpoint: Endpoint, network: Network) -> None:
        self._endpoint, self._network = endpoint, network
        self._silent: dict[str, _Silence] = endpoint.memory.setdefault("silent", {})
        self._refused: dict[str, tuple[Deadline, str]] = {}
        self._to_answer = max(1.5, 0.15 * endpoint.heartbeat)
        self.channels: dict[str, Channel] = {}

    def is_silent(self, address: str) -> bool:
        return address in self._silent

    def channel(self, address: str, *, can_spare: bool) -> Channel:
        """A caller that can spare this server is not kept waiting if it is silent."""
        if self._silent and (silence := self._silent.get(address)):
            if self._has_answered(address, silence, may_probe=can_spare):
                self._silent.pop(address, None)
            elif can_spare:
                raise Unavailable(silence.why)
        channel = self.channels.get(address)
        if channel and not channel.stream.failure:
            return channel
        if (refusal := self._refused.get(address)) and refusal[0].left:
            raise Unavailable(refusal[1])
        slow = Deadline(_TO_CONNECT * 0.9)
        try:
            return self._connect(address, _TO_CONNECT)
        except Unavailable as error:
            self._refused[address] = Deadline(_AFTER_REFUSAL), str(error)
            if can_spare and not slow.left:
                self._give_up(address, str(error))
            raise

    def _connect(self, address: str, timeout: float) -> Channel:
        host, _, port = address.rpartition(":")
        channel = Channel(self._network, self._endpoint, host.strip("[]"), int(port), timeout)
        channel.address, self.channels[address] = address, channel
        return channel

    def _has_answered(self, address: str, silence: _Silence, *, may_probe: bool) -> bool:
        channel = self.channels.get(address)
        if channel and not channel.stream.failure:
            return not channel.unanswered_for() and channel.answered_at > silence.since
        if not may_probe or silence.next_probe.left:
            return False
        silence.next_probe.reset(_BETWEEN_PROBES)
        with suppress(Unavailable):
            channel, patience = self._connect(address, _TO_PROBE), Deadline(_TO_PROBE)
            channel.unanswered_for()
            self._network.wait(channel.stream, channel.read, lambda: channel.answered_at or not patience.left)
            return bool(channel.answered_at)
        return False

    def watch(self, channel: Channel) -> None:
        """For a quiet server that the caller can spare. Raises once it counts as silent."""
        if channel.unanswered_for() > self._to_answer:
            self._give_up(channel.address, why := f"{channel.address} has stopped answering")
            self.close(channel.address, why)
            raise Unavailable(why)

    def _give_up(self, address: str, why: str) -> None:
        self._silent[address] = _Silence(steady_time(), why, Deadline(0))

    def close(self, address: str, why: str) -> None:
        if channel := self.channels.pop(address, None):
            channel.stream.close(Unavailable(why))
