"""A consumer's routine with the dedup store: being seen there, and noticing what the store forgets."""

from collections.abc import Callable
from contextlib import suppress

from unimq._engine.events import log
from unimq._model.errors import Error, Refused
from unimq.dedup import ANY_BODY, Store
from unimq.port import Deadline

_WITNESS_LIFE = 600.0
_REPEATS = "so copies of handled messages may be handled again"


class StoreWatch:
    def __init__(self, store: Store, client: str, count_forgotten: Callable[[int], None]) -> None:
        self._store = store
        self._client = client
        self._count_forgotten = count_forgotten
        #: Keys whose marks rise with each visit, so that a store that has gone back in time is found out.
        #: For each, its last mark, and how long it is sure to last.
        self._witnessed: dict[bytes, tuple[int, Deadline]] = {}
        self._evicted: int | None = None
        self._was_refused = False

    def visit(self) -> None:
        """An outage is left to the claims to report."""
        try:
            self._store.attend(self._client)
        except Refused as error:
            if not self._was_refused:
                log.warning("a claim will not outlast a handler that holds the GIL: %s", error)
            self._was_refused = True
        except Error:
            return
        with suppress(Error):
            self._check_evictions()
        with suppress(Error):
            self._check_witness()

    def _check_evictions(self) -> None:
        before, self._evicted = self._evicted, (evicted := self._store.evicted())
        if before is not None and evicted > before:
            log.error("the dedup store has evicted %d keys, %s. Run unimq doctor", evicted - before, _REPEATS)
            self._count_forgotten(evicted - before)

    def _check_witness(self) -> None:
        keys = self._store.witnesses(self._client)
        for key, mark in zip(keys, self._store.marks(keys), strict=True):
            last, lives = self._witnessed.get(key, (ANY_BODY, Deadline(0)))
            if lives.left and mark != ANY_BODY and (mark or 0) < last:
                log.error(
                    "the dedup store has lost keys, as after a restart or a failover, %s. Run unimq doctor",
                    _REPEATS,
                )
                self._count_forgotten(1)
                lives.reset(0)
            self._store.remember(key, last + 1, _WITNESS_LIFE)
            self._witnessed[key] = last + 1, Deadline(_WITNESS_LIFE / 2)
