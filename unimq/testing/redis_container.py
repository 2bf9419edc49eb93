"""The recipe for Redis in a container."""

from collections.abc import Mapping, Sequence

from unimq.testing.recipe import Container, Recipe, text
from unimq.testing.redis_server import directives, ping_redis
from unimq.testing.server import Setting

PORT = 6379
CONFIG = "/etc/unimq/redis.conf"


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    return [
        Container(
            name="redis",
            command=["redis-server", CONFIG],
            health=["sh", "-c", "redis-cli ping | grep -q PONG"],
            # Clients of a published port do not come from the container's own loopback.
            files={CONFIG: text("protected-mode no", *directives(settings))},
            data="/data",
            ports={ports[0]: PORT},
        )
    ]


recipe = Recipe(
    image="redis:7.2.16",
    url="redis://{address}",
    ports=[PORT],
    containers=containers,
    # A record of a handled message that is lost or evicted lets a duplicate through.
    recommended={"appendonly": True, "maxmemory-policy": "noeviction"},
    ping=ping_redis,
    replicated_as={
        True: "unimq.testing.redis_replicated_container:sentinel",
        "cluster": "unimq.testing.redis_replicated_container:cluster",
    },
)
