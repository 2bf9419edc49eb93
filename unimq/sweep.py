"""One pass over what a source holds, for replay and purge. A crash can repeat a message, not lose one."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from unimq.address import Address
from unimq.broker import hang_up
from unimq.errors import Unavailable
from unimq.port import Deadline, Delivery
from unimq.record import Record, new_id, now_ms

if TYPE_CHECKING:
    from unimq.engine import Engine

_PREFETCH = 100
_LULL = 0.05
#: With no exact count to go by, this much silence means that nothing is left.
_SILENCE = 2.0


class Verdict(NamedTuple):
    counts: bool
    #: Where to send what before the original is acknowledged. With nothing, it is just removed.
    move: tuple[Address, Record] | None = None


def sweep(engine: "Engine", address: Address, judge: Callable[[Record], Verdict]) -> int:
    return _Sweep(engine, address, judge).run()


class _Sweep:
    def __init__(self, engine: "Engine", address: Address, judge: Callable[[Record], Verdict]) -> None:
        self._engine = engine
        self._address = address
        self._judge = judge
        self._stamp = new_id()
        self._began = now_ms()
        self._at_start = engine.count(address, None)
        self._seen = self._counted = 0
        self._met_newer = False

    def run(self) -> int:
        if not self._at_start:
            return 0
        timeout = self._engine.timeout
        deadline = Deadline(timeout)
        connection = self._engine.broker.open(deadline)
        try:
            connection.subscribe(self._address, _PREFETCH)
            progress_at = checked_at = time.monotonic()
            while self._seen < self._at_start or not (self._at_start.exact or self._met_newer):
                self._engine.check_open()
                deadline.reset(timeout)
                if settled := self._settle(connection.fetch(_PREFETCH, _LULL)):
                    deadline.reset(timeout)
                    connection.ack([delivery.receipt for delivery in settled])
                if any(not delivery.in_transit for delivery in settled):
                    progress_at = checked_at = time.monotonic()
                elif time.monotonic() - checked_at >= _LULL:
                    if self._is_over(time.monotonic() - progress_at):
                        break
                    checked_at = time.monotonic() + 4 * _LULL
        except Unavailable as error:
            connection.close()
            raise Unavailable(f"stopped after {self._counted} messages, with none lost: {error}") from None
        except BaseException:
            connection.close()
            raise
        hang_up(connection, timeout)
        return self._counted

    def _settle(self, deliveries: list[Delivery]) -> list[Delivery]:
        settled, counted = [], 0
        moves: dict[Address, list[Record]] = {}
        for delivery in deliveries:
            record = delivery.record
            if delivery.in_transit:
                moves.setdefault(self._address, []).append(record)
            elif self._is_newer(record):
                self._met_newer = True
                continue
            else:
                self._seen += 1
                counts, move = self._judge(record)
                counted += counts
                if move:
                    # Only a dead letter needs the stamp, and a stamped message is past its group's filter.
                    copy = replace(move[1], sweep=self._stamp) if self._address.dead else move[1]
                    copy.published_at = copy.published_at or now_ms()
                    copy.id = copy.id or new_id()
                    moves.setdefault(move[0], []).append(copy)
            settled.append(delivery)
        for address, records in moves.items():
            self._engine.outbox.publish(address, records)
        self._counted += counted
        return settled

    def _is_newer(self, record: Record) -> bool:
        if record.sweep == self._stamp:
            return True
        # Other hosts' clocks are trusted only once the count has been reached.
        return self._seen >= self._at_start and max(record.published_at, record.failed_at) > self._began

    def _is_over(self, silence: float) -> bool:
        left = self._engine.count(self._address, None)
        if not left and self._seen >= self._at_start:
            return True
        # A count may leave out what is on its way here, so even 0 needs the silence to back it.
        if not left or self._met_newer or not left.exact:
            return silence >= _SILENCE
        if silence >= self._engine.timeout:
            raise Unavailable(f"a consumer holds the rest of {self._address}. Close it and try again")
        return False
