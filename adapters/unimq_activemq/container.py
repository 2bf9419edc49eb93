"""The recipe for ActiveMQ Classic in a container."""

from collections.abc import Mapping, Sequence
from xml.sax.saxutils import escape, quoteattr

from unimq.testing.recipe import Container, Recipe, listens, text
from unimq.testing.server import Setting
from unimq_activemq.server import HERE, split_settings

STOMP, OPENWIRE = 61613, 61616
CONFIG = "/etc/unimq/activemq.xml"
DATA = "/opt/apache-activemq/data"


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    return [
        Container(
            name="activemq",
            # The image's own configuration has no STOMP connector from 6.2.6 on.
            command=["activemq", "console", f"xbean:file:{CONFIG}"],
            health=listens(STOMP),
            files={CONFIG: _configuration(settings)},
            data=DATA,
            ports={ports[0]: STOMP, ports[1]: OPENWIRE},
        )
    ]


def _configuration(settings: Mapping[str, Setting]) -> str:
    """The local runtime's activemq.xml, with what Launcher.java would add."""
    properties, query = split_settings(settings)
    ending = text(
        "    <transportConnectors>",
        f'      <transportConnector name="openwire" uri={quoteattr(f"tcp://0.0.0.0:{OPENWIRE}?{query}")}/>',
        f'      <transportConnector name="stomp" uri={quoteattr(f"stomp://0.0.0.0:{STOMP}?{query}")}/>',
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
    image="apache/activemq-classic:6.2.0",
    url="stomp://{address}",
    ports=[STOMP, OPENWIRE],
    containers=containers,
    recommended={
        # After a compaction and a restart, crash recovery can skip confirmed messages.
        "persistenceAdapter.enableAckCompaction": False,
        # Otherwise small replies can stall for 40 ms.
        "transport.tcpNoDelay": True,
    },
)
