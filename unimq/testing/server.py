"""What every test server offers, however it is run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import ClassVar, Self

from unimq import ConfigError, Unsupported, connect

Setting = str | int | float | bool
#: True for a server's usual way to replicate, or the name of another way.
Replication = bool | str

START_TIMEOUT = 120


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. The one certificate is both the server's and the client's."""

    cafile: str | PathLike[str]
    certfile: str | PathLike[str]
    keyfile: str | PathLike[str]


@dataclass(frozen=True)
class Options:
    credentials: tuple[str, str] | None = field(default=None, repr=False)
    tls: Tls | None = None
    settings: Mapping[str, Setting] = field(default_factory=dict)
    version: str | None = None
    image: str | None = None
    replicated: Replication = False


class Node(ABC):
    """What a test can take away: one member of a replicated server, or a whole server."""

    @abstractmethod
    def kill(self) -> None:
        """End it as `kill -9` does, keeping its address and data."""

    @abstractmethod
    def restart(self) -> None:
        """Start again with the same address and data. If it is running, it is first stopped cleanly.

        A member of a replicated server has caught up when this returns, so that another can be taken away.
        """

    def freeze(self) -> None:
        """Suspend it: its connections stay open, and nothing is answered until `thaw`."""
        raise Unsupported(f"{type(self).__name__} cannot be frozen. Use a real server")

    def thaw(self) -> None:
        """Let it go on after `freeze`."""
        raise Unsupported(f"{type(self).__name__} cannot be frozen. Use a real server")


class Server(Node):
    """A throwaway server. Leaving its `with` block stops it."""

    #: Whether only this process can reach it.
    in_process: ClassVar[bool] = False
    #: For each value of `replicated` that it takes, the server that is started instead, as "module:Class".
    replicated_as: ClassVar[Mapping[Replication, str]] = {}
    #: False if each node has messages of its own, which wait while it is away.
    fails_over: bool = True
    url: str
    #: When its first process began, after any download, by `time.monotonic`.
    launched_at = 0.0

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def start(self) -> None:
        """Launch the server and wait until it answers a client."""

    @abstractmethod
    def stop(self) -> None:
        """End everything and remove the data. This can be repeated."""

    @property
    def nodes(self) -> Sequence[Node]:
        """The members that hold its data. The first one leads when `start` returns."""
        return [self]

    def leader(self) -> Node:
        """The node that takes writes now, as the servers tell it. Raises `Unavailable` while none does."""
        return self.nodes[0]

    def memory(self) -> int:
        """The bytes that all its processes have resident, without the files that they map."""
        raise Unsupported(f"{type(self).__name__} has no memory of its own. Use a real server")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def ping(url: str) -> None:
    with connect(url, timeout=2, dedup="") as client:
        client.ping()


def as_text(settings: Mapping[str, Setting], *, true: str = "true", false: str = "false") -> dict[str, str]:
    texts = {
        name: true if value is True else false if value is False else str(value)
        for name, value in settings.items()
    }
    for name, text in texts.items():
        if {"\n", "\r"} & {*name, *text}:
            raise ConfigError(f"the setting {name!r} has a line break. Give each setting its own entry")
    return texts
