"""The recipe for a throwaway RocketMQ name server and broker."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from unimq.port import Unavailable
from unimq.testing import LocalServer, java
from unimq.testing.ports import HOST
from unimq.testing.server import Replication

VERSION = "5.5.1"
TLS_OPTIONS = (
    "-Dtls.enable=true",
    "-Dtls.test.mode.enable=false",
    "-Dtls.server.mode=enforcing",
    "-Dtls.server.need.client.auth=require",
    "-Dtls.server.authClient=true",
    "-Dtls.client.authServer=true",
    *(f"-Dtls.{side}.trustCertPath=cafile.pem" for side in ("server", "client")),
    *(f"-Dtls.{side}.certPath=certfile.pem" for side in ("server", "client")),
    *(f"-Dtls.{side}.keyPath=keyfile.pem" for side in ("server", "client")),
)
USER_STORE = "org.apache.rocketmq.auth.authentication.provider.LocalAuthenticationMetadataProvider"
ACL_STORE = "org.apache.rocketmq.auth.authorization.provider.LocalAuthorizationMetadataProvider"
HERE = Path(__file__).parent


def jars(version: str) -> list[str]:
    return [f"org.apache.rocketmq:rocketmq-{part}:{version}" for part in ("broker", "namesrv")]


class RocketMQServer(LocalServer):
    """`kill`, `restart` and `pids` concern every broker, and never the name server."""

    fetches_versions = True
    replicated_as: ClassVar[Mapping[Replication, str]] = {
        True: "unimq_rocketmq.replicated_server:ControlledServer",
        "masters": "unimq_rocketmq.replicated_server:TwoMasters",
    }

    def launch(self) -> None:
        self.spawn_name_server({})
        self.spawn_master()

    def add_master(self, **settings: str) -> None:
        """Start one more master under the same name server, and wait until it is listed there."""
        self.spawn_master(**settings)
        self.wait_until(self.ping_brokers)

    def ping(self) -> None:
        self.ping_brokers()
        super().ping()

    def ping_brokers(self) -> None:
        # A client cannot know how many brokers to expect, so each one reports for itself.
        if not all((self.folder / f"listed-{pid}").exists() for pid in self.pids):
            raise Unavailable("the name server does not list every broker")

    def spawn_name_server(self, config: Mapping[str, object]) -> None:
        self._jvm = java.command(HERE / "Launcher.java", *jars(self.options.version or VERSION))
        self._masters = 0
        self.url = self.make_url("rocketmq", "rocketmq+ssl")
        shutil.copy(HERE / "logback.xml", self.folder)
        if self.options.tls:
            java.convert_key(self.folder / "keyfile.pem")
        command = self._command("namesrv", "org.apache.rocketmq.namesrv.NamesrvStartup", self.port, config)
        self.spawn("namesrv", command, self.port, main=False)

    def spawn_master(self, **settings: str) -> None:
        name, port = self.name_master(), self.reserve_broker_port()
        self.spawn(name, self.broker_command(name, port, {"brokerName": name, **settings}), port)

    def name_master(self) -> str:
        self._masters += 1
        return f"broker-{chr(ord('a') + self._masters - 1)}"

    def reserve_broker_port(self) -> int:
        """A broker also listens two below its port, and one above it for replicas."""
        return self.reserve_ports(4) + 2

    def broker_command(self, name: str, port: int, config: Mapping[str, object]) -> list[str | Path]:
        place = {"namesrvAddr": f"{HOST}:{self.port}", "brokerIP1": HOST, "brokerIP2": HOST}
        return self._command(name, "Launcher", port, {**place, **config, **self._acl(), **self.settings()})

    def _command(
        self, name: str, main_class: str, port: int, config: Mapping[str, object]
    ) -> list[str | Path]:
        home = self.folder / name
        home.mkdir()
        lines = java.properties({"bindAddress": HOST, "listenPort": port, **config})
        return [
            *self._jvm,
            "-Xmx1g",
            f"-Duser.home={home}",
            f"-Drocketmq.home.dir={home}",
            "-Drmq.logback.configurationFile=logback.xml",
            *(TLS_OPTIONS if self.options.tls else ()),
            *(main_class, "-c", self.write(f"{name}.conf", *lines)),
        ]

    def _acl(self) -> dict[str, str]:
        if not self.options.credentials:
            return {}
        user, password = self.options.credentials
        return {
            "authenticationEnabled": "true",
            "authorizationEnabled": "true",
            "authenticationMetadataProvider": USER_STORE,
            "authorizationMetadataProvider": ACL_STORE,
            "initAuthenticationUser": json.dumps({"username": user, "password": password}),
            "innerClientAuthenticationCredentials": json.dumps({"accessKey": user, "secretKey": password}),
        }
