"""A group's or broadcast's three filters as one test, and whom a message is for."""

import json
from collections.abc import Iterable
from enum import Enum, auto
from functools import lru_cache
from typing import Protocol

from unimq._model.errors import ConfigError
from unimq._model.headers import Headers, header_texts
from unimq._model.patterns import compile_keys, simplify
from unimq._model.roster import Roster

#: The text of a filter that matches every message.
EVERYTHING = "{}"
_PASSES_IN_A_BURST = 8


class Routed(Protocol):
    """What a filter reads of a message."""

    key: str
    headers: dict[str, str]


class Filter:
    def __init__(
        self,
        keys: str | Iterable[str] | None = None,
        headers: Headers | None = None,
        where: str | None = None,
    ) -> None:
        patterns = _patterns(keys)
        self._key_matches = compile_keys(patterns)
        self.keys = tuple(sorted({simplify(pattern) for pattern in patterns}))
        self._any_key = "#" in self.keys
        self._headers = header_texts({} if headers is None else headers, ConfigError).items()
        self._where = None
        if where is not None:
            # Imported here because the parser library takes longer to load than the rest of unimq.
            from unimq._model.where import compile_where

            self._where = compile_where(where)
        self.takes_all = self._any_key and not self._headers and not self._where
        parts = {"keys": not self._any_key and self.keys, "headers": dict(self._headers), "where": where}
        #: The same for equal filters, and empty if none was given.
        self.text = ""
        if (keys, headers, where) != (None, None, None):
            given = {name: part for name, part in parts.items() if part}
            self.text = json.dumps(given, sort_keys=True, separators=(",", ":"))

    def matches(self, record: Routed) -> bool:
        return (
            (self._any_key or self._key_matches(record.key))
            and self._headers <= record.headers.items()
            and (not self._where or self._where(record.headers))
        )


@lru_cache(256)
def filter_from(text: str) -> Filter:
    try:
        return Filter(**json.loads(text or EVERYTHING))
    except (ConfigError, TypeError, ValueError):
        # A later release wrote it, and it may match anything.
        return Filter()


class WantedBy(Enum):
    #: One that is running.
    A_CONSUMER = auto()
    #: One that nobody reads with just now.
    A_FILTER = auto()


def wanted_by(roster: Roster, record: Routed, *, or_formerly: bool) -> WantedBy | None:
    """`or_formerly` also counts the filters whose last consumers have gone."""
    taker = None
    for text in (roster.newest, *roster.readers):
        clients = roster.readers.get(text)
        if text and (clients or or_formerly or text == roster.newest) and filter_from(text).matches(record):
            if clients:
                return WantedBy.A_CONSUMER
            taker = WantedBy.A_FILTER
    return taker


def pause_before_pass(taker: WantedBy, passes: int, longest: float) -> float:
    """Chance decides who gets a message next, so it goes round in bursts, with ever longer pauses between."""
    if taker is WantedBy.A_FILTER:
        return longest / 2
    bursts, rest = divmod(passes, _PASSES_IN_A_BURST)
    return 0 if rest else min(longest, (1 << min(bursts, 20)) / 16)


def _patterns(keys: object) -> list[str]:
    if keys is None:
        return ["#"]
    if isinstance(keys, str):
        return [keys]
    if isinstance(keys, Iterable) and (patterns := list(keys)):
        return patterns
    raise ConfigError("keys must be one or more patterns. Leave it out to take every key")
