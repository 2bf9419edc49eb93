"""Dedup stores: what one must do, how it announces itself, and how the core finds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points

from unimq._model.errors import ConfigError
from unimq.adapter import Plugin, find_plugin, load
from unimq.dedup.store import ANY_BODY, ClaimState, Store

__all__ = ["ANY_BODY", "ClaimState", "Store", "StorePlugin", "open_store", "stores"]


@dataclass(frozen=True, kw_only=True)
class StorePlugin(Plugin):
    """What an entry point in the group `unimq.dedup_stores` refers to."""

    #: A subclass of `Store`, as "module:Class".
    store: str
    #: Whether a URL may list hosts, which together are one store.
    takes_several_hosts: bool = False


MEMORY = StorePlugin(schemes={"memory": 0}, store="unimq.dedup.memory:MemoryStore", requirement="unimq")
REDIS = StorePlugin(
    schemes={"redis": 6379, "redis+sentinel": 26379, "redis+cluster": 6379},
    tls_schemes={"rediss": 6379, "rediss+sentinel": 26379, "rediss+cluster": 6379},
    takes_path=True,
    takes_several_hosts=True,
    options={"sentinel_username": str, "sentinel_password": str},
    store="unimq.dedup.redis:RedisStore",
    requirement="unimq[redis]",
)


@cache
def stores() -> Mapping[str, StorePlugin]:
    """Every installed store, by its name."""
    return {point.name: point.load() for point in entry_points(group="unimq.dedup_stores")}


def open_store(url: str, timeout: float) -> Store:
    """It connects when it is first used."""
    name, endpoints = find_plugin(url, stores(), {"lease": 10})
    plugin = stores()[name]
    if len(endpoints) > 1 and not plugin.takes_several_hosts:
        raise ConfigError("dedup takes one host: two stores would not know each other's IDs")
    # Consuming pauses on an outage anyway, so a longer wait would only delay the news.
    store: Store = load(plugin.store, plugin.requirement)(endpoints, min(timeout, 2.0))
    return store
