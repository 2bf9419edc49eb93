"""Looking at and recovering the messages that a queue or group gave up on."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from unimq._api.message import DeadLetter
from unimq._api.reading import Reading
from unimq._engine.drain import Disposition, Drain
from unimq._model.checks import whole
from unimq._model.errors import ConfigError
from unimq.port import Depth
from unimq.record import Record

MOST_PEEKED = 65_000


class DeadLetters(Reading[DeadLetter]):
    _message = DeadLetter

    def peek(self, limit: int = 100) -> list[DeadLetter]:
        """The oldest dead letters, left where they are."""
        whole(limit, "limit", most=MOST_PEEKED)
        engine, address = self._released(), self._address
        records = engine.inspect(address, lambda connection: connection.browse(address, limit))
        return [DeadLetter(record) for record in records]

    def depth(self) -> Depth:
        return self._released().count(self._address, None)

    def replay(self, ids: Iterable[str] | None = None) -> int:
        """Send all dead letters, or those with these IDs, back to start at attempt 1. Returns how many."""

        def revive(record: Record) -> Disposition:
            fresh = replace(record, attempt=1, due=0, expires=0, reason="", error="", failed_at=0)
            return Disposition(True, (self._address.source, fresh))

        return self._drain(ids, revive)

    def purge(self, ids: Iterable[str] | None = None) -> int:
        """Remove all dead letters, or those with these IDs. Returns how many."""
        return self._drain(ids, lambda _: Disposition(True))

    def _drain(self, ids: Iterable[str] | None, judge: Callable[[Record], Disposition]) -> int:
        if ids is None:
            return Drain(self._released(), self._address, judge).run()
        chosen = [ids] if isinstance(ids, str) or not isinstance(ids, Iterable) else list(ids)
        if not all(isinstance(id, str) for id in chosen):
            raise ConfigError("ids must be message IDs, as text")
        wanted = set(chosen)

        def judge_chosen(record: Record) -> Disposition:
            return judge(record) if record.id in wanted else Disposition(False, (self._address, record))

        return Drain(self._released(), self._address, judge_chosen).run() if wanted else 0
