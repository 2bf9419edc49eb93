"""The recipes for a RocketMQ in containers that outlives one of its brokers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from unimq.port import Unavailable
from unimq.testing.recipe import Container, Running, running
from unimq.testing.server import Setting
from unimq_rocketmq import container, controller
from unimq_rocketmq.container import BROKER, NAME_SERVER, broker, name_server

_CONTROLLER = 9877
_NAME = "broker-a"
#: A broker's own choice, one above its port, could be the other's port.
_REPLICA_PORTS = (10912, 10922)


def _controlled(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    """A broker also listens two below its port, so the controller's must be the last."""
    _, *brokers, controller_port = ports
    front = name_server(ports, controller.name_server_config(controller_port))
    return [
        # The controller keeps which broker may become the master.
        replace(front, data=container.DATA),
        *(
            broker(
                f"rocketmq-{index + 1}",
                port,
                controller.broker_config(_NAME, port, controller_port)
                | {"haListenPort": _REPLICA_PORTS[index]},
                settings,
            )
            for index, port in enumerate(brokers)
        ),
    ]


def _master(server: Running) -> int:
    index = server.ports.index(controller.master(server.url, _NAME)) - 1
    if not server.nodes[index].is_running:
        raise Unavailable(f"no replica has taken over from {server.nodes[index]}")
    return index


def _ping_replica(server: Running, index: int) -> None:
    if server.ports[index + 1] not in controller.in_sync(server.url, server.ports[-1], _NAME):
        raise Unavailable(f"{server.nodes[index]} has not caught up")
    _master(server)


def _masters(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    return [
        name_server(ports, {}),
        *(
            broker(
                f"rocketmq-{index + 1}",
                port,
                {"brokerName": f"broker-{'ab'[index]}", "haListenPort": _REPLICA_PORTS[index]},
                settings,
            )
            for index, port in enumerate(ports[1:])
        ),
    ]


def _any_master(server: Running) -> int:
    if not (indexes := running(server)):
        raise Unavailable("no master is running")
    return indexes[0]


controlled = replace(
    container.recipe,
    ports=[NAME_SERVER, BROKER, BROKER + 10, _CONTROLLER],
    containers=_controlled,
    leader=_master,
    ping_node=_ping_replica,
)
two_masters = replace(
    container.recipe,
    ports=[NAME_SERVER, BROKER, BROKER + 10],
    containers=_masters,
    leader=_any_master,
    # Its health check has found it listed, and a client's ping might wait for the other.
    ping_node=lambda server, index: None,
    fails_over=False,
)
