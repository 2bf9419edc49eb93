"""The recipe for a RocketMQ name server and broker in containers."""

from collections.abc import Mapping, Sequence

from unimq.testing import java
from unimq.testing.ports import HOST
from unimq.testing.recipe import Container, Recipe, listens, text
from unimq.testing.server import Setting, as_text
from unimq_rocketmq.server import HERE

NAME_SERVER, BROKER = 9876, 10911
NETWORK = "rocketmq-namesrv"
LOGBACK = "/etc/unimq/logback.xml"
# A volume takes the owner and mode of the folder that it covers. The image has no folder for the
# store, so a volume there would be root's, and the image's user could not write to it.
DATA = "/var/tmp"


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    return [name_server(ports, {}), broker("rocketmq", ports[1], {"brokerName": "broker-a"}, settings)]


def name_server(ports: Sequence[int], config: Mapping[str, object]) -> Container:
    """It publishes the brokers' ports too, as they share its network."""
    path = "/etc/unimq/namesrv.conf"
    return Container(
        name=NETWORK,
        command=_java("org.apache.rocketmq.namesrv.NamesrvStartup" + (f" -c {path}" if config else "")),
        health=listens(NAME_SERVER),
        files=_logging() | ({path: text(*java.properties(config))} if config else {}),
        # Clients are sent to a broker's own address, so its inner port must be the published one.
        ports={ports[0]: NAME_SERVER} | {port: port for port in ports[1:]},
        main=False,
    )


def broker(name: str, port: int, config: Mapping[str, object], settings: Mapping[str, Setting]) -> Container:
    path = f"/etc/unimq/{name.replace('rocketmq', 'broker')}.conf"
    place = {"namesrvAddr": f"{HOST}:{NAME_SERVER}", "brokerIP1": HOST, "brokerIP2": HOST, "listenPort": port}
    return Container(
        name=name,
        command=_java(f"org.apache.rocketmq.broker.BrokerStartup -c {path}"),
        health=_is_listed(port),
        files={path: text(*java.properties({**config, **place, **as_text(settings)})), **_logging()},
        data=DATA,
        network_of=NETWORK,
    )


def _logging() -> dict[str, str]:
    return {LOGBACK: (HERE / "logback.xml").read_text("utf-8")}


def _is_listed(port: int) -> list[str]:
    """A broker listens before it registers, and clients find it only through the name server."""
    list_brokers = r'\0\0\0\20\0\0\0\14{"code":106}'  # two lengths, then the request
    steps = (
        f": </dev/tcp/{HOST}/{port}",
        f"exec 3<>/dev/tcp/{HOST}/{NAME_SERVER}",
        f"printf '{list_brokers}' >&3",
        f"""until [[ $word = *:{port} ]]; do read -r -t 1 -d '"' word <&3; done""",
        # Closing with the rest unread would reset the connection, and log a stack trace at every check.
        "while read -t 0 <&3; do read -r -N 1 <&3; done",
    )
    return ["bash", "-ec", "; ".join(steps)]


def _java(arguments: str) -> list[str]:
    """Not the image's scripts: they do not pass SIGTERM on, and take 3 GB of memory at once."""
    options = f"-Xmx1g -Duser.home={DATA} -Drmq.logback.configurationFile={LOGBACK}"
    return ["sh", "-c", f'exec java {options} -cp "$ROCKETMQ_HOME/lib/*" {arguments}']


recipe = Recipe(
    image="apache/rocketmq:5.5.0",
    url="rocketmq://{address}",
    ports=[NAME_SERVER, BROKER],
    containers=containers,
    replicated_as={
        True: "unimq_rocketmq.replicated_container:controlled",
        "masters": "unimq_rocketmq.replicated_container:two_masters",
    },
    recommended={
        # A confirmed message then also survives the loss of power.
        "flushDiskType": "SYNC_FLUSH",
        # In hours. Older messages are deleted, unread and dead ones too; this outlasts the longest delay.
        "fileReservedTime": 35 * 24,
    },
)
