"""A subscription's IO thread: it fetches, acknowledges and reconnects. It waits only for the broker."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import Protocol

from unimq._engine.connections import GRACE, hang_up, pauses
from unimq._engine.events import tell
from unimq._engine.hosts import AFTER_REFUSAL
from unimq._engine.scheduler import NO_SESSION, Job
from unimq._engine.services import Services
from unimq._model.address import Address
from unimq._model.errors import Refused, Unavailable
from unimq.port import Connection, Deadline, Delivery

#: A connection that has lasted this long was sound, so the pauses after its loss start short again.
_STEADY = 5.0
_TO_LET_OTHERS_IN = 0.02
#: For acknowledgements that are in no hurry. Each few that went out would bring a few messages, and so on.
ACKS_MAY_GATHER = 0.1


class Holder(Protocol):
    """Whoever holds what the loop fetches. The loop calls it on its own thread."""

    def accept(self, deliveries: list[Delivery]) -> None:
        """Called after every fetch, even an empty one."""

    def jobs(self) -> Iterable[Job]: ...

    def drop_stale(self) -> None:
        """Some receipts have become worthless."""

    def quiet_for(self, at_most: float) -> float: ...

    def await_settling(self, timeout: float) -> None: ...

    def on_stop(self) -> None:
        """Called once, on the thread that stops the loop. It must not block."""


class FetchLoop:
    def __init__(self, services: Services, address: Address, prefetch: int, holder: Holder) -> None:
        self.prefetch = prefetch
        #: How many messages to hold now. It is below `prefetch` for a while after `give_back`.
        self.window = prefetch
        #: Counts the connections that have ended.
        self.session = 0
        self.outage = services.connector.outage(f"consuming from {address}")
        #: Settled, and not yet acknowledged to the broker.
        self.settled: deque[Job] = deque()
        self._address = address
        self._holder = holder
        self._connector = services.connector
        self._clock = services.clock
        self._timeout = services.timeout
        self._deadline = Deadline(services.timeout)
        self._connection: Connection | None = None
        self._gathering = Deadline(0)
        self._acks_are_urgent = self._asleep = False
        #: After `step_down`, how long to leave the source to the others.
        self._away_for: float | None = None
        self._away_pauses, self._worked = pauses(), 0
        self._stopping = threading.Event()
        self._not_stopped = threading.Lock()
        self._thread = threading.Thread(target=self._run, name=f"unimq-io-{address.path}", daemon=True)

    def start(self, timeout: float) -> None:
        """Subscribe on the caller's thread, so that the caller sees what is wrong."""
        deadline, pause = Deadline(timeout), pauses()
        while not self._connection:
            try:
                self.subscribe(deadline.left)
            except Unavailable:
                if (seconds := next(pause)) >= deadline.left or self._stopping.wait(seconds):
                    raise
        self._thread.start()

    def subscribe(self, timeout: float) -> None:
        self._deadline.reset(timeout)
        connector, address, self.window = self._connector, self._address, self.window or 1
        stepped_down, self._away_for = self._away_for is not None, None
        connection = connector.open(self._deadline)
        try:
            # A broker that was away may have kept the queue, and lost what feeds it.
            if self.session and not stepped_down and address.source in connector.declared:
                connector.declare(connection, address)
            connector.declaring(connection, address, lambda: connection.subscribe(address, self.window))
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        self.outage.end()

    def ack(self, job: Job, at_once: bool = True) -> None:
        self.settled.append(job)
        if at_once:
            self._acks_are_urgent = True
            if self._asleep:
                self.wake()

    def hurry_acks(self) -> None:
        self._acks_are_urgent = True
        self.wake()

    def widen(self, prefetch: int) -> None:
        if prefetch > self.window:
            self.window, self.prefetch = prefetch, max(prefetch, self.prefetch)
            self.wake()

    def give_back(self) -> None:
        """On its own thread: return all that the holder has let go of, and take nothing until `widen`."""
        assert self._connection
        self.window = 0
        kept = self._unacknowledged()
        self._deadline.reset(self._timeout)
        self._connection.give_back([job.receipt for job in kept if job.session == self.session])

    def step_down(self, worked: int) -> None:
        """On its own thread: hang up and subscribe anew, behind the others. `worked` rises with its work."""
        if worked > self._worked:
            self._away_pauses, self._worked = pauses(), worked
        self._away_for = next(self._away_pauses) + _TO_LET_OTHERS_IN

    def wake(self) -> None:
        if self._asleep and (connection := self._connection):
            self._asleep = False
            connection.wake()

    def _run(self) -> None:
        self._clock.watch(self.wake)
        pause = pauses()
        try:
            while self._connection or not self.stopped:
                unsteady = Deadline(_STEADY)
                try:
                    if not self._connection:
                        self.subscribe(self._timeout)
                    while self._connection:
                        self.turn(self._connector.heartbeat)
                    self._stopping.wait(self._away_for or 0)
                except Exception as error:
                    self._interrupted(error)
                    pause = pause if unsteady.left else pauses()
                    self._stopping.wait(AFTER_REFUSAL if isinstance(error, Refused) else next(pause))
        finally:
            self._clock.unwatch(self.wake)
            self.end_session()

    def _interrupted(self, error: Exception) -> None:
        self.end_session()
        if not self.stopped:
            self.outage.begin(error)
            tell(lambda observer: observer.held_up(self._address, error))

    def turn(self, most_to_wait: float) -> None:
        """Acknowledge, and then either fetch once or, after `stop` or `step_down`, hang up."""
        connection = self._connection
        assert connection
        # Set before anything is looked at, so that whatever comes later rings the bell.
        self._asleep = True
        self._deadline.reset(self._timeout)
        if cause := self._connector.hosts.why_left(connection):
            raise cause
        if self._stopping.is_set() or self._away_for is not None:
            # The last fetch may have sent a copy onward. Unacknowledged, its original would double it.
            self._holder.await_settling(self._deadline.left - GRACE)
            self._deadline.reset(self._timeout)
            self._send_acks(connection)
            hang_up(connection, self._timeout)
            self._connector.report_losses(connection, self._address)
            self.end_session()
            return
        if self.settled and (self._acks_are_urgent or not self._gathering.left):
            self._send_acks(connection)
        deliveries = connection.fetch(self.window, self._holder.quiet_for(most_to_wait))
        self._asleep = False
        if receipts := connection.taken_back():
            self._lose(set(receipts))
        self._holder.accept(deliveries)
        self._connector.report_losses(connection, self._address)

    def _send_acks(self, connection: Connection) -> None:
        self._acks_are_urgent = False
        self._gathering.reset(ACKS_MAY_GATHER)
        jobs = [self.settled.popleft() for _ in range(len(self.settled))]
        if receipts := [job.receipt for job in jobs if job.session == self.session]:
            connection.ack(receipts)

    def _unacknowledged(self) -> set[Job]:
        # In this order, because a job is among the settled before its holder forgets it.
        return {*self._holder.jobs(), *self.settled.copy()}

    def _lose(self, receipts: set[object]) -> None:
        for job in self._unacknowledged():
            if job.receipt in receipts:
                job.session = NO_SESSION
        self._holder.drop_stale()

    def end_session(self) -> None:
        if connection := self._connection:
            self._connection = None
            connection.close()
            self.session += 1
            self._holder.drop_stale()

    def stop(self, timeout: float) -> None:
        """Send the last acknowledgements and hang up, within `timeout` or a moment. Does not wait."""
        self._deadline.end_within(max(timeout, GRACE) if self._connection else 0)
        if self._not_stopped.acquire(blocking=False):
            self._holder.on_stop()
        self._stopping.set()
        self.wake()

    def join(self) -> None:
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            # Only a host name that does not resolve can outlast the deadline.
            while self._thread.is_alive() and self._deadline.left:
                self._thread.join(0.2)
            self._thread.join(GRACE)

    @property
    def stopped(self) -> bool:
        return self._stopping.is_set()

    @property
    def running(self) -> bool:
        return self._thread.is_alive() or not self.stopped

    @property
    def problem(self) -> str | None:
        if self._thread.ident and not self._thread.is_alive():
            return "the thread that fetches has ended"
        if cause := self.outage.cause:
            return str(cause)
        return connection.problem if (connection := self._connection) else None
