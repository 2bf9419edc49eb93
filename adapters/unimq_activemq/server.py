"""The recipe for a throwaway ActiveMQ Classic broker."""

import shutil
from pathlib import Path

from unimq.testing import LocalServer, java
from unimq.testing.ports import HOST

VERSION = "6.3.3"
JARS = (
    f"org.apache.activemq:activemq-broker:{VERSION}",
    f"org.apache.activemq:activemq-stomp:{VERSION}",
    f"org.apache.activemq:activemq-kahadb-store:{VERSION}",
    f"org.apache.activemq:activemq-spring:{VERSION}",
    "org.springframework:spring-context:7.0.9",
    "org.slf4j:slf4j-simple:2.0.17",
    # Optional for Maven but part of the distribution. STOMP needs them for advisories and map messages.
    "com.thoughtworks.xstream:xstream:1.4.21",
    "org.codehaus.jettison:jettison:1.5.7",
)
STOCK_CONNECTOR_OPTIONS = "maximumConnections=1000&wireFormat.maxFrameSize=10485760"
HERE = Path(__file__).parent


class ActiveMQServer(LocalServer):
    #: Where Java clients connect.
    openwire_url: str

    def launch(self) -> None:
        jvm = java.command(HERE / "Launcher.java", *JARS)
        self.url = self.make_url("stomp", "stomp+ssl")
        self.openwire_url = f"{'ssl' if self.options.tls else 'tcp'}://{HOST}:{self.reserve_ports()}"
        shutil.copy(HERE / "activemq.xml", self.folder)
        self.write("launcher.properties", *java.properties(self._launcher_properties()))
        self.write("settings.properties", *java.properties(self.settings()))
        if self.options.tls:
            java.convert_key(self.folder / "keyfile.pem")
        options = [
            "-Xmx1g",
            "-Dorg.slf4j.simpleLogger.showDateTime=true",
            # Without these two the ID generator briefly listens on every interface.
            "-Dactivemq.idgenerator.hostname=localhost",
            f"-Dactivemq.idgenerator.localport={self.port}",
        ]
        self.spawn("activemq", [*jvm, *options, "Launcher"], self.port)

    def _launcher_properties(self) -> dict[str, str]:
        query = STOCK_CONNECTOR_OPTIONS + ("&needClientAuth=true" if self.options.tls else "")
        properties = {
            "openwire": f"{self.openwire_url}?{query}",
            "stomp": f"{'stomp+ssl' if self.options.tls else 'stomp'}://{HOST}:{self.port}?{query}",
        }
        if self.options.credentials:
            properties["user"], properties["password"] = self.options.credentials
        return properties
