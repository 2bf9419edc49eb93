"""The recipe for Redis."""

import hashlib

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from unimq.errors import Unavailable
from unimq.testing.local import LocalServer
from unimq.testing.ports import HOST
from unimq.testing.workspace import find_program


class RedisServer(LocalServer):
    def launch(self) -> None:
        program = find_program("redis-server", "redis-server")
        self.url = self.make_url("redis", "rediss")
        settings = (
            name + " " + (text or '""') for name, text in self.settings(true="yes", false="no").items()
        )
        config = self.write("redis.conf", f"bind {HOST}", *self._listener(), *self._users(), *settings)
        self.spawn("redis", [program, config], self.port)

    def ping(self) -> None:
        user, password = self.options.credentials or (None, None)
        try:
            with redis.Redis(
                HOST,
                self.port,
                username=user,
                password=password,
                socket_timeout=2,
                retry=Retry(NoBackoff(), 0),
                ssl=self.options.tls is not None,
                ssl_ca_certs=str(self.folder / "cafile.pem"),
                ssl_certfile=str(self.folder / "certfile.pem"),
                ssl_keyfile=str(self.folder / "keyfile.pem"),
            ) as client:
                client.ping()
        except redis.RedisError as error:
            raise Unavailable(str(error)) from None

    def _listener(self) -> list[str]:
        if not self.options.tls:
            return [f"port {self.port}"]
        return [
            "port 0",
            f"tls-port {self.port}",
            "tls-ca-cert-file cafile.pem",
            "tls-cert-file certfile.pem",
            "tls-key-file keyfile.pem",
            "tls-auth-clients yes",
        ]

    def _users(self) -> list[str]:
        if not self.options.credentials:
            return []
        user, password = self.options.credentials
        name = "".join(f"\\x{byte:02x}" for byte in user.encode())
        rule = f'user "{name}" on #{hashlib.sha256(password.encode()).hexdigest()} ~* &* +@all'
        return [rule] if user == "default" else [rule, "user default off"]
