"""The recipe for RabbitMQ in a container."""

from collections.abc import Mapping, Sequence

from unimq.testing.recipe import Container, Recipe, listens, text
from unimq.testing.server import Setting, as_text

PORT = 5672
CONFIG_FOLDER = "/etc/rabbitmq/conf.d"
DATA = "/var/lib/rabbitmq"


def containers(ports: Sequence[int], settings: Mapping[str, Setting]) -> list[Container]:
    return [
        Container(
            name="rabbitmq",
            command=["rabbitmq-server"],
            health=listens(PORT),
            files={f"{CONFIG_FOLDER}/90-unimq.conf": configuration(settings)},
            data=DATA,
            ports={ports[0]: PORT},
        )
    ]


def configuration(settings: Mapping[str, Setting]) -> str:
    # Clients of a published port do not come from the container's own loopback.
    config = {"loopback_users.guest": "false", **as_text(settings)}
    return text(*(f"{name} = {value}" for name, value in config.items()))


recipe = Recipe(
    image="rabbitmq:4.2.9",
    url="amqp://guest:guest@{address}",
    ports=[PORT],
    containers=containers,
    replicated_as={True: "unimq_rabbitmq.replicated_container:recipe"},
)
