"""The recipe for a Redis primary, its replica and three Sentinels."""

from collections.abc import Sequence
from pathlib import Path

from unimq import Unavailable
from unimq.testing.local import LocalNode
from unimq.testing.ports import HOST
from unimq.testing.redis_replicas import DOWN_AFTER_MS, Ask, ReplicatedRedis, check_in_sync
from unimq.testing.redis_server import quoted

SERVICE = "unimq"


def sentinel_directives(port: int, sentinels: Sequence[int], nodes: Sequence[int]) -> list[str]:
    """Each is told of the others and of the replica, which it would take up to 10 s to discover."""
    return [
        f"sentinel myid {port:040}",
        f"sentinel monitor {SERVICE} {HOST} {nodes[0]} {len(sentinels) // 2 + 1}",
        f"sentinel down-after-milliseconds {SERVICE} {DOWN_AFTER_MS}",
        # After a split vote, Sentinel waits twice this long.
        f"sentinel failover-timeout {SERVICE} {DOWN_AFTER_MS}",
        *(f"sentinel known-replica {SERVICE} {HOST} {replica}" for replica in nodes[1:]),
        *(
            f"sentinel known-sentinel {SERVICE} {HOST} {each} {each:040}"
            for each in sentinels
            if each != port
        ),
    ]


def named_primary(ask: Ask, sentinels: Sequence[int]) -> int:
    """The port that most Sentinels give, whether or not anything answers there."""
    named = [int(ask(port, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", SERVICE)[1]) for port in sentinels]
    return max(named, key=named.count)


def serving_primary(ask: Ask, sentinels: Sequence[int], running: Sequence[int]) -> int:
    port = named_primary(ask, sentinels)
    if port not in running or ask(port, "ROLE")[0] != "master":
        raise Unavailable("the primary that Sentinel names is away")
    return port


def check_watched(ask: Ask, sentinels: Sequence[int], running: Sequence[int]) -> None:
    """Every Sentinel must have a link to these nodes and to its peers, or it could not fail over."""
    primary = serving_primary(ask, sentinels, running)
    replicas = [port for port in running if port != primary]
    for port in replicas:
        check_in_sync(ask, primary, port)
    wanted = {(primary, "master"), *((port, "slave") for port in replicas)}
    for port in sentinels:
        entries = [
            ask(port, "SENTINEL", "MASTER", SERVICE),
            *ask(port, "SENTINEL", "REPLICAS", SERVICE),
            *ask(port, "SENTINEL", "SENTINELS", SERVICE),
        ]
        states = [dict(zip(entry[::2], entry[1::2], strict=True)) for entry in entries]
        seen = {(int(state["port"]), state["flags"]) for state in states}
        if not seen >= wanted | {(peer, "sentinel") for peer in sentinels if peer != port}:
            raise Unavailable(f"the Sentinel on port {port} sees {sorted(seen)}")


class SentinelServer(ReplicatedRedis):
    def launch(self) -> None:
        self.sentinel_ports = [self.port, self.reserve_ports(), self.reserve_ports()]
        self.node_ports = [self.reserve_ports(), self.reserve_ports()]
        self.url = self.make_url(
            "redis+sentinel", "rediss+sentinel", at=self.sentinel_ports, path=f"/{SERVICE}/0"
        )
        for index in range(len(self.node_ports)):
            self.spawn_node(index, self._configure_under(self.node_ports[0], index))
        for index, port in enumerate(self.sentinel_ports):
            watching = sentinel_directives(port, self.sentinel_ports, self.node_ports)
            config = self.write(f"sentinel-{index}.conf", *self.access(port), *watching, *self._logins())
            self.spawn(f"sentinel-{index}", [self.program(), config, "--sentinel"], port, main=False)

    def _configure_under(self, primary: int, index: int) -> Path:
        following = [] if self.node_ports[index] == primary else [f"replicaof {HOST} {primary}"]
        return self.configure_node(index, *following)

    def _logins(self) -> list[str]:
        if not self.options.credentials:
            return []
        user, password = map(quoted, self.options.credentials)
        return [
            f"sentinel auth-user {SERVICE} {user}",
            f"sentinel auth-pass {SERVICE} {password}",
            f"sentinel sentinel-user {user}",
            f"sentinel sentinel-pass {password}",
        ]

    def prepare(self, index: int) -> None:
        # Left to Sentinel, a deposed primary would take writes for its first ten seconds.
        self._configure_under(named_primary(self.ask, self.sentinel_ports), index)

    def is_deposed(self, index: int) -> bool:
        primary = named_primary(self.ask, self.sentinel_ports)
        return primary != self.node_ports[index] and primary in self.running_ports()

    def check_replaced(self, index: int) -> None:
        if self.running_ports() and named_primary(self.ask, self.sentinel_ports) == self.node_ports[index]:
            raise Unavailable("Sentinel has not promoted the replica")

    def leader(self) -> LocalNode:
        return self.node_at(serving_primary(self.ask, self.sentinel_ports, self.running_ports()))

    def ping(self) -> None:
        check_watched(self.ask, self.sentinel_ports, self.running_ports())
