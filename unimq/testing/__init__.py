"""Real, throwaway servers for tests: `with start("redis") as server: ...`."""

import os
from collections.abc import Mapping

from unimq.testing import maven
from unimq.testing.inbox import Inbox, eventually
from unimq.testing.local import LocalServer
from unimq.testing.recipe import Container, Recipe
from unimq.testing.runtime import choose, variable
from unimq.testing.server import Node, Options, Replication, Server, Setting, Tls

__all__ = [
    "Container",
    "Inbox",
    "LocalServer",
    "Node",
    "Options",
    "Recipe",
    "Server",
    "Tls",
    "eventually",
    "maven",
    "start",
]


def start(
    name: str,
    *,
    runtime: str | None = None,
    credentials: tuple[str, str] | None = None,
    tls: Tls | None = None,
    settings: Mapping[str, Setting] | None = None,
    replicated: Replication = False,
) -> Server:
    """Start Redis or an installed adapter's broker, and return once it answers a client.

    `runtime` is "docker" or "local". The default is UNIMQ_RUNTIME, or else Docker wherever that can work.
    With `replicated`, it runs as several `nodes` that take over from each other.
    """
    version, image = (os.environ.get(variable(name, suffix)) or None for suffix in ("VERSION", "IMAGE"))
    server = choose(name, Options(credentials, tls, settings or {}, version, image, replicated), runtime)
    try:
        server.start()
    except BaseException:
        server.stop()
        raise
    return server
