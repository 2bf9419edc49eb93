"""Which recipe runs a server, and in which runtime."""

import os
import re

from unimq import ConfigError, Unsupported
from unimq.adapter import adapters, load
from unimq.testing.recipe import Recipe
from unimq.testing.server import Options, Replication, Server

CONTAINERS = "unimq.testing.containers"


def variable(name: str, suffix: str) -> str:
    return f"UNIMQ_{re.sub('[^A-Z0-9]', '_', name.upper())}_{suffix}"


def recipes() -> dict[str, tuple[str, str | None, str]]:
    """For each server: its local recipe, its container recipe and what pip must install for them."""
    return {
        **{name: (each.server, each.container, each.requirement) for name, each in adapters().items()},
        "redis": (
            "unimq.testing.redis_server:RedisServer",
            "unimq.testing.redis_container:recipe",
            "unimq[redis]",
        ),
    }


def is_in_process(name: str) -> bool:
    adapter = adapters().get(name)
    try:
        return bool(adapter and load(adapter.server, adapter.requirement).in_process)
    except ConfigError:
        return False  # whatever needs the missing package says how to install it


def choose(name: str, options: Options, runtime: str | None) -> Server:
    """The server, not yet started."""
    if name not in (known := recipes()):
        raise ConfigError(f"unknown server {name!r}. The known ones are: {', '.join(sorted(known))}")
    runtime = runtime or os.environ.get("UNIMQ_RUNTIME")
    if runtime and runtime not in ("docker", "local"):
        raise ConfigError(f"unknown runtime {runtime!r}. Give runtime= or UNIMQ_RUNTIME 'docker' or 'local'")
    server, container, requirement = known[name]
    local: type[Server] = load(server, requirement)
    if options.replicated:
        local = load(_replicated_as(name, local, options.replicated), requirement)
    if runtime != "local" and not local.in_process:
        try:
            return _in_docker(name, options, container, requirement)
        except (ConfigError, Unsupported):
            if runtime:
                raise
    return local(options)


def _replicated_as(name: str, server: type[Server], replication: Replication) -> str:
    if not server.replicated_as:
        raise Unsupported(f"{name} has no replicated form. Start it without replication")
    if replication not in server.replicated_as:
        known = " or ".join(map(repr, server.replicated_as))
        raise ConfigError(f"{name} cannot be replicated as {replication!r}. It takes {known}")
    return server.replicated_as[replication]


def _in_docker(name: str, options: Options, reference: str | None, requirement: str) -> Server:
    remedy = "Pass runtime='local', or leave the runtime unset"
    if not reference:
        raise Unsupported(f"the adapter {name!r} has no recipe for the docker runtime. {remedy}")
    if options.credentials or options.tls:
        raise Unsupported(f"the docker runtime takes no credentials or TLS. {remedy}")
    recipe: Recipe = load(reference, requirement)
    if options.replicated:
        if options.replicated not in recipe.replicated_as:
            raise Unsupported(
                f"the docker runtime cannot run {name} with replicated={options.replicated!r}. {remedy}"
            )
        recipe = load(recipe.replicated_as[options.replicated], requirement)
    load(f"{CONTAINERS}:check_engine", "unimq[testing]")()
    server: Server = load(f"{CONTAINERS}:DockerServer", "unimq[testing]")(options, recipe)
    return server
