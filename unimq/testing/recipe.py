"""How a server runs in containers. The docker runtime and compose/ are both made from this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from unimq.testing.server import Setting, ping


@dataclass(frozen=True, kw_only=True)
class Container:
    name: str
    command: Sequence[str]
    #: Replaces the image's entry point.
    entry_point: Sequence[str] | None = None
    #: Replaces the user that the image starts as.
    user: str | None = None
    #: A command that succeeds inside the container once it serves.
    health: Sequence[str]
    #: The text of each file to put in, by its path.
    files: Mapping[str, str]
    #: The folder that must outlast the container, if any.
    data: str | None = None
    #: Each published port with the inner port that it leads to.
    ports: Mapping[int, int] = field(default_factory=dict)
    #: An earlier container whose network it shares. That one publishes the ports of both.
    network_of: str | None = None
    #: Whether `kill`, `restart` and `freeze` touch it.
    main: bool = True


@dataclass(frozen=True, kw_only=True)
class Recipe:
    #: As "repository:tag".
    image: str
    #: With `{address}` for the host and the first port.
    url: str
    #: The customary ports. The docker runtime publishes as many adjacent free ones instead.
    ports: Sequence[int]
    #: Takes the published ports and the settings. Each container is healthy before the next starts.
    containers: Callable[[Sequence[int], Mapping[str, Setting]], Sequence[Container]]
    #: The settings for production. compose/ has them, and `start` only when they are passed to it.
    recommended: Mapping[str, Setting] = field(default_factory=dict)
    #: Takes the URL, and raises `unimq.Error` unless a real client gets an answer.
    ping: Callable[[str], None] = ping
    #: Takes a tag, and names its repository if that is not the one of `image`.
    other_repository: Callable[[str], str | None] = lambda tag: None

    def image_of(self, tag: str) -> str:
        return f"{self.other_repository(tag) or self.image.rpartition(':')[0]}:{tag}"


def listens(port: int) -> list[str]:
    """A health check for an image that has bash. It costs far less than starting a Java or Erlang tool."""
    return ["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"]


def text(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)
