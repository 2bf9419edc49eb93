"""Publishing: letting messages in, the threads that send them, and telling callers how they ended."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from typing import NamedTuple

from unimq._engine.connections import Connector, SharedConnection
from unimq._engine.detours import TICK, Detours
from unimq._engine.events import log
from unimq._engine.lane import BATCH_BYTES, BATCH_MESSAGES, Attempt, Lane, PendingSend
from unimq._engine.restoring import PublishingConnection, Restorer
from unimq._model.address import Address
from unimq._model.errors import Closed, ConfigError, Error, Unavailable
from unimq.port import Deadline
from unimq.record import Record

__all__ = ["BATCH_BYTES", "BATCH_MESSAGES", "PendingSend", "SendQueue"]


class _RoomWanted(NamedTuple):
    address: Address
    deadline: Deadline
    future: Future[None]


class SendQueue:
    def __init__(self, connector: Connector, timeout: float) -> None:
        self._connector = connector
        self.timeout = timeout
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._room_wanted: list[_RoomWanted] = []
        self._watcher = threading.Condition(self._lock)
        self._watching = self._closing = self._stopped = False
        self._threads: set[threading.Thread] = set()
        self._restorer = Restorer(connector)
        with self._lock:
            self._detours = Detours(self._start_lane(first=True), self._try_lane, connector.heartbeat)
            self._start_thread("unimq-publish-watch", self._watch)

    @property
    def connection(self) -> SharedConnection:
        """The main lane's. It is another one after a destination has got stuck on it."""
        return self._detours.main.connection

    def submit(
        self, address: Address, records: Sequence[Record], *, wait_for_room: bool = True
    ) -> PendingSend:
        pending = PendingSend(address, records, self.timeout)
        with self._lock:
            self._admit(address, wait_for_room).add(pending)
        return pending

    def publish(self, address: Address, records: Sequence[Record]) -> str:
        self.refuse_own_thread()
        pending = PendingSend(address, records, self.timeout)
        with self._lock:
            lane, attempt = self._admit(address, True), None
            if lane.messages or lane is not self._detours.main:
                lane.add(pending)
            else:
                attempt = lane.begin_alone(pending)
        if attempt:
            # With nothing to batch, sending from here saves two hand-offs between threads.
            self._send(lane, attempt)
        return self.wait(pending)

    def wait(self, pending: PendingSend) -> str:
        try:
            return pending.result(pending.deadline.left)
        except TimeoutError:
            raise self._unconfirmed(pending) from None

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def refuse_own_thread(self) -> None:
        if self.is_own_thread:
            raise ConfigError("a future's callback cannot wait for a confirmation. Use submit() there")

    def has_room(self, address: Address) -> bool:
        return self._closing or self._detours.has_room(address)

    def when_room(self, address: Address, timeout: float) -> Future[None]:
        """Waiting that takes no thread. The future's callbacks run under this queue's lock."""
        wanted = _RoomWanted(address, Deadline(timeout), Future())
        with self._lock:
            self._room_wanted.append(wanted)
            self._announce_room()
        return wanted.future

    def _announce_room(self) -> None:
        self._room.notify_all()
        if self._room_wanted:
            everyone, self._room_wanted = self._room_wanted, []
            for wanted in everyone:
                if self.has_room(wanted.address):
                    wanted.future.set_result(None)
                elif wanted.deadline.left:
                    self._room_wanted.append(wanted)
                else:
                    wanted.future.set_exception(self._window_full(wanted.address))

    def _admit(self, address: Address, wait_for_room: bool) -> Lane:
        must_wait = wait_for_room and not self._detours.has_room(address) and not self.is_own_thread
        if must_wait and not self._wait_for_room(address):
            raise self._window_full(address)
        if self._closing:
            raise Closed("the client is closed")
        if not self._watching:
            self._watching = True
            self._watcher.notify()
        return self._detours.lane_for(address)

    def _wait_for_room(self, address: Address) -> bool:
        return self._room.wait_for(lambda: self.has_room(address), self.timeout)

    def _start_thread(self, name: str, run: Callable[[], None]) -> None:
        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        self._threads = {thread, *filter(threading.Thread.is_alive, self._threads)}

    def _start_lane(self, *, first: bool) -> Lane:
        connection = PublishingConnection(self._connector, self._restorer, first=first)
        lane = Lane(self._connector, connection, self._lock, self.timeout)
        self._start_thread("unimq-publish", lambda: self._run(lane))
        return lane

    def _try_lane(self) -> Lane | None:
        try:
            return self._start_lane(first=False)
        except RuntimeError:
            # No thread starts while the interpreter exits.
            return None

    def _run(self, lane: Lane) -> None:
        with closing(lane.connection):
            while self._take_turn(lane):
                pass

    def _take_turn(self, lane: Lane) -> bool:
        """False once the lane has retired."""
        with self._lock:
            while not lane.retired:
                if lane.attempt or not lane.messages:
                    lane.work.wait()
                elif lane.failures and (rest := lane.rest.left):
                    lane.work.wait(rest)
                else:
                    break
            else:
                return False
            if not (attempt := lane.begin()):
                overdue = lane.take_overdue()
                self._announce_room()
        if attempt:
            self._send(lane, attempt)
        else:
            self._fail(overdue)
        return True

    def _send(self, lane: Lane, attempt: Attempt) -> None:
        try:
            lane.send(attempt)
        finally:
            with self._lock:
                lane.end(attempt)
                overdue = [] if attempt.answered else lane.take_overdue()
                if attempt.problem:
                    self._detours.record_problem(attempt)
                if not self._stopped:
                    self._detours.review(lane, attempt)
                self._announce_room()
            if attempt.answered:
                for pending in attempt.sends:
                    _complete(pending, attempt.refusals.get(pending))
            else:
                self._fail(overdue)

    def _watch(self) -> None:
        while self._tick():
            pass

    def _tick(self) -> bool:
        """Does what a lane cannot do while it waits for the broker. False once the queue has stopped."""
        with self._lock:
            self._watching = self._detours.need_watching
            self._watcher.wait_for(lambda: self._watching or self._stopped)
            if self._watcher.wait_for(lambda: self._stopped, TICK):
                return False
            overdue = [pending for lane in self._detours.lanes for pending in lane.take_overdue()]
            self._detours.tick()
            self._announce_room()
        self._fail(overdue)
        return True

    def _fail(self, sends: Iterable[PendingSend]) -> None:
        for pending in sends:
            _complete(pending, self._unconfirmed(pending))

    def _window_full(self, address: Address) -> Unavailable:
        problem = self._detours.problem(address)
        return Unavailable(f"nothing was sent to {address}, as the window is full: {problem}")

    def _unconfirmed(self, pending: PendingSend) -> Unavailable:
        return Unavailable(
            f"no confirmation from {pending.address} in time: {self._detours.problem(pending.address)}. "
            "The message may or may not be stored; with dedup it is safe to send again under the same id"
        )

    def close(self, timeout: float) -> None:
        """Wait for what was submitted, then fail what is left."""
        with self._lock:
            self._closing = True
            self._announce_room()
            self._room.wait_for(lambda: not any(lane.messages for lane in self._detours.lanes), timeout)
            self._stopped = True
            self._watcher.notify()
            for lane in (lanes := self._detours.lanes):
                lane.retire()
        self._restorer.close()
        for thread in self._threads:
            thread.join()
        with self._lock:
            self._room.wait_for(lambda: not any(lane.attempt for lane in lanes))
            left = [pending for lane in lanes for pending in lane.take_out(bool)]
        if left:
            messages = sum(len(pending.records) for pending in left)
            problem = self._detours.problem(left[0].address)
            log.warning("closed with %d messages unconfirmed: %s", messages, problem)
        self._fail(left)


def _complete(pending: PendingSend, error: Error | None) -> None:
    first_id, pending.records = pending.records[0].id, ()
    if error:
        pending.set_exception(error)
    else:
        pending.set_result(first_id)
