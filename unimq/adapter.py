"""How a broker's adapter announces itself, and how the core finds it."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import Any, Literal

from unimq._model import url as urls
from unimq._model.clock import REAL_TIME, Clock
from unimq._model.errors import ConfigError
from unimq._model.pasted import Scheme
from unimq._model.pasted import bare_url as bare_url
from unimq._model.patching import check_patching
from unimq.port import OPTIONAL, Connection, Endpoint, is_stand_in

DoneBy = Literal["broker", "both", "unimq", "nobody"]


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """What an adapter and a dedup store have in common: the URLs that they take."""

    #: Each URL scheme with its default port.
    schemes: Mapping[str, int]
    tls_schemes: Mapping[str, int] = field(default_factory=dict)
    #: What `pip install` needs to make its classes importable.
    requirement: str
    takes_path: bool = False
    #: Its own URL options, each with a function that turns the text into a value or raises `ValueError`.
    #: A name such as "client.*" stands for a family. The values that a URL gives are in `Endpoint.options`.
    options: Mapping[str, Callable[[str], Any]] = field(default_factory=dict)

    @property
    def ports(self) -> Mapping[str, int]:
        return {**self.schemes, **self.tls_schemes}


class _Jobs:
    """A field that reads as what follows from the adapter's methods, with the corrections that were given."""

    def __set__(self, adapter: "Adapter", corrections: Mapping[str, DoneBy] | None) -> None:
        vars(adapter)["jobs"] = corrections or {}

    def __get__(self, adapter: "Adapter | None", _: object) -> Mapping[str, DoneBy]:
        if not adapter:
            return None  # type: ignore[return-value]  # the field's default
        has = adapter.implements
        waiting: DoneBy = "both" if "take_waiting" in has else "unimq"
        jobs: dict[str, DoneBy] = {
            "work queue": "broker",
            "fanout": "broker",
            "broadcast": "broker",
            "ordering": "both",
            # Messages come back late where the client renews leases on them.
            "redelivery": "both" if "time_to_return" in has else "broker",
            "delay": waiting,
            "retry": waiting,
            # Counting is slow where the client does it, by reading.
            "depth": "unimq" if "glance" in has else "broker",
            "delete": "broker",
        }
        jobs |= vars(adapter)["jobs"]
        for job, method in (("depth", "count"), ("delete", "delete")):
            if method not in has:
                jobs[job] = "nobody"
        return jobs


@dataclass(frozen=True, kw_only=True, repr=False)
class Adapter(Plugin):
    """What an entry point in the group `unimq.adapters` refers to.

    Classes are named as "module:Class", so that a client library is imported only when it is used.
    """

    #: A subclass of `unimq.port.Connection`.
    connection: str
    #: A subclass of `unimq.testing.Server`.
    server: str
    #: A `unimq.testing.Recipe`, if the server can also run in containers.
    container: str | None = None
    #: For `unimq compare`: who does each job. Give only what the methods do not show. The rest are unimq's.
    jobs: _Jobs = _Jobs()
    #: The server settings, beyond its stock ones, under which a confirmed message is on disk.
    flush_settings: Mapping[str, str] = field(default_factory=dict)

    def connection_class(self) -> type[Connection]:
        found: type[Connection] = load(self.connection, self.requirement)
        return found

    @property
    def implements(self) -> frozenset[str]:
        """The port's optional methods that it has."""
        kind = self.connection_class()
        return frozenset(name for name in OPTIONAL if not is_stand_in(getattr(kind, name)))


@cache
def adapters() -> Mapping[str, Adapter]:
    """Every installed adapter, by its broker's name."""
    return {point.name: point.load() for point in entry_points(group="unimq.adapters")}


def find_adapter(url: str, clock: Clock = REAL_TIME) -> tuple[str, list[Endpoint]]:
    """The name of the adapter that takes this URL, and the URL's hosts."""
    name, endpoints = find_plugin(url, adapters(), {"heartbeat": 10}, takes_prefix=True, clock=clock)
    if endpoints[0].port:
        check_patching("select")
    return name, endpoints


def find_plugin(
    url: str,
    plugins: Mapping[str, Plugin],
    durations: Mapping[str, float],
    *,
    takes_prefix: bool = False,
    clock: Clock = REAL_TIME,
) -> tuple[str, list[Endpoint]]:
    """`durations` are the options that all these plug-ins take, with their defaults."""
    schemes = {
        scheme: Scheme(name, port, scheme in plugin.tls_schemes)
        for name, plugin in plugins.items()
        for scheme, port in plugin.ports.items()
    }
    parts = urls.split(url, schemes)
    name, port, tls = schemes[parts.scheme]
    plugin = plugins[name]
    return name, urls.endpoints(
        parts,
        port=port,
        tls=tls,
        takes_path=plugin.takes_path,
        durations=durations,
        own_options=plugin.options,
        takes_prefix=takes_prefix,
        clock=clock,
    )


def load(reference: str, requirement: str) -> Any:
    try:
        return pkgutil.resolve_name(reference)
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"the Python package {error.name!r} is missing. Install it with: pip install '{requirement}'"
        ) from None
