"""Write compose/ from the container recipes, with their recommended settings.

Usage: .venv/bin/python scripts/write_compose.py [FOLDER]
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from unimq.adapter import load
from unimq.testing import Container, Recipe
from unimq.testing.ports import HOST
from unimq.testing.recipe import text
from unimq.testing.runtime import recipes, variable
from unimq.testing.server import Replication

SERVERS = ("rabbitmq", "activemq", "rocketmq", "redis")
HEADER = """\
# Written by scripts/write_compose.py, as are the folders beside it. See docs/containers.md.
#
#   {command}
#"""


class Part(NamedTuple):
    """One server in a Compose file."""

    server: str
    recipe: Recipe
    #: Names the folder of its files, and its line in the header.
    label: str
    #: Whether Compose starts it only when its label is given as a profile.
    optional: bool


def part(server: str, form: Replication = False) -> Part:
    _, reference, requirement = recipes()[server]
    recipe = load(reference, requirement)
    if form:
        recipe = load(recipe.replicated_as[form], requirement)
    return Part(server, recipe, f"{server}-{form}" if isinstance(form, str) else server, bool(form))


def words(command: Sequence[str]) -> str:
    """JSON is YAML, and Compose reads a single dollar sign as one of its own variables."""
    return json.dumps(list(command)).replace("$", "$$")


def source(part: Part, path: str) -> str:
    return f"{part.label}/{PurePosixPath(path).name}"


def service(part: Part, container: Container) -> Iterator[str]:
    yield f"  {container.name}:"
    if part.optional:
        yield f"    profiles: {words([part.label])}"
    yield f"    image: ${{{variable(part.server, 'IMAGE')}:-{part.recipe.image}}}"
    if container.user:
        yield f"    user: {json.dumps(container.user)}"
    if container.environment:
        yield f"    environment: {words([*map('='.join, container.environment.items())])}"
    if container.entry_point:
        yield f"    entrypoint: {words(container.entry_point)}"
    yield f"    command: {words(container.command)}"
    yield "    restart: unless-stopped"
    yield "    stop_grace_period: 1m"
    if container.network_of:
        yield f"    network_mode: service:{container.network_of}"
        yield "    depends_on:"
        yield f"      {container.network_of}: {{condition: service_healthy, restart: true}}"
    else:
        # RabbitMQ files its data under the host name, which would otherwise change with the container.
        yield f"    hostname: {container.name}"
        yield f"    ports: {words([f'{HOST}:{outer}:{inner}' for outer, inner in container.ports.items()])}"
    if container.data or container.files:
        yield "    volumes:"
    if container.data:
        yield f"      - {container.data_of or container.name}:{container.data}"
    for path in container.files:
        yield f"      - ./{source(part, path)}:{path}:ro,z"
    yield "    healthcheck:"
    yield f"      test: {words(['CMD', *container.health])}"
    yield from ("      interval: 2s", "      timeout: 5s", "      start_period: 2m", "")


def stack(name: str, command: str, parts: Sequence[Part]) -> dict[str, str]:
    """The files of one folder."""
    written, urls, services, volumes = {}, [], [], []
    for each in parts:
        recipe = each.recipe
        urls.append(f"# {each.label}: {recipe.url_at(recipe.ports)}")
        for container in recipe.containers(recipe.ports, recipe.recommended):
            services += service(each, container)
            volumes += [f"  {container.name}:"] if container.data and not container.data_of else []
            for path, content in container.files.items():
                if written.setdefault(source(each, path), content) != content:
                    raise ValueError(f"two containers of {each.label} have different files named like {path}")
    header = HEADER.format(command=command)
    lines = [header, *urls, "", f"name: {name}", "", "services:", *services, "volumes:", *volumes]
    return written | {"compose.yaml": text(*lines)}


def files() -> dict[str, str]:
    single = stack("unimq", "docker compose up --wait [SERVICE...]", [part(server) for server in SERVERS])
    replicated = stack(
        "unimq-replicated",
        "docker compose --profile NAME [--profile NAME...] up --wait",
        [*(part(server, True) for server in SERVERS), part("redis", "cluster")],
    )
    return single | {f"replicated/{name}": content for name, content in replicated.items()}


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "compose"
    for name, content in files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, "utf-8")
