"""The recipe for a RocketMQ name server and broker in containers."""

from collections.abc import Mapping, Sequence

from unimq.testing import java
from unimq.testing.ports import HOST
from unimq.testing.recipe import Container, Recipe, listens, text
from unimq.testing.server import Setting, as_text
from unimq_rocketmq.server import HERE

NAME_SERVER, BROKER = 9876, 10911
CONFIG = "/etc/unimq/broker.conf"
LOGBACK = "/etc/unimq/logback.xml"
# A volume takes the owner and mode of the folder that it covers. The image has no folder for the
# store, so a volume there would be root's, and the image's user could not write to it.
DATA = "/var/tmp"


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    name_server, broker = ports
    config = {
        "brokerName": "broker-a",
        "namesrvAddr": f"{HOST}:{NAME_SERVER}",
        # Clients are sent to this address, so the inner port must be the published one.
        "brokerIP1": HOST,
        "brokerIP2": HOST,
        "listenPort": broker,
        **as_text(settings),
    }
    logging = {LOGBACK: (HERE / "logback.xml").read_text("utf-8")}
    return [
        Container(
            name="rocketmq-namesrv",
            command=_java("org.apache.rocketmq.namesrv.NamesrvStartup"),
            health=listens(NAME_SERVER),
            files=logging,
            ports={name_server: NAME_SERVER, broker: broker},
            main=False,
        ),
        Container(
            name="rocketmq",
            command=_java(f"org.apache.rocketmq.broker.BrokerStartup -c {CONFIG}"),
            health=_is_listed(broker),
            files={CONFIG: text(*java.properties(config)), **logging},
            data=DATA,
            network_of="rocketmq-namesrv",
        ),
    ]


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
    recommended={
        # A confirmed message then also survives the loss of power.
        "flushDiskType": "SYNC_FLUSH",
        # In hours. Older messages are deleted, unread and dead ones too; this outlasts the longest delay.
        "fileReservedTime": 35 * 24,
    },
)
