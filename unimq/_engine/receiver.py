"""`receive`: invocations that stay suspended until the caller settles their messages."""

import os
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, ClassVar

from unimq._engine.invocation import Driver, Invoker
from unimq._engine.scheduler import Job
from unimq._engine.subscription import Subscription
from unimq._model.clock import Clock
from unimq._model.errors import Closed, Error, Unavailable
from unimq._model.retry import Retry
from unimq.port import Deadline
from unimq.record import Record

#: Once it has something, `receive` ends at the first gap this long in the arrivals...
_GAP = 0.15
#: ...and a steady trickle does not keep it waiting longer than this.
_LINGER = 2.0
#: A subscription that nobody reads is closed after this long, so that it does not hoard messages.
_IDLE = 2.0
#: However short its timeout, a call gets this long to subscribe...
_TO_SUBSCRIBE = 5.0
#: ...and a new subscription this long to fetch, or a full source would look empty.
_FIRST_FETCH = 1.0

Invocation = Coroutine[Any, Any, None]


@types.coroutine
def _suspend() -> Generator[None, None, None]:
    yield


class _ByHand(Driver):
    """The caller resumes an invocation to acknowledge, throws into it to fail, and closes it to put back."""

    calls_handlers: ClassVar[bool] = False

    def __init__(self) -> None:
        self._pid = os.getpid()

    def call(self, job: Job) -> object:
        return job

    async def result_of(self, returned: object) -> None:
        await _suspend()

    def is_interruption(self, error: BaseException) -> bool:
        return not isinstance(error, Exception)

    def passes_on(self, fault: BaseException) -> bool:
        return True

    def when_at_rest(self, job: Job, then: Callable[[bool], None]) -> None:
        # A forked child closes its copies as it ends.
        if self._pid == os.getpid():
            then(False)


class Received:
    """A message in the caller's hands."""

    __slots__ = ("_receiver", "record", "taken_away")

    def __init__(self, receiver: "Receiver", record: Record) -> None:
        self._receiver = receiver
        self.record = record
        self.taken_away = False

    def __call__(self, error: BaseException | None) -> None:
        """Settle it, with the cause if it has failed. Only the first call counts."""
        self._receiver.settle(self, error)


