"""Choosing a master and a queue for each message, and sending."""

import random
import zlib
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from unimq.port import Address, Error, Missing, Refused, StoredWeakly, Unavailable, steady_time
from unimq.record import Record
from unimq_rocketmq import admin, names, order_keys
from unimq_rocketmq.batching import STORED_WEAKLY, Batch, batches
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.order_keys import Slot
from unimq_rocketmq.remoting import QUIET, Channel, Reply, Status

#: A publisher stays on one queue this long, so that a small flow arrives in the order it was sent.
_MESSAGES_PER_TURN = 1000
#: The broker gives up on a send that has been queued for 200 ms.
_TIMERS_AT_ONCE = 64
#: A master that has failed gets only its own order keys for this long.
_AVOIDED = 5
#: Failures this far apart are separate troubles.
_FORGOTTEN = 60
#: In heartbeats: how long order keys wait for a master that has no replica.
_GRACE = 0.3

_Line = deque[tuple[Slot, Batch]]


def send(cluster: Cluster, address: Address, records: Sequence[Record]) -> dict[int, Error]:
    """After an error the core sends the same records again, so those that were stored are remembered."""
    topic = names.target(address)
    shares = {share.master: share for share in cluster.route(topic) if share.write_queues}
    if not shares:
        raise Refused(f"the RocketMQ topic {topic!r} is not writable")
    memory = cluster.endpoint.memory
    outcomes: dict[int, Error | None] = {}
    if earlier := memory.pop(("stored", topic), None):
        outcomes = {i: earlier[id(record)][1] for i, record in enumerate(records) if id(record) in earlier}
    try:
        _Sending(cluster, address, shares, records, outcomes).run()
    except Error as error:
        # Each record is held too, so that no other takes its id().
        memory["stored", topic] = {
            id(records[index]): (records[index], outcome)
            for index, outcome in outcomes.items()
            if not outcome or isinstance(outcome, StoredWeakly)
        }
        if isinstance(error, Missing):
            cluster.forget(topic)
        raise
    return {index: error for index, error in outcomes.items() if error}


class _Trouble(NamedTuple):
    """A master's run of failures to take one topic's messages."""

    since: float
    last: float


