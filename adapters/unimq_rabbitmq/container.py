"""The recipe for RabbitMQ in a container."""

from collections.abc import Mapping, Sequence

from unimq.testing.recipe import Container, Recipe, listens, text
from unimq.testing.server import Setting, as_text

PORT = 5672


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    # Clients of a published port do not come from the container's own loopback.
    config = {"loopback_users.guest": "false", **as_text(settings)}
    lines = (f"{name} = {value}" for name, value in config.items())
    return [
        Container(
            name="rabbitmq",
            command=["rabbitmq-server"],
            health=listens(PORT),
            files={"/etc/rabbitmq/conf.d/90-unimq.conf": text(*lines)},
            data="/var/lib/rabbitmq",
            ports={ports[0]: PORT},
        )
    ]


recipe = Recipe(
    image="rabbitmq:4.2.9", url="amqp://guest:guest@{address}", ports=[PORT], containers=containers
)
