"""The recipe for Redis Cluster: three masters, each with a replica."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from unimq import Unavailable
from unimq.testing.local import LocalNode
from unimq.testing.ports import HOST
from unimq.testing.redis_replicas import DOWN_AFTER_MS, Ask, ReplicatedRedis, check_in_sync

#: Fewer masters have no majority once one is lost. Node `n + SHARDS` is the first replica of node `n`.
SHARDS = 3
_SLOTS = 16384


class Peer(NamedTuple):
    id: str
    flags: set[str]
    master_id: str
    has_slot_0: bool


def cluster_directives(port: int) -> list[str]:
    return [
        "cluster-enabled yes",
        f"cluster-config-file nodes-{port}.conf",
        f"cluster-node-timeout {DOWN_AFTER_MS}",
        "cluster-replica-validity-factor 0",
    ]


def peers(ask: Ask, port: int) -> dict[int, Peer]:
    """What one node knows of all of them, by port."""
    lines = [line.split() for line in ask(port, "CLUSTER", "NODES").splitlines()]
    return {
        int(address.partition("@")[0].rpartition(":")[2]): Peer(
            name,
            set(flags.split(",")) - {"myself"},
            master,
            any(each.split("-")[0] == "0" for each in rest[4:]),
        )
        for name, address, flags, master, *rest in lines
    }


def introduce(ask: Ask, ports: Sequence[int]) -> None:
    for shard, port in enumerate(ports[:SHARDS]):
        ask(port, "CLUSTER", "ADDSLOTSRANGE", _SLOTS * shard // SHARDS, _SLOTS * (shard + 1) // SHARDS - 1)
    for epoch, port in enumerate(ports, 1):
        ask(port, "CLUSTER", "SET-CONFIG-EPOCH", epoch)
    for port, other in combinations(ports, 2):
        ask(port, "CLUSTER", "MEET", HOST, other, other + 1)


def assign_replicas(ask: Ask, ports: Sequence[int]) -> None:
    """It fails until the nodes have met, and can be repeated."""
    for master, replica in zip(ports[:SHARDS], ports[SHARDS:], strict=True):
        if ask(replica, "ROLE")[0] == "master":
            ask(replica, "CLUSTER", "REPLICATE", ask(master, "CLUSTER", "MYID"))


def check_up(ask: Ask, port: int) -> None:
    if "cluster_state:ok" not in ask(port, "CLUSTER", "INFO"):
        raise Unavailable(f"the node on port {port} says that the cluster is down")


def first_master(ask: Ask, running: Sequence[int]) -> int:
    """The port of the master of slot 0, once all the running nodes agree that it serves."""
    named = set()
    for port in running:
        check_up(ask, port)
        named |= {each for each, peer in peers(ask, port).items() if peer.has_slot_0}
    if len(named) != 1 or not named <= set(running):
        raise Unavailable("the first shard has no master")
    return named.pop()


def check_settled(ask: Ask, running: Sequence[int]) -> None:
    """Masters vote only for a replica that they know as one, so all must see each other alike."""
    views = [peers(ask, port) for port in running]
    for port in running:
        check_up(ask, port)
        peer = views[0].get(port)
        if not peer or peer.flags not in ({"master"}, {"slave"}) or any(v.get(port) != peer for v in views):
            raise Unavailable(f"the nodes do not agree about the one on port {port}")
    masters = {views[0][port].id: port for port in running if "master" in views[0][port].flags}
    if len(masters) != SHARDS:
        raise Unavailable(f"the cluster has {len(masters)} masters")
    for port in set(running) - set(masters.values()):
        check_in_sync(ask, masters.get(views[0][port].master_id, 0), port)


class ClusterServer(ReplicatedRedis):
    def launch(self) -> None:
        self.node_ports = [self.reserve_ports(2) for _ in range(2 * SHARDS)]
        self.port = self.node_ports[0]
        self.url = self.make_url("redis+cluster", "rediss+cluster", at=self.node_ports)
        secured = ["tls-cluster yes"] if self.options.tls else []
        for index, port in enumerate(self.node_ports):
            # The usual port for the nodes' own talk, 10,000 higher, is not reserved.
            lines = [*cluster_directives(port), f"cluster-port {port + 1}", *secured]
            self.spawn_node(index, self.configure_node(index, *lines))
        self.wait_until(self._ping_each)
        introduce(self.ask, self.node_ports)
        self.wait_until(lambda: assign_replicas(self.ask, self.node_ports))

    def _ping_each(self) -> None:
        for port in self.node_ports:
            self.ask(port, "PING")

    def _away_masters(self, running: Sequence[int]) -> dict[int, bool]:
        """For each master that is killed or frozen, whether a replica of it runs."""
        view = peers(self.ask, running[0])
        followed = {view[port].master_id for port in running}
        serving = {port for _, _, (_, port, *_), *_ in self.ask(running[0], "CLUSTER", "SLOTS")}
        return {port: view[port].id in followed for port in serving.difference(running)}

    def check_replaced(self, index: int) -> None:
        away = self._away_masters(running) if (running := self.running_ports()) else {}
        # With a second master away, there is no majority to promote anything.
        if away == {self.node_ports[index]: True}:
            raise Unavailable("the cluster has not promoted the replica")

    def leader(self) -> LocalNode:
        return self.node_at(first_master(self.ask, self.running_ports()))

    def ping(self) -> None:
        check_settled(self.ask, self.running_ports())
