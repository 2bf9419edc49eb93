"""One pass over a source, to replay, purge or move it. A crash can repeat a message, not lose one."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from unimq._engine.engine import Engine
from unimq._engine.send_queue import BATCH_BYTES, BATCH_MESSAGES, PendingSend, SendQueue
from unimq._model.address import Address
from unimq._model.errors import Unavailable
from unimq.port import Connection, Deadline, Delivery, Depth
from unimq.record import Record, new_id

_LULL = 0.05
#: With no exact count to go by, this much silence means that nothing is left.
_SILENCE = 2.0


class Disposition(NamedTuple):
    counts: bool
    #: Where to send what before the original is acknowledged. With nothing, it is just removed.
    move: tuple[Address, Record] | None = None


class Drain:
    def __init__(
        self,
        engine: Engine,
        address: Address,
        judge: Callable[[Record], Disposition],
        *,
        send_queue: SendQueue | None = None,
        prefetch: int = 100,
    ) -> None:
        #: How many messages that count have been settled so far.
        self.counted = 0
        self._engine = engine
        self._address = address
        self._judge = judge
        self._send_queue = send_queue or engine.send_queue
        #: What is sent to the same broker can come round again.
        self._at_home = send_queue is None
        self._prefetch = prefetch
        self._stamp = new_id()
        self._began = self._engine.clock.now_ms()
        self._can_count = "count" in engine.connector.implements
        self._at_start = Depth(0, "at least")
        if self._can_count:
            self._at_start = engine.count(address, None) if self._at_home else engine.glance(address)
        self._seen = 0
        self._met_newer = False
        self._fetched: list[tuple[Delivery, Disposition]] = []
        self._sent: list[tuple[Delivery, Disposition]] = []
        self._sends: list[PendingSend] = []

    def run(self, *, until: Callable[[], bool] | None = None, follow: bool = False) -> int:
        """Go through what is there now or, with `follow`, through whatever comes until `until` is true."""
        if self._can_count and not (self._at_start or follow):
            return 0
        try:
            with self._engine.own_connection() as connection:
                self._subscribe(connection)
                self._pump(connection, until or bool, follow)
            self._engine.connector.report_losses(connection, self._address)
        except Unavailable as error:
            raise Unavailable(f"stopped after {self.counted} messages, with none lost: {error}") from None
        return self.counted

    def _subscribe(self, connection: Connection) -> None:
        self._engine.looking(
            connection, self._address, lambda: connection.subscribe(self._address, self._prefetch)
        )

    def _pump(self, connection: Connection, until: Callable[[], bool], follow: bool) -> None:
        silence, patience, next_check = Deadline(_SILENCE), Deadline(self._engine.timeout), Deadline(_LULL)
        while not until() and (follow or not self._has_seen_all()):
            self._engine.check_open()
            connection.deadline.reset(self._engine.timeout)
            deliveries = connection.fetch(self._prefetch, _LULL)
            if receipts := connection.taken_back():
                self._lose(set(receipts))
            self._engine.connector.report_losses(connection, self._address)
            seen = self._seen
            self._take(deliveries)
            if all(pending.done() for pending in self._sends):
                self._settle(connection)
            if self._seen > seen or self._sends:
                silence.reset(_SILENCE)
                patience.reset(self._engine.timeout)
                next_check.reset(_LULL)
            elif not follow and not next_check.left:
                if self._is_over(not silence.left, not patience.left):
                    break
                next_check.reset(5 * _LULL)
        while self._fetched or self._sent:
            self._settle(connection)

    def _lose(self, receipts: set[object]) -> None:
        """They will come again, and are dealt with then."""
        for held in (self._fetched, self._sent):
            self._seen -= sum(each.receipt in receipts and not each.in_transit for each, _ in held)
            held[:] = [entry for entry in held if entry[0].receipt not in receipts]

    def _take(self, deliveries: list[Delivery]) -> None:
        for delivery in deliveries:
            record = delivery.record
            if not delivery.in_transit and self._is_newer(record):
                self._met_newer = True
                continue
            self._seen += not delivery.in_transit
            record.id = record.id or new_id()
            record.published_at = record.published_at or self._engine.clock.now_ms()
            stays = delivery.in_transit and self._at_home
            self._fetched.append(
                (delivery, Disposition(False, (self._address, record)) if stays else self._judge(record))
            )

    def _settle(self, connection: Connection) -> None:
        """Acknowledge the last batch and send the next. With only one in flight, order survives a failure."""
        for pending in self._sends:
            self._send_queue.wait(pending)
        connection.deadline.reset(self._engine.timeout)
        if self._sent:
            connection.ack([delivery.receipt for delivery, _ in self._sent])
        self.counted += sum(disposition.counts for _, disposition in self._sent)

        moves: dict[Address, list[Record]] = {}
        size = taken = 0
        for delivery, (_, move) in self._fetched:
            size += len(delivery.record.body)
            if taken and (size > BATCH_BYTES or taken == BATCH_MESSAGES):
                break
            taken += 1
            if move:
                # Only a dead letter needs the stamp, and a stamped message is past its group's filter.
                copy = replace(move[1], sweep=self._stamp) if self._address.dead else move[1]
                moves.setdefault(move[0], []).append(copy)
        self._sent, self._fetched = self._fetched[:taken], self._fetched[taken:]
        self._sends = [self._send_queue.submit(address, records) for address, records in moves.items()]
        for pending in self._sends:
            pending.add_done_callback(lambda _: connection.wake())
        if self._sent and not self._sends:
            self._settle(connection)

    def _has_seen_all(self) -> bool:
        return self._seen >= self._at_start and (self._at_start.exact or self._met_newer)

    def _is_newer(self, record: Record) -> bool:
        if not self._at_home:
            return False
        if record.sweep == self._stamp:
            return True
        # Other hosts' clocks are trusted only once the count has been reached.
        return self._seen >= self._at_start and max(record.published_at, record.failed_at) > self._began

    def _is_over(self, silent: bool, out_of_patience: bool) -> bool:
        if not self._can_count:
            return silent
        left = self._engine.glance(self._address)
        if not left and self._seen >= self._at_start:
            return True
        # A count may leave out what is on its way here, so even 0 needs the silence to back it.
        if not left or self._met_newer or not left.exact:
            return silent
        if out_of_patience:
            raise Unavailable(f"a consumer holds the rest of {self._address}. Close it and try again")
        return False
