"""Real, throwaway servers for tests: `with start("redis") as server: ...`."""

import os
from collections.abc import Mapping

from unimq.adapter import adapters, load
from unimq.errors import ConfigError
from unimq.testing import maven
from unimq.testing.inbox import Inbox, eventually
from unimq.testing.local import LocalServer
from unimq.testing.server import Options, Server, Setting, Tls

__all__ = ["Inbox", "LocalServer", "Options", "Server", "Tls", "eventually", "maven", "start"]


def start(
    name: str,
    *,
    credentials: tuple[str, str] | None = None,
    tls: Tls | None = None,
    settings: Mapping[str, Setting] | None = None,
) -> Server:
    """Start Redis or an installed adapter's broker, and return once it answers a client."""
    server = _recipe(name)(Options(credentials, tls, settings or {}))
    try:
        server.start()
    except BaseException:
        server.stop()
        raise
    return server


def _recipe(name: str) -> type[Server]:
    recipes = {broker: (adapter.server, adapter.requirement) for broker, adapter in adapters().items()}
    recipes["redis"] = ("unimq.testing.redis_server:RedisServer", "unimq[redis]")
    if name not in recipes:
        raise ConfigError(f"unknown server {name!r}. The known ones are: {', '.join(sorted(recipes))}")
    runtime = os.environ.get("UNIMQ_RUNTIME") or "local"
    if runtime != "local":
        raise ConfigError(f"UNIMQ_RUNTIME is {runtime!r}, which is unknown. Unset it or set it to 'local'")
    recipe: type[Server] = load(*recipes[name])
    return recipe
