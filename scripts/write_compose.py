"""Write compose/ from the container recipes, with their recommended settings.

Usage: .venv/bin/python scripts/write_compose.py [FOLDER]
"""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from unimq.adapter import load
from unimq.testing import Container, Recipe
from unimq.testing.ports import HOST
from unimq.testing.recipe import text
from unimq.testing.runtime import recipes, variable

SERVERS = ("rabbitmq", "activemq", "rocketmq", "redis")
HEADER = """\
# Written by scripts/write_compose.py, as are the folders beside it. See docs/containers.md.
#
#   docker compose up --wait [SERVICE...]
#"""


def words(command: Sequence[str]) -> str:
    """JSON is YAML, and Compose reads a single dollar sign as one of its own variables."""
    return json.dumps(list(command)).replace("$", "$$")


def source(server: str, path: str) -> str:
    return f"{server}/{PurePosixPath(path).name}"


def service(server: str, recipe: Recipe, container: Container) -> Iterator[str]:
    yield f"  {container.name}:"
    yield f"    image: ${{{variable(server, 'IMAGE')}:-{recipe.image}}}"
    if container.user:
        yield f"    user: {json.dumps(container.user)}"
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
    yield "    volumes:"
    if container.data:
        yield f"      - {container.name}:{container.data}"
    for path in container.files:
        yield f"      - ./{source(server, path)}:{path}:ro,z"
    yield "    healthcheck:"
    yield f"      test: {words(['CMD', *container.health])}"
    yield from ("      interval: 2s", "      timeout: 5s", "      start_period: 2m", "")


def files() -> dict[str, str]:
    written, urls, services, volumes = {}, [], [], []
    for server in SERVERS:
        _, reference, requirement = recipes()[server]
        recipe = load(reference, requirement)
        urls.append(f"# {server}: {recipe.url.format(address=f'{HOST}:{recipe.ports[0]}')}")
        for container in recipe.containers(recipe.ports, recipe.recommended):
            services += service(server, recipe, container)
            volumes += [f"  {container.name}:"] if container.data else []
            written |= {source(server, path): content for path, content in container.files.items()}
    lines = [HEADER, *urls, "", "name: unimq", "", "services:", *services, "volumes:", *volumes]
    return written | {"compose.yaml": text(*lines)}


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent.parent / "compose"
    for name, content in files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, "utf-8")
