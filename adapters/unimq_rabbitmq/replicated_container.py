"""The recipe for three RabbitMQ nodes in containers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from unimq.testing.ports import HOST
from unimq.testing.recipe import Container, Running, listens, network, running, text
from unimq.testing.server import Setting, ping
from unimq_rabbitmq import container, quorum
from unimq_rabbitmq.container import CONFIG_FOLDER, DATA, PORT

_NETWORK = "rabbitmq-network"
_NODES = [f"rabbit{number}@localhost" for number in range(1, quorum.SIZE + 1)]
_EPMD = 4369
_DISTRIBUTION_PORTS = range(4371, 4371 + quorum.SIZE)
#: The image's own list has a plugin whose port the three would fight over.
_PLUGINS = "/etc/unimq/enabled_plugins"
#: It guards nothing, as Erlang's ports are only on the loopback of the containers' network.
_COOKIE = "unimq"


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    # One that a node had started would end with that node, and the others would lose their names.
    epmd = replace(network(_NETWORK, ports, f"epmd -address {HOST}"), health=listens(_EPMD))
    return [epmd, *(_node(index, ports, settings) for index in range(quorum.SIZE))]


def _node(index: int, ports: Sequence[int], settings: Mapping[str, Setting]) -> Container:
    own: dict[str, Setting] = {
        "listeners.tcp.default": ports[index],
        "distribution.listener.interface": HOST,
        **quorum.SETTINGS,
        **(quorum.joining(_NODES) if index else {}),
    }
    steps = [f"(umask 077; printf {_COOKIE} >{DATA}/.erlang.cookie)", "exec rabbitmq-server"]
    if index:
        # Nodes that first start together can each found a cluster. Later, the first may need the others.
        first = f"[ -e {DATA}/waited ] || : </dev/tcp/{HOST}/{ports[0]}"
        steps[:0] = [f"until {first}; do sleep 0.2; done 2>/dev/null", f": >{DATA}/waited"]
    return Container(
        name=f"rabbitmq-{index + 1}",
        user="rabbitmq",
        command=["bash", "-ec", "; ".join(steps)],
        environment={
            "RABBITMQ_NODENAME": _NODES[index],
            "RABBITMQ_DIST_PORT": str(_DISTRIBUTION_PORTS[index]),
            "RABBITMQ_ENABLED_PLUGINS_FILE": _PLUGINS,
            **quorum.ENVIRONMENT,
        },
        health=listens(ports[index]),
        files={
            f"{CONFIG_FOLDER}/90-unimq-{index + 1}.conf": container.configuration({**own, **settings}),
            _PLUGINS: text("[]."),
        },
        data=DATA,
        network_of=_NETWORK,
    )


def _ask(server: Running, index: int, expression: str) -> str:
    arguments, script = quorum.question(f"{HOST}:{_DISTRIBUTION_PORTS[index]}", expression)
    call = 'printf %s "$0" | "$(dirname "$(readlink -f "$(command -v erl)")")/erl_call" "$@"'
    return quorum.answer(index, server.nodes[index].run("sh", "-c", call, script, "-c", _COOKIE, *arguments))


def leader(server: Running) -> int:
    return quorum.leader(partial(_ask, server), running(server))


def ping_node(server: Running, index: int) -> None:
    quorum.check_caught_up(partial(_ask, server), index, len(running(server)))
    ping(container.recipe.url_at([server.ports[index]]))


recipe = replace(
    container.recipe,
    ports=range(PORT, PORT + quorum.SIZE),
    listed=quorum.SIZE,
    containers=containers,
    leader=leader,
    ping_node=ping_node,
)
