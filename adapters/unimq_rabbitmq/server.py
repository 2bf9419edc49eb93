"""The recipe for a throwaway RabbitMQ node."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from unimq.port import Refused
from unimq.testing import LocalServer
from unimq.testing.ports import HOST
from unimq.testing.workspace import find_program

PACKAGE = "rabbitmq-server"
GUEST = ("guest", "guest")


class RabbitMQServer(LocalServer):
    replicated_as: ClassVar = {True: "unimq_rabbitmq.cluster:RabbitMQCluster"}

    def launch(self) -> None:
        self.url = self.make_url("amqp", "amqps", GUEST)
        self._prepare()
        self._spawn_node("rabbitmq", "rabbit", self.port, self.reserve_ports(), {})

    def _prepare(self) -> None:
        """What all nodes share."""
        self._scripts = _find_scripts()
        self._epmd_port = self.reserve_ports()
        self._node_names: list[str] = []
        self.write("advanced.config", f"[{{rabbit, [{self._default_user()}]}}].")
        self.write("enabled_plugins", "[].")
        # Erlang would otherwise start an epmd of its own, as a daemon that nobody stops.
        self.spawn("epmd", [self._erlang() / "epmd"], self._epmd_port, main=False)
        self.wait_until()

    def _spawn_node(
        self, name: str, node: str, port: int, distribution_port: int, defaults: Mapping[str, str]
    ) -> None:
        settings = {**self._listener(port), **defaults, **self.settings()}
        config = self.write(f"{name}.conf", *(f"{key} = {text}" for key, text in settings.items()))
        self._node_names.append(f"{node}@localhost")
        own = {
            "RABBITMQ_NODENAME": self._node_names[-1],
            "RABBITMQ_DIST_PORT": str(distribution_port),
            "RABBITMQ_CONFIG_FILE": str(config),
        }
        self.spawn(name, [self._scripts / "rabbitmq-server"], port, env=own)

    def ctl(self, *args: str) -> str:
        """Run rabbitmqctl against the first node that runs, and return what it prints."""
        running = [name for name, node in zip(self._node_names, self.nodes, strict=True) if node.is_running]
        result = subprocess.run(
            [self._scripts / "rabbitmqctl", *args],
            cwd=self.folder,
            env={**self.environment(), "RABBITMQ_NODENAME": (running or self._node_names)[0]},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
        )
        if result.returncode != 0:
            raise Refused(
                f"rabbitmqctl ended with status {result.returncode}: {result.stderr}{result.stdout}"
            )
        return result.stdout

    def environment(self) -> Mapping[str, str]:
        inherited = super().environment()
        return {
            **inherited,
            "PATH": os.pathsep.join([str(self._erlang()), inherited.get("PATH", os.defpath)]),
            "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_CONFIG_FILES": str(self.folder / "conf.d"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            # Several nodes share this machine's cores.
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
            "RABBITMQ_SCHEDULER_BUSY_WAIT_THRESHOLD": "none",
            # The script then becomes the Erlang VM instead of its parent, so signals reach the broker.
            "RUNNING_UNDER_SYSTEMD": "true",
        }

    def _erlang(self) -> Path:
        """The folder of Erlang's programs. A conda environment has the only version that suits its broker."""
        prefix = self._scripts.parent.parent.parent
        return prefix / "bin" if (prefix / "conda-meta").exists() else find_program("erl", PACKAGE).parent

    def _listener(self, port: int) -> dict[str, str]:
        if not self.options.tls:
            return {"listeners.tcp.default": f"{HOST}:{port}"}
        return {
            "listeners.tcp": "none",
            "listeners.ssl.default": f"{HOST}:{port}",
            "ssl_options.cacertfile": "cafile.pem",
            "ssl_options.certfile": "certfile.pem",
            "ssl_options.keyfile": "keyfile.pem",
            "ssl_options.verify": "verify_peer",
            "ssl_options.fail_if_no_peer_cert": "true",
        }

    def _default_user(self) -> str:
        """As Erlang bytes, because rabbitmq.conf cannot quote every character."""
        if not self.options.credentials:
            return ""
        user, password = (",".join(map(str, text.encode())) for text in self.options.credentials)
        return f"{{default_user, <<{user}>>}}, {{default_pass, <<{password}>>}}"


def _find_scripts() -> Path:
    # What Linux packages put on PATH is a wrapper that switches to the system's node and user.
    packaged = Path("/usr/lib/rabbitmq/bin")
    found = shutil.which("rabbitmq-server")
    is_wrapper = not found or Path(found).parent.resolve() in (Path("/usr/sbin"), Path("/usr/bin"))
    if is_wrapper and (packaged / "rabbitmq-server").exists():
        return packaged
    program = find_program("rabbitmq-server", PACKAGE)
    # conda's is a link to a wrapper that changes the working directory, and lies beside the real scripts.
    return program.resolve().parent if program.resolve().name == "rabbitmq-script-wrapper" else program.parent
