"""What every test server offers, however it is run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import ClassVar, Self

Setting = str | int | float | bool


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


class Server(ABC):
    """A throwaway server. Leaving its `with` block stops it."""

    #: Whether only this process can reach it.
    in_process: ClassVar[bool] = False
    url: str

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def start(self) -> None:
        """Launch the server and wait until it answers a client."""

    @abstractmethod
    def kill(self) -> None:
        """End the server as `kill -9` does, keeping its address and data."""

    @abstractmethod
    def restart(self) -> None:
        """Start again with the same address and data. A live server is first stopped cleanly."""

    @abstractmethod
    def stop(self) -> None:
        """End everything and remove the data. This can be repeated."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
