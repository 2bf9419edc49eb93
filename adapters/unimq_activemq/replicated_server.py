"""The recipe for a primary and a standby on one store.

Whichever holds the store's file lock is the primary. The other does not listen until it gets the lock.
A frozen primary keeps the lock, so nobody leads until it is thawed or killed. A lease would let the
standby in, but nothing stops the first from writing to the same journal when it wakes.
"""

from collections.abc import Iterable, Mapping

from unimq import ConfigError, Unavailable
from unimq.adapter import find_adapter
from unimq.port import Deadline
from unimq.testing.local import LocalNode
from unimq.testing.server import Setting, as_text
from unimq_activemq import probes
from unimq_activemq.server import ActiveMQServer

NAMES = ("activemq-1", "activemq-2")
#: In the log of a node that waits for the store.
LOCKED = b" is locked"
_FOR_FAILOVER = {
    # In milliseconds. A stock standby tries the lock every 10 s.
    "persistenceAdapter.locker.lockAcquireSleepInterval": 100,
    # Taking over from a killed primary is a crash recovery, which can skip messages after a compaction.
    "persistenceAdapter.enableAckCompaction": False,
}
_TO_ANSWER = 1.0


def pair_settings(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    for name in ("persistent", "persistenceAdapter.useLock"):
        if as_text(settings).get(name) == "false":
            raise ConfigError(f"with {name}=false both nodes would be primaries. Leave that setting out")
    # Ours come last, because the locker keeps the store's folder as it is when first touched.
    return {**settings, **{name: value for name, value in _FOR_FAILOVER.items() if name not in settings}}


def primary(url: str, running: Iterable[int]) -> int:
    """Which of these hosts of the URL takes clients."""
    endpoints = find_adapter(url)[1]
    for index in running:
        if probes.answering(endpoints[index], Deadline(_TO_ANSWER), _TO_ANSWER) is not None:
            return index
    raise Unavailable("no ActiveMQ node both holds the store's lock and answers")


class ActiveMQPair(ActiveMQServer):
    def launch(self) -> None:
        self.configure(pair_settings(self.options.settings))
        ports = self.port, self.reserve_ports()
        openwire_urls = [self.new_openwire_url() for _ in ports]
        self.url = self.make_url("stomp", "stomp+ssl", at=ports)
        self.openwire_url = f"failover:({','.join(openwire_urls)})"
        for index, (name, port, openwire_url) in enumerate(zip(NAMES, ports, openwire_urls, strict=True)):
            self.spawn(name, self.command(name, port, openwire_url), None)
            if index == 0:
                self.wait_until(self.ping)

    def leader(self) -> LocalNode:
        running = [index for index, node in enumerate(self.nodes) if node.is_running]
        return self.nodes[primary(self.url, running)]

    def ping(self) -> None:
        leader = self.leader()
        for node in self.nodes:
            if node is not leader and not _has_waited(node):
                raise Unavailable(f"{node.process.name} does not wait for the store's lock yet")

    def ping_node(self, index: int) -> None:
        """There is nothing to catch up with, as the store is shared."""
        node, other = self.nodes[index], self.nodes[1 - index]
        if not _has_waited(node):
            primary(self.url, [index])
        elif not other.frozen:
            self.leader()


def _has_waited(node: LocalNode) -> bool:
    """Whether its present process has found the store locked. Only the log shows that."""
    _, begun, since = node.process.log.read_bytes().rpartition(b"Process %d begins" % node.process.pid)
    return bool(begun) and LOCKED in since
