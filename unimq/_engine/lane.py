"""One line of messages and one connection. It sends batches of whatever is ready, and resends in order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import chain

from unimq._engine.connections import Connector, pauses
from unimq._engine.events import log
from unimq._engine.restoring import PublishingConnection
from unimq._model.address import Address
from unimq._model.errors import Closed, Error, Unavailable
from unimq.port import Connection, Deadline, StoredWeakly
from unimq.record import Record

BATCH_MESSAGES = 500
BATCH_BYTES = 2_000_000
WINDOW_MESSAGES = 4 * BATCH_MESSAGES
WINDOW_BYTES = 8 * BATCH_BYTES
#: Keeps a nearly overdue send from costing the others their connection.
_LEAST_ATTEMPT = 1.0


class PendingSend(Future[str]):
    """Records that are confirmed together. Its result is the first one's ID."""

    def __init__(self, address: Address, records: Sequence[Record], timeout: float) -> None:
        super().__init__()
        self.address = address
        self.records = records
        self.size = sum([len(record.body) for record in records])
        self.deadline = Deadline(timeout)
        # What may already be on the wire cannot be cancelled.
        self.set_running_or_notify_cancel()


class Attempt:
    """One try at storing some sends, all to one address."""

    __slots__ = ("address", "answered", "overtaken", "problem", "reached", "refusals", "sends", "ticks")

    def __init__(self, sends: list[PendingSend]) -> None:
        self.address = sends[0].address
        #: A new list takes this one's place when some are overdue.
        self.sends = sends
        #: The connection is open, so from here on a delay or failure may be the destination's.
        self.reached = False
        #: How often the watcher has seen it waiting for the destination.
        self.ticks = 0
        #: Meanwhile the broker has promptly answered another send.
        self.overtaken = False
        #: The broker's word is final, so nothing here is sent again.
        self.answered = False
        self.refusals: dict[PendingSend, Error] = {}
        self.problem = ""


class Lane:
    """Callers hold the send queue's lock, except for `send`."""

    def __init__(
        self, connector: Connector, connection: PublishingConnection, lock: threading.Lock, timeout: float
    ) -> None:
        self.connection = connection
        self.work = threading.Condition(lock)
        self.attempt: Attempt | None = None
        self.messages = self.bytes = 0
        #: Since the last answer.
        self.failures = 0
        self.idle_ticks = 0
        self.retired = False
        self.rest = Deadline(0)
        self._pauses = pauses()
        self._connector = connector
        self._least_attempt = min(_LEAST_ATTEMPT, timeout)
        #: The rest of the batch, by address. It goes before the line.
        self._batch: deque[list[PendingSend]] = deque()
        self._line: deque[PendingSend] = deque()

    def has_room(self) -> bool:
        return self.messages < WINDOW_MESSAGES and self.bytes < WINDOW_BYTES

    def add(self, pending: PendingSend) -> None:
        self._line.append(pending)
        self.messages += len(pending.records)
        self.bytes += pending.size
        if not self.attempt:
            self.work.notify()

    def take_out(self, chosen: Callable[[PendingSend], object]) -> list[PendingSend]:
        """Of those that are not being sent."""
        taken: list[PendingSend] = []
        kept: deque[PendingSend] = deque()
        for pending in chain(*self._batch, self._line):
            (taken if chosen(pending) else kept).append(pending)
        if taken:
            self._batch, self._line = deque(), kept
            self._forget(taken)
        return taken

    def take_overdue(self) -> list[PendingSend]:
        overdue: list[PendingSend] = []
        attempt = self.attempt
        # An attempt that is about to end will know the cause.
        if attempt and attempt.reached and attempt.sends[-1].deadline.left > _LEAST_ATTEMPT:
            *earlier, last = attempt.sends
            kept: list[PendingSend] = []
            for pending in earlier:
                (kept if pending.deadline.left else overdue).append(pending)
            attempt.sends = [*kept, last]
            self._forget(overdue)
        return overdue + self.take_out(lambda pending: not pending.deadline.left)

    def _forget(self, sends: Iterable[PendingSend]) -> None:
        for pending in sends:
            self.messages -= len(pending.records)
            self.bytes -= pending.size

    def begin_alone(self, pending: PendingSend) -> Attempt:
        self.messages, self.bytes = len(pending.records), pending.size
        self.attempt = Attempt([pending])
        return self.attempt

    def begin(self) -> Attempt | None:
        """None if the next in line is overdue."""
        if not self._batch:
            self._fill_batch()
        if not self._batch[0][0].deadline.left:
            return None
        self.attempt = Attempt(self._batch.popleft())
        return self.attempt

    def _fill_batch(self) -> None:
        by_address: dict[Address, list[PendingSend]] = {}
        line, messages, size = self._line, 0, 0
        while line:
            pending = line[0]
            messages += len(pending.records)
            size += pending.size
            if by_address and (messages > BATCH_MESSAGES or size > BATCH_BYTES):
                break
            by_address.setdefault(pending.address, []).append(line.popleft())
        self._batch.extend(by_address.values())

    def send(self, attempt: Attempt) -> None:
        sends = attempt.sends
        batches = [pending.records for pending in sends]
        try:
            with self.connection.use(max(sends[0].deadline.left, self._least_attempt)) as connection:
                if len(sends) > 1:
                    # To hang up sooner would make copies of the younger ones, if the broker is merely slow.
                    connection.deadline.reset(max(sends[-1].deadline.left, self._least_attempt))
                attempt.reached = True
                attempt.refusals = self._store(connection, attempt.address, sends, batches)
                attempt.answered = True
        except (Unavailable, Closed) as error:
            attempt.problem = str(error)
        except Exception as error:
            if not isinstance(error, Error):
                log.exception("publishing failed")
                error = Unavailable(f"publishing failed: {error!r}")
            attempt.refusals, attempt.answered = dict.fromkeys(sends, error), True

    def _store(
        self,
        connection: Connection,
        address: Address,
        sends: list[PendingSend],
        batches: list[Sequence[Record]],
    ) -> dict[PendingSend, Error]:
        records = [record for batch in batches for record in batch]
        if address.kind == "topic":
            self.connection.restore(connection, address)
        try:
            refusals = self._connector.declaring(
                connection, address, lambda: connection.send(address, records)
            )
        except Error as error:
            if isinstance(error, Unavailable) and not isinstance(error, StoredWeakly):
                raise
            return dict.fromkeys(sends, error)
        if not refusals:
            return {}
        owners = [pending for pending, batch in zip(sends, batches, strict=True) for _ in batch]
        return {owners[index]: error for index, error in refusals.items()}

    def end(self, attempt: Attempt) -> None:
        self.attempt, self.idle_ticks = None, 0
        if attempt.answered:
            self._forget(attempt.sends)
            if self.failures:
                self.failures, self._pauses = 0, pauses()
                self.rest.reset(0)
        else:
            self._line.extendleft(reversed([*attempt.sends, *chain(*self._batch)]))
            self._batch.clear()
            self.failures += 1
            self.rest.reset(next(self._pauses))
        if self.messages:
            self.work.notify()

    def retire(self) -> None:
        """Its thread then hangs up and ends."""
        self.retired = True
        if self.attempt:
            self.connection.abandon()
        self.work.notify()
