"""How a server runs in containers. The docker runtime and compose/ are both made from this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from unimq.testing.ports import HOST
from unimq.testing.server import Replication, Setting, ping


@dataclass(frozen=True, kw_only=True)
class Container:
    name: str
    command: Sequence[str]
    #: Replaces the image's entry point.
    entry_point: Sequence[str] | None = None
    #: Replaces the user that the image starts as.
    user: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    #: A command that succeeds inside the container once it serves.
    health: Sequence[str]
    #: The text of each file to put in, by its path.
    files: Mapping[str, str]
    #: The folder that must outlast the container, if any.
    data: str | None = None
    #: An earlier container whose `data` it shares.
    data_of: str | None = None
    #: Each published port with the inner port that it leads to.
    ports: Mapping[int, int] = field(default_factory=dict)
    #: An earlier container whose network it shares. That one publishes the ports of both.
    network_of: str | None = None
    #: Whether it is one of `nodes`, which `kill`, `restart` and `freeze` touch.
    main: bool = True


class Member(Protocol):
    """A node, as a recipe's questions see it."""

    @property
    def is_running(self) -> bool:
        """False while it is killed or frozen."""

    @property
    def frozen(self) -> bool: ...

    def run(self, *command: str) -> str:
        """What a program prints in its container. Raises `Unavailable` if that fails."""

    def log(self) -> bytes:
        """What it has printed since it last started."""


class Running(Protocol):
    """A server whose containers have been started."""

    url: str
    #: The published ones, in the order of the recipe's.
    ports: Sequence[int]

    @property
    def nodes(self) -> Sequence[Member]: ...


@dataclass(frozen=True, kw_only=True)
class Recipe:
    #: As "repository:tag".
    image: str
    #: With `{address}` for the host and the first port, or for the list of `listed` ones.
    url: str
    #: The customary ports. The docker runtime publishes as many adjacent free ones instead.
    ports: Sequence[int]
    #: How many of the first ports are in the URL.
    listed: int = 1
    #: Takes the published ports and the settings. At the first start each container is healthy before the
    #: next starts. After that, and in Compose, a container waits only for the one whose network it shares.
    containers: Callable[[Sequence[int], Mapping[str, Setting]], Sequence[Container]]
    #: The settings for production. compose/ has them, and `start` only when they are passed to it.
    recommended: Mapping[str, Setting] = field(default_factory=dict)
    #: Takes the URL, and raises `unimq.Error` unless a real client gets an answer.
    ping: Callable[[str], None] = ping
    #: Takes a tag, and names its repository if that is not the one of `image`.
    other_repository: Callable[[str], str | None] = lambda tag: None
    #: For each value of `replicated` that it takes, the recipe that is used instead, as "module:name".
    replicated_as: Mapping[Replication, str] = field(default_factory=dict)
    #: The index of the node that takes writes. Raises `Unavailable` while none does.
    leader: Callable[[Running], int] = lambda server: 0
    #: Raises `unimq.Error` unless the node with that index has caught up. Without it, `ping` decides.
    ping_node: Callable[[Running, int], None] | None = None
    #: As `Server.fails_over`.
    fails_over: bool = True

    def image_of(self, tag: str) -> str:
        return f"{self.other_repository(tag) or self.image.rpartition(':')[0]}:{tag}"

    def url_at(self, ports: Sequence[int]) -> str:
        return self.url.format(address=",".join(f"{HOST}:{port}" for port in ports[: self.listed]))


def network(name: str, ports: Sequence[int], program: str = "sleep infinity") -> Container:
    """A container that only holds a network for the nodes, so that the loss of a node leaves it standing.

    Nodes tell each other and their clients where they are. On one network, with each port published under
    its own number, an address on loopback is right both inside and outside.
    """
    return Container(
        name=name,
        entry_point=["sh", "-c"],
        # A container's first process ignores SIGTERM unless it has a handler.
        command=[f"trap 'exit 0' TERM; {program} & wait $!"],
        health=["sh", "-c", ":"],
        files={},
        ports={port: port for port in ports},
        main=False,
    )


def running(server: Running) -> list[int]:
    """The indexes of the nodes that are of any use to ask."""
    return [index for index, node in enumerate(server.nodes) if node.is_running]


def listens(*ports: int) -> list[str]:
    """A health check for an image that has bash: one of these ports is open.

    It costs far less than starting a Java or Erlang tool.
    """
    return ["bash", "-c", " || ".join(f": </dev/tcp/{HOST}/{port}" for port in ports)]


def text(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)