class Receiver:
    def __init__(
        self,
        subscribe: Callable[[int, float], Subscription],
        clock: Clock,
        timeout: float,
        *,
        keeps_subscription: bool,
    ) -> None:
        self._subscription: Subscription | None = None
        self._subscribe = subscribe
        self._clock = clock
        self._timeout = timeout
        self._pid = os.getpid()
        self._driver = _ByHand()
        self._keeps_subscription = keeps_subscription
        self._lock = threading.Lock()
        #: Whoever takes an invocation out of here ends it.
        self._unsettled: dict[Received, Invocation] = {}
        #: With dedup, their messages by ID.
        self.in_hand: dict[str, Record] = {}
        self._wanted = 0
        self._used_at = 0.0
        self._first_fetch = Deadline(0)
        self._ended_by: Error | None = None

    def take(
        self, most: int, timeout: float, retry: Retry, cancelled: Callable[[], bool] = bool
    ) -> list[Received]:
        deadline, began_ns = Deadline(timeout), time.time_ns()
        subscription = self._enlist(most, min(self._timeout, max(timeout, _TO_SUBSCRIBE)))
        deadline.reset(max(deadline.left, self._first_fetch.left))
        invoker, taken = Invoker(subscription, self._driver, retry), list[Received]()

        def is_over() -> bool:
            return bool(self._ended_by) or subscription.loop.stopped or cancelled()

        try:
            while len(taken) < most and (job := self._next(subscription, deadline, len(taken), is_over)):
                try:
                    (invocation := invoker.invoke(job)).send(None)
                except StopIteration:
                    continue
                taken.append(received := Received(self, job.record))
                self._unsettled[received] = invocation
                if job.claim:
                    self.in_hand[job.record.id] = job.record
                if len(taken) == 1:
                    deadline.end_within(_LINGER)
            if self._ended_by or subscription.loop.stopped:
                raise self._ended("nothing more can be received")
        except BaseException:
            self.put_back(taken)
            raise
        finally:
            with self._lock:
                self._wanted -= most
                self._used_at = self._clock.monotonic()
        if not taken and (problem := subscription.problem):
            # An empty list would say that the source is empty.
            raise Unavailable(f"cannot receive from {subscription.address}: {problem}")
        if taken and (telemetry := subscription.services.connector.telemetry).on:
            telemetry.received(subscription.address, [each.record for each in taken], began_ns)
        return taken

    def _next(
        self, subscription: Subscription, deadline: Deadline, gathered: int, is_over: Callable[[], bool]
    ) -> Job | None:
        job = subscription.scheduler.take(0, is_over) if gathered else None
        while not job and not is_over():
            self._widen(subscription, gathered)
            left = deadline.left
            job = subscription.scheduler.take(min(left, _GAP), is_over)
            if gathered or not left:
                break
        return job

    def _enlist(self, wanted: int, timeout: float) -> Subscription:
        deadline = Deadline(timeout)
        if not self._lock.acquire(timeout=timeout):
            raise Unavailable("cannot receive: another call is still trying to reach the broker")
        try:
            if self._ended_by:
                raise self._ended("nothing more can be received")
            if not self._subscription or self._subscription.loop.stopped:
                self._subscription = self._subscribe(wanted, deadline.left)
                if not self._keeps_subscription:
                    self._release_if_idle_after(_IDLE, self._subscription)
                self._first_fetch.reset(_FIRST_FETCH)
            self._wanted += wanted
            self._subscription.loop.hurry_acks()
            return self._subscription
        finally:
            self._lock.release()

    def _widen(self, subscription: Subscription, gathered: int) -> None:
        # Messages that wait for a key, a claim or a retry must not use up the callers' share.
        held_up = min(subscription.scheduler.waiting, 4 * self._wanted + 256)
        subscription.loop.widen(len(self._unsettled) + self._wanted - gathered + held_up)

    def settle(self, received: Received, error: BaseException | None) -> None:
        if self._pid != os.getpid():
            raise Closed("a message is settled in the process that received it, not in a forked one")
        if invocation := self._unsettled.pop(received, None):
            self.in_hand.pop(received.record.id, None)
            self._used_at = self._clock.monotonic()
            try:
                invocation.send(None) if error is None else invocation.throw(error)
            except StopIteration:
                return
        if received.taken_away:
            raise self._ended("this message can no longer be settled")

    def _ended(self, consequence: str) -> Error:
        why = self._ended_by or Closed("the client is closed")
        return type(why)(f"{why}, so {consequence}")

    def put_back(self, messages: list[Received]) -> None:
        """The caller will never see these, or is too late to settle them."""
        for received in messages:
            # First, so that a caller who finds the invocation gone knows why.
            received.taken_away = True
            if invocation := self._unsettled.pop(received, None):
                self.in_hand.pop(received.record.id, None)
                invocation.close()

    def _release_if_idle_after(self, seconds: float, subscription: Subscription) -> None:
        subscription.scheduler.later(seconds, partial(self._release_if_idle, subscription))

    def _release_if_idle(self, subscription: Subscription) -> None:
        with self._lock:
            idle = self._clock.monotonic() - self._used_at >= _IDLE and not subscription.scheduler.taken
            if idle and self._can_release(subscription):
                subscription.loop.stop(_IDLE)
            else:
                self._release_if_idle_after(_IDLE / 4, subscription)

    def _can_release(self, subscription: Subscription) -> bool:
        if self._keeps_subscription or self._wanted or self._unsettled:
            return False
        return not any(job.retried_here for job in subscription.jobs())

    def release(self, timeout: float) -> None:
        """Return what was fetched ahead, unless somebody is reading."""
        with self._lock:
            if not (subscription := self._subscription) or not self._can_release(subscription):
                return
            self._subscription = None
        subscription.close_unless_shared(timeout)

    def close(self, why: Error) -> None:
        self._ended_by = why
        self.put_back(list(self._unsettled))
