"""Dedup inside this process. Clients that use the same name share their IDs."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from unimq.dedup.store import ANY_BODY, ClaimState, Store
from unimq.port import Endpoint, steady_time

_FIRST_SWEEP = 1024


@dataclass
class _Table:
    lock: threading.Lock = field(default_factory=threading.Lock)
    #: Each key's holder or, once it is done, its mark; and until when.
    entries: dict[bytes, tuple[str | int, float]] = field(default_factory=dict)
    sweep_at: int = _FIRST_SWEEP


_tables: dict[str, _Table] = {}


class MemoryStore(Store):
    in_process: ClassVar[bool] = True

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        self._table = _tables.setdefault(endpoints[0].host, _Table())

    def claim(self, claims: Sequence[tuple[bytes, str]], lease: float) -> list[ClaimState]:
        table, states = self._table, []
        with table.lock:
            now = steady_time()
            for key, owner in claims:
                holder, until = table.entries.get(key, (owner, now))
                if holder == owner or until <= now:
                    table.entries[key] = owner, now + lease
                    states.append(ClaimState.MINE)
                else:
                    states.append(ClaimState.DONE if isinstance(holder, int) else ClaimState.BUSY)
            if len(table.entries) > table.sweep_at:
                table.entries = {key: entry for key, entry in table.entries.items() if entry[1] > now}
                table.sweep_at = 2 * len(table.entries) + _FIRST_SWEEP
        return states

    def finish(self, key: bytes, window: float) -> None:
        self.remember(key, ANY_BODY, window)

    def remember(self, key: bytes, mark: int, window: float) -> None:
        with self._table.lock:
            self._table.entries[key] = mark, steady_time() + window

    def marks(self, keys: Sequence[bytes]) -> list[int | None]:
        with self._table.lock:
            entries, now = [self._table.entries.get(key, ("", 0)) for key in keys], steady_time()
        return [holder if isinstance(holder, int) and until > now else None for holder, until in entries]

    def release(self, claims: Sequence[tuple[bytes, str]]) -> None:
        table = self._table
        with table.lock:
            for key, owner in claims:
                if key in table.entries and table.entries[key][0] == owner:
                    del table.entries[key]

    def ping(self) -> None:
        pass

    def close(self) -> None:
        pass
