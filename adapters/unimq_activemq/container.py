"""The recipe for ActiveMQ Classic in a container."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from xml.sax.saxutils import escape, quoteattr

from unimq.testing.recipe import Container, Recipe, listens, text
from unimq.testing.server import Setting
from unimq_activemq.server import HERE, split_settings

STOMP, OPENWIRE = 61613, 61616
DATA = "/opt/apache-activemq/data"
# The packages of java.base that the distribution's script opens to the broker's reflection.
OPENED = (
    "java.lang java.net java.security java.util java.util.concurrent java.util.concurrent.atomic sun.nio.ch"
)


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    return [
        replace(broker("activemq", STOMP, OPENWIRE, settings), ports={ports[0]: STOMP, ports[1]: OPENWIRE})
    ]


def broker(name: str, stomp: int, openwire: int, settings: Mapping[str, Setting]) -> Container:
    config = f"/etc/unimq/{name}.xml"
    return Container(
        name=name,
        user="0",
        entry_point=["sh", "-ec"],
        command=[_start_script(config)],
        health=listens(stomp),
        # The image's own configuration has no STOMP connector from 6.2.6 on.
        files={config: _configuration(stomp, openwire, settings)},
        data=DATA,
    )


def _start_script(config: str) -> str:
    """Not the image's scripts: they keep SIGTERM from Java, or end the container before it has stopped.

    Images up to 6.2.0 run as root and later ones do not, so root first hands the volume to whoever owns
    this installation, and then becomes that user.
    """
    opens = " ".join(f"--add-opens=java.base/{package}=ALL-UNNAMED" for package in OPENED.split())
    steps = (
        'cd "${ACTIVEMQ_HOME:?is not set, so this is no image of ActiveMQ Classic}"',
        "user=$(stat -c %u .) group=$(stat -c %g .)",
        f"mkdir -p {DATA}",
        # A standby must not walk through files that its primary may be deleting.
        f"[ $(stat -c %u {DATA}) = $user ] || chown -R $user:$group {DATA}",
        "exec setpriv --reuid=$user --regid=$group --clear-groups java -Xmx1g "
        f'{opens} $ACTIVEMQ_OPTS -jar "$ACTIVEMQ_HOME/bin/activemq.jar" start xbean:file:{config}',
    )
    return "; ".join(steps)


def _archived_repository(tag: str) -> str | None:
    """The maker's images moved after 5.19.2 and 6.2.0, and not every older tag moved with them."""
    if not re.fullmatch(r"\d+\.\d+\.\d+", tag):
        return None
    version = tuple(map(int, tag.split(".")))
    is_archived = version <= (5, 19, 2) or (6, 0, 0) <= version <= (6, 2, 0)
    return "apache/activemq-classic" if is_archived else None


def _configuration(stomp: int, openwire: int, settings: Mapping[str, Setting]) -> str:
    """The local runtime's activemq.xml, with what Launcher.java would add."""
    properties, query = split_settings(settings)
    ending = text(
        "    <transportConnectors>",
        f'      <transportConnector name="openwire" uri={quoteattr(f"tcp://0.0.0.0:{openwire}?{query}")}/>',
        f'      <transportConnector name="stomp" uri={quoteattr(f"stomp://0.0.0.0:{stomp}?{query}")}/>',
        "    </transportConnectors>",
        "  </broker>",
        '  <bean class="org.springframework.beans.factory.config.PropertyOverrideConfigurer">',
        '    <property name="properties">',
        "      <props>",
        *(
            f"        <prop key={quoteattr(f'broker.{name}')}>{escape(value)}</prop>"
            for name, value in properties.items()
        ),
        "      </props>",
        "    </property>",
        "  </bean>",
    )
    stock = (HERE / "activemq.xml").read_text("utf-8")
    return (
        stock[stock.index("<beans") :]
        .replace(' start="false"', ' id="broker"')
        .replace('irectory="data', f'irectory="{DATA}')
        .replace("  </broker>\n", ending)
    )


recipe = Recipe(
    image="apache/activemq:6.3.2",
    other_repository=_archived_repository,
    url="stomp://{address}",
    ports=[STOMP, OPENWIRE],
    containers=containers,
    replicated_as={True: "unimq_activemq.replicated_container:recipe"},
    recommended={
        # After a compaction and a restart, crash recovery can skip confirmed messages.
        "persistenceAdapter.enableAckCompaction": False,
        # Otherwise small replies can stall for 40 ms.
        "transport.tcpNoDelay": True,
    },
)
