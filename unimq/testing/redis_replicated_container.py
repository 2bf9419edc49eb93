"""The recipes for Redis under Sentinel, and for Redis Cluster, in containers."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from unimq.dedup import open_store
from unimq.testing import redis_container
from unimq.testing.ports import HOST
from unimq.testing.recipe import Container, Running, network, running, text
from unimq.testing.redis_cluster import SHARDS, check_settled, cluster_directives, first_master
from unimq.testing.redis_replicas import REPLICATION
from unimq.testing.redis_sentinel import SERVICE, check_watched, sentinel_directives, serving_primary
from unimq.testing.redis_server import ask_redis, directives
from unimq.testing.server import Setting

_SENTINELS = 3


def _node(name: str, port: int, network_of: str, lines: Sequence[str]) -> Container:
    config = f"/etc/unimq/{name}.conf"
    return Container(
        name=name,
        command=["redis-server", config],
        health=["sh", "-c", f"redis-cli -p {port} ping | grep -q PONG"],
        files={config: text("protected-mode no", f"port {port}", *lines)},
        data="/data",
        network_of=network_of,
    )


def _on_a_copy(node: Container, option: str = "") -> Container:
    """Sentinel notes who leads in the configuration files, which must therefore outlast the containers."""
    [config], copy = node.files, "/data/redis.conf"
    script = f"[ -e {copy} ] || cp {config} {copy}; exec redis-server {copy} {option}".strip()
    return replace(node, user="redis", entry_point=["sh", "-c"], command=[script])


def _under_sentinel(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    shared, sentinels, nodes = "redis-network", ports[:_SENTINELS], ports[_SENTINELS:]
    containers = [network(shared, ports)]
    for number, port in enumerate(nodes, 1):
        following = [f"replicaof {HOST} {nodes[0]}"] if number > 1 else []
        lines = list(dict.fromkeys([*REPLICATION, *following, *directives(settings)]))
        containers.append(_on_a_copy(_node(f"redis-{number}", port, shared, lines)))
    for number, port in enumerate(sentinels, 1):
        node = _node(f"redis-sentinel-{number}", port, shared, sentinel_directives(port, sentinels, nodes))
        containers.append(replace(_on_a_copy(node, "--sentinel"), main=False))
    return containers


def _in_a_cluster(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    shared, common = "redis-cluster-network", list(dict.fromkeys([*REPLICATION, *directives(settings)]))
    nodes = [
        _node(f"redis-cluster-{number}", port, shared, [*cluster_directives(port), *common])
        for number, port in enumerate(ports, 1)
    ]
    is_up = f"redis-cli -p {ports[0]} cluster info | grep -q cluster_state:ok"
    addresses = " ".join(f"{HOST}:{port}" for port in ports)
    # It changes nothing while a node is missing, or once the nodes know each other.
    create = f"redis-cli --cluster create {addresses} --cluster-replicas 1 --cluster-yes"
    founder = network(
        "redis-cluster-founder", (), f"(until {is_up}; do {create}; sleep 1; done; sleep infinity)"
    )
    return [network(shared, ports), *nodes, replace(founder, health=["sh", "-c", is_up], network_of=shared)]


def _ask(port: int, *command: object) -> Any:
    return ask_redis(f"redis://{HOST}:{port}", *command)


def _running_ports(server: Running) -> list[int]:
    return [server.ports[index - len(server.nodes)] for index in running(server)]


def _primary(server: Running) -> int:
    port = serving_primary(_ask, server.ports[:_SENTINELS], _running_ports(server))
    return server.ports.index(port) - _SENTINELS


def _ping(url: str) -> None:
    with closing(open_store(url, 2)) as store:
        store.ping()


sentinel = replace(
    redis_container.recipe,
    url=f"redis+sentinel://{{address}}/{SERVICE}/0",
    ports=[26379, 26380, 26381, 6380, 6381],
    listed=_SENTINELS,
    containers=_under_sentinel,
    ping=_ping,
    leader=_primary,
    ping_node=lambda server, _: check_watched(_ask, server.ports[:_SENTINELS], _running_ports(server)),
)
cluster = replace(
    redis_container.recipe,
    url="redis+cluster://{address}",
    ports=range(7001, 7001 + 2 * SHARDS),
    listed=2 * SHARDS,
    containers=_in_a_cluster,
    ping=_ping,
    leader=lambda server: server.ports.index(first_master(_ask, _running_ports(server))),
    ping_node=lambda server, _: check_settled(_ask, _running_ports(server)),
)
