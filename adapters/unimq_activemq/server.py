"""The recipe for a throwaway ActiveMQ Classic broker."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlencode

from unimq.testing import LocalServer, java
from unimq.testing.ports import HOST
from unimq.testing.server import Replication, Setting, as_text
from unimq.testing.workspace import Command

VERSION = "6.3.3"
PARTS = ("broker", "stomp", "kahadb-store", "spring")
STOCK_CONNECTOR_OPTIONS = {"maximumConnections": "1000", "wireFormat.maxFrameSize": "10485760"}
HERE = Path(__file__).parent


def jars(version: str) -> list[str]:
    return [
        *(f"org.apache.activemq:activemq-{part}:{version}" for part in PARTS),
        f"org.springframework:spring-context:{'5.3.39' if version.startswith('5.') else '7.0.9'}",
        "org.slf4j:slf4j-simple:2.0.17",
        # Optional for Maven but part of the distribution. STOMP needs them for advisories and map messages.
        "com.thoughtworks.xstream:xstream:1.4.21",
        "org.codehaus.jettison:jettison:1.5.7",
    ]


def split_settings(settings: Mapping[str, Setting]) -> tuple[dict[str, str], str]:
    """The broker's properties, and the query of the connectors' URIs."""
    properties = as_text(settings)
    options = {name: properties.pop(name) for name in settings if name.startswith("transport.")}
    return properties, urlencode(STOCK_CONNECTOR_OPTIONS | options)


class ActiveMQServer(LocalServer):
    fetches_versions = True
    replicated_as: ClassVar[Mapping[Replication, str]] = {
        True: "unimq_activemq.replicated_server:ActiveMQPair"
    }
    #: Where Java clients connect.
    openwire_url: str
    configuration = HERE / "activemq.xml"

    def launch(self) -> None:
        self.url = self.make_url("stomp", "stomp+ssl")
        self.openwire_url = self.new_openwire_url()
        self.configure(self.options.settings)
        self.spawn("activemq", self.command("activemq", self.port, self.openwire_url), self.port)

    def new_openwire_url(self) -> str:
        return f"{'ssl' if self.options.tls else 'tcp'}://{HOST}:{self.reserve_ports()}"

    def configure(self, settings: Mapping[str, Setting]) -> None:
        """Write the files that all nodes share."""
        shutil.copy(self.configuration, self.folder / "activemq.xml")
        self.write("settings.properties", *java.properties(split_settings(settings)[0]))
        if self.options.tls:
            java.convert_key(self.folder / "keyfile.pem")

    def command(self, name: str, port: int, openwire_url: str) -> Command:
        """Write one node's own file, and return what runs that node."""
        query = split_settings(self.options.settings)[1] + (
            "&needClientAuth=true" if self.options.tls else ""
        )
        properties = {
            "openwire": f"{openwire_url}?{query}",
            "stomp": f"{'stomp+ssl' if self.options.tls else 'stomp'}://{HOST}:{port}?{query}",
        }
        if self.options.credentials:
            properties["user"], properties["password"] = self.options.credentials
        return [
            *java.command(HERE / "Launcher.java", *jars(self.options.version or VERSION)),
            "-Xmx1g",
            "-Dorg.slf4j.simpleLogger.showDateTime=true",
            # Without these two the ID generator briefly listens on every interface.
            "-Dactivemq.idgenerator.hostname=localhost",
            f"-Dactivemq.idgenerator.localport={port}",
            "Launcher",
            self.write(f"{name}.properties", *java.properties(properties)),
        ]
