"""The recipe for a primary and a standby in containers, with their store on one volume."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from unimq.testing.recipe import Container, Running, listens, network, running
from unimq.testing.server import Setting
from unimq_activemq import container
from unimq_activemq.replicated_server import LOCKED, NAMES, pair_settings, primary

_NETWORK = "activemq-network"


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    stomp, openwire = ports[:2], ports[2:]
    nodes = [
        replace(
            container.broker(name, stomp[index], openwire[index], pair_settings(settings)),
            # A standby does not listen, and is well while its primary does.
            health=listens(*stomp),
            data_of=NAMES[0] if index else None,
            network_of=_NETWORK,
        )
        for index, name in enumerate(NAMES)
    ]
    return [network(_NETWORK, ports), *nodes]


def leader(server: Running) -> int:
    return primary(server.url, running(server))


def ping_node(server: Running, index: int) -> None:
    if LOCKED not in server.nodes[index].log():
        primary(server.url, [index])
    elif not server.nodes[1 - index].frozen:
        leader(server)


recipe = replace(
    container.recipe,
    ports=[container.STOMP, container.STOMP + 1, container.OPENWIRE, container.OPENWIRE + 1],
    listed=2,
    containers=containers,
    leader=leader,
    ping_node=ping_node,
)
