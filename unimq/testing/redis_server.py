"""The recipe for Redis."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from unimq import Unavailable
from unimq.testing.local import LocalServer
from unimq.testing.ports import HOST
from unimq.testing.server import Replication, Setting, as_text
from unimq.testing.workspace import find_program


def directives(settings: Mapping[str, Setting]) -> list[str]:
    return [name + " " + (text or '""') for name, text in as_text(settings, true="yes", false="no").items()]


def quoted(text: str) -> str:
    return '"' + "".join(f"\\x{byte:02x}" for byte in text.encode()) + '"'


def ask_redis(url: str, *command: object, **options: str) -> Any:
    """The answer as it is on the wire, in lists, numbers and text."""
    retry = Retry(NoBackoff(), 0)
    try:
        with redis.Redis.from_url(
            url, socket_timeout=2, retry=retry, protocol=2, decode_responses=True, **options
        ) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)
    except redis.RedisError as error:
        raise Unavailable(str(error)) from None


def ping_redis(url: str) -> None:
    ask_redis(url, "PING")


class RedisServer(LocalServer):
    replicated_as: ClassVar[Mapping[Replication, str]] = {
        True: "unimq.testing.redis_sentinel:SentinelServer",
        "cluster": "unimq.testing.redis_cluster:ClusterServer",
    }

    def launch(self) -> None:
        self.url = self.make_url("redis", "rediss")
        self.spawn("redis", [self.program(), self.configure("redis", self.port)], self.port)

    def ping(self) -> None:
        self.ask(self.port, "PING")

    def ask(self, port: int, *command: object) -> Any:
        names = {"ssl_ca_certs": "cafile", "ssl_certfile": "certfile", "ssl_keyfile": "keyfile"}
        files = {option: str(self.folder / f"{name}.pem") for option, name in names.items()}
        url = self.make_url("redis", "rediss", at=[port]).partition("?")[0]
        return ask_redis(url, *command, **(files if self.options.tls else {}))

    def program(self) -> Path:
        return find_program("redis-server", "redis-server")

    def configure(self, name: str, port: int, *lines: str) -> Path:
        return self.write(f"{name}.conf", *self.access(port), *lines, *directives(self.options.settings))

    def access(self, port: int) -> list[str]:
        return [f"bind {HOST}", *self._listener(port), *self._users()]

    def _listener(self, port: int) -> list[str]:
        if not self.options.tls:
            return [f"port {port}"]
        return [
            "port 0",
            f"tls-port {port}",
            "tls-ca-cert-file cafile.pem",
            "tls-cert-file certfile.pem",
            "tls-key-file keyfile.pem",
            "tls-auth-clients yes",
            "tls-replication yes",
        ]

    def _users(self) -> list[str]:
        if not self.options.credentials:
            return []
        user, password = self.options.credentials
        rule = f"user {quoted(user)} on #{hashlib.sha256(password.encode()).hexdigest()} ~* &* +@all"
        return [rule] if user == "default" else [rule, "user default off"]