class _Sending:
    """One call's records. What a master does not take goes to another, unless its order counts."""

    def __init__(
        self,
        cluster: Cluster,
        address: Address,
        shares: dict[str, Share],
        records: Sequence[Record],
        outcomes: dict[int, Error | None],
    ) -> None:
        topic = names.target(address)
        self._cluster, self._topic = cluster, topic
        #: Those of the masters that have not failed.
        self._shares = shares
        #: Any group of a topic may be ordered, and so may a source that this client has not declared.
        self._keys_can_move = address.kind != "topic" and not (address.ordered or address.never_declare)
        self._records, self._outcomes = records, outcomes
        self._began = steady_time()
        self._failed: dict[str, Error] = {}
        self._troubles: dict[str, _Trouble] = cluster.endpoint.memory.setdefault(("troubles", topic), {})

    def run(self) -> None:
        while len(self._outcomes) < len(self._records):
            if not self._shares:
                self._give_up()
                return
            by_slot = self._slots(self._free_slot())
            if not (lines := self._lines(by_slot)):
                self._strand(by_slot)
                return
            self._send(lines)

    def _free_slot(self) -> Slot:
        memory, topic, usable = self._cluster.endpoint.memory, self._topic, list(self._shares.values())
        sent = memory.get(("sent", topic)) or random.randrange(1, 1000) * _MESSAGES_PER_TURN
        memory["sent", topic] = sent + len(self._records)
        if self._troubles:
            recent = {
                name for name, it in self._troubles.copy().items() if steady_time() - it.last < _AVOIDED
            }
            usable = [share for share in usable if share.master not in recent] or usable
        turn, place = divmod(sent // _MESSAGES_PER_TURN, len(usable))
        return Slot(usable[place].master, turn % usable[place].write_queues)

    def _slots(self, free: Slot) -> dict[Slot, list[int]]:
        """For the records that have no outcome yet."""
        by_slot: dict[Slot, list[int]] = {}
        has_keys = any(record.order_key for record in self._records)
        keyed = order_keys.slots(self._cluster, self._topic) if has_keys else []
        for index, record in enumerate(self._records):
            if index not in self._outcomes:
                slot = keyed[zlib.crc32(record.order_key.encode()) % len(keyed)] if record.order_key else free
                if self._keys_can_move and slot.master not in self._shares:
                    slot = free
                by_slot.setdefault(slot, []).append(index)
        return by_slot

    def _lines(self, by_slot: dict[Slot, list[int]]) -> list[_Line]:
        """The broker reorders requests that are in flight together, so each line has one at a time."""
        lines: list[_Line] = []
        timers = []
        for slot, indexes in by_slot.items():
            if slot.master not in self._shares:
                continue
            line: _Line = deque()
            lines.append(line)
            for batch in batches(self._records, indexes):
                if batch.is_timer:
                    timers.append((slot, batch))
                else:
                    line.append((slot, batch))
        for at in range(min(len(timers), _TIMERS_AT_ONCE)):
            lines.append(deque(timers[at::_TIMERS_AT_ONCE]))
        return lines

    def _send(self, lines: list[_Line]) -> None:
        cluster = self._cluster
        busy_since: dict[str, float] = {}
        while lines := [line for line in lines if line and line[0][0].master in self._shares]:
            sent = []
            for line in lines:
                (master, queue), batch = line[0]
                if not (share := self._shares.get(master)):
                    continue
                try:
                    channel = cluster.channel(share.address)
                    # An operator may have taken queues away since the order keys were fixed.
                    sent.append((line, channel, batch.send(channel, self._topic, queue % share.write_queues)))
                except Unavailable as error:
                    self._fail(master, error)
            missing, busy = None, ""
            # Every answer is heard before anything is raised, because each may say that its batch is stored.
            for line, channel, request in sent:
                (master, _), batch = line[0]
                try:
                    if (reply := request.reply or channel.wait(request)).status == Status.BUSY:
                        busy = f"RocketMQ is too busy: {reply.remark}"
                        if steady_time() - busy_since.setdefault(master, steady_time()) > QUIET:
                            # A master that has become a replica says this too.
                            cluster.watch(channel)
                            if self._shares.keys() - {master}:
                                raise Unavailable(busy)
                    else:
                        outcome = self._outcome(master, channel, batch, reply)
                        self._outcomes.update(dict.fromkeys(batch.indexes, outcome))
                        busy_since.pop(master, None)
                        line.popleft()
                except (Unavailable, Refused) as error:
                    self._fail(master, error)
                except Missing as error:
                    missing = error
            if missing:
                raise missing
            if busy:
                cluster.pause(0.005, busy)

    def _outcome(self, master: str, channel: Channel, batch: Batch, reply: Reply) -> Error | None:
        """Raises if this master takes no messages for now."""
        if reply.status == Status.OK or (
            reply.status == Status.NOT_COPIED
            and master in self._cluster.replicated
            and self._is_copied_later(channel, batch, reply)
        ):
            self._cluster.vouch_for(master, channel)
            if self._troubles and master not in self._failed:
                self._troubles.pop(master, None)
            return None
        if cause := STORED_WEAKLY.get(reply.status):
            self._note_trouble(master)
            return StoredWeakly(
                f"RocketMQ stored the message but {cause} (code {reply.status}). "
                "It will be delivered unless that master fails; "
                "with dedup it is safe to send again under its id"
            )
        error = reply.error()
        if "timerWheelEnable" in reply.remark:
            return Refused(f"{error}. Delays and retries need timerWheelEnable=true")
        if isinstance(error, Refused) and reply.status != Status.DENIED:
            return error
        raise error

    def _is_copied_later(self, channel: Channel, batch: Batch, reply: Reply) -> bool:
        """Under a controller, a message is indexed once the replicas have it or have been given up."""
        topic, queue = (names.TIMERS, 0) if batch.is_timer else (self._topic, int(reply.fields["queueId"]))

        def is_indexed() -> bool:
            end = channel.wait(*admin.ask_ends(channel, topic, [queue]))
            if end.status == Status.DENIED:
                raise Unavailable(f"a replica of {channel.address} is behind")
            return (admin.offset_in(end) or 0) >= int(reply.fields["queueOffset"]) + len(batch.indexes)

        if is_indexed():
            # Either a moment ago, or because this master does not wait for that.
            return self._has_controller(channel)
        self._cluster.endpoint.memory["controlled", channel.address] = True
        while not is_indexed():
            self._cluster.watch(channel)
            self._cluster.pause(0.05, f"a replica of {channel.address} is behind")
        return True

    def _has_controller(self, channel: Channel) -> bool:
        if ("controlled", channel.address) in self._cluster.endpoint.memory:
            return True
        return admin.settings(channel).get("allAckInSyncStateSet") == "true" and admin.has_controller(channel)

    def _fail(self, master: str, error: Error) -> None:
        self._shares.pop(master, None)
        self._failed.setdefault(master, error)
        self._note_trouble(master)

    def _note_trouble(self, master: str) -> float:
        """Returns for how long it has lasted."""
        now, known = steady_time(), self._troubles.get(master)
        since = known.since if known and now - known.last < _FORGOTTEN else self._began
        self._troubles[master] = _Trouble(since, now)
        return now - since

    def _give_up(self) -> None:
        """No master takes anything."""
        for error in self._failed.values():
            if isinstance(error, Unavailable):
                raise error
        for index in range(len(self._records)):
            self._outcomes.setdefault(index, error)

    def _strand(self, by_slot: dict[Slot, list[int]]) -> None:
        """An order key cannot move. Raising keeps it waiting, but all that follows it to this topic too."""
        cluster = self._cluster
        for master, _ in by_slot:
            cause = self._failed.get(master)
            if isinstance(cause, Refused):
                continue
            if master in cluster.replicated:
                grace = cluster.endpoint.patience
            else:
                grace = cluster.endpoint.heartbeat * _GRACE if cause else 0
            if self._note_trouble(master) < grace:
                raise _stranded(master, cause)
        for (master, _), indexes in by_slot.items():
            cause = self._failed.get(master)
            error = cause if isinstance(cause, Refused) else _stranded(master, cause)
            self._outcomes.update(dict.fromkeys(indexes, error))


def _stranded(master: str, cause: Error | None) -> Unavailable:
    why = f"takes no messages ({cause})" if cause else "is down"
    return Unavailable(f"the master {master!r} {why}, and an order key cannot move")
