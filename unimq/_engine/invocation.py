"""The one path from a job to its handler and on to its settlement.

The path is a coroutine, and knows nothing of what runs it. On a thread nothing in it suspends. On an event
loop it suspends wherever the handler or a server is awaited. For `receive` it is suspended from the moment
that the caller gets the message until the caller settles it.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import ClassVar, TypeVar

from unimq._engine.crashes import CRASHED, Turn, crash_token
from unimq._engine.handlers import Health, check_result
from unimq._engine.scheduler import Job
from unimq._engine.subscription import Subscription
from unimq._model.address import Address
from unimq._model.retry import Retry
from unimq.record import Record

T = TypeVar("T")

#: How often a job that must wait for its turn asks again.
_ASK_AGAIN = 0.02

#: After the process has stood still, the fetch loop gets this long to find that its connection is gone.
_TO_NOTICE = 1.0

#: Inside a handler, its subscription and message. The list is emptied when the handler ends, which also
#: reaches the copies of the variable in tasks and threads that the handler has started.
_handling: ContextVar[list[tuple[Subscription, Record]] | None] = ContextVar("unimq handling", default=None)


def handled_here() -> Subscription | None:
    """The subscription whose handler is running this code, or may be waiting for it."""
    return next((subscription for subscription, _ in _handling.get() or ()), None)


def handled_record(target: Address) -> Record | None:
    """The message whose handler is running this code, if it came from that queue or topic."""
    for subscription, record in _handling.get() or ():
        if subscription.address.name == target.name:
            return record
    return None


class Driver(ABC):
    """What differs between threads, asyncio and `receive`."""

    #: False for `receive`, whose caller has many messages at once and no call for each.
    calls_handlers: ClassVar[bool] = True
    #: Whether the path may wait for a server where it runs. If not, `aside` moves that to a thread.
    may_block: ClassVar[bool] = True
    #: Set when no further handler may start.
    leaving = False

    @abstractmethod
    def call(self, job: Job) -> object:
        """Hand the message to the application."""

    async def result_of(self, returned: object) -> object:
        """Wait for whatever `call` has only begun."""
        return returned

    async def aside(self, job: Job, action: Callable[[], T]) -> T:
        """Run something that can wait for a server."""
        return action()

    async def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def is_interruption(self, error: BaseException) -> bool:
        """Whether this comes from the driver itself, and so is no failure of the handler's."""
        return False

    def passes_on(self, fault: BaseException) -> bool:
        """Whether a fault outside the handler is raised again, once the job is safe."""
        return False

    def when_at_rest(self, job: Job, then: Callable[[bool], None]) -> None:
        """After an interruption: once nothing runs for the job, say whether its handler still succeeded."""
        then(False)


class Invoker:
    """Every job that is taken from the subscription's scheduler goes through `invoke`."""

    def __init__(self, subscription: Subscription, driver: Driver, retry: Retry) -> None:
        self._subscription = subscription
        self._crashes = subscription.crashes
        self._settlement = subscription.settlement
        self._telemetry = subscription.services.connector.telemetry
        self._outcomes = subscription.services.outcomes
        self._pulse = subscription.services.pulse
        self._driver = driver
        # A broadcast's messages never come again, and a dead letter's failures are not counted.
        address = subscription.address
        self._can_lose = driver.calls_handlers and not (address.kind == "broadcast" or address.dead)
        self._retry = retry

    async def invoke(self, job: Job) -> None:
        """Raises only the driver's own interruptions, and the faults that it passes on."""
        subscription, driver = self._subscription, self._driver
        handling, error, aside = [(subscription, job.record)], None, False
        if driver.calls_handlers:
            _handling.set(handling)
        try:
            is_usual = not job.crash_token and subscription.may_run(job) and self._crashes.join(job)
            if not (is_usual or await self._admit(job)):
                return
            try:
                if self._telemetry.on and driver.calls_handlers:
                    with self._telemetry.processing(subscription.address, job.record):
                        check_result(await driver.result_of(driver.call(job)))
                elif (returned := driver.call(job)) is not None:
                    check_result(await driver.result_of(returned))
            except BaseException as raised:
                if driver.is_interruption(raised):
                    raise
                error = raised
            if self._can_lose and not self._pulse.next_beat.left:
                job.frozen = True
                self._pulse.witnesses.append(job)
            if not driver.may_block and (job.claim or job.crash_token or job.frozen):
                aside = True
                handling.clear()
                await driver.aside(job, partial(self._settle, job, error))
            else:
                self._settle(job, error)
        except BaseException as raised:
            if not driver.is_interruption(raised):
                subscription.recover(job, raised)
                if not driver.passes_on(raised):
                    return
            elif not aside:
                # A settlement that was moved aside goes on by itself.
                driver.when_at_rest(job, partial(self._settle_interrupted, job))
            raise
        finally:
            handling.clear()
            # Its traceback holds this frame.
            del error

    async def _admit(self, job: Job) -> bool:
        """Wait for the job's turn. If it is not to run now, see to it."""
        subscription, driver = self._subscription, self._driver
        while not driver.leaving and subscription.may_run(job):
            if not driver.calls_handlers:
                return True
            if job.crash_token and (outcome := self._outcomes.take(subscription.address, job)):
                job.record.attempt, job.frozen = outcome.attempt, False
                await driver.aside(job, partial(self._settle, job, outcome.error))
                return False
            turn = await driver.aside(job, partial(self._crashes.enter, job))
            if turn is Turn.RUN:
                return True
            if turn is not Turn.WAIT:
                self._end_unrun(job, turn)
                return False
            await driver.pause(_ASK_AGAIN)
        self._crashes.leave(job, clear=False)
        subscription.pass_over(job)
        return False

    def _end_unrun(self, job: Job, turn: Turn) -> None:
        if turn is Turn.CRASHED:
            self._settlement.give_up(job, CRASHED)
            return
        self._settlement.release(job)
        if turn is Turn.DONE:
            self._subscription.drop_duplicate(job)
        else:
            self._settlement.forward(job, self._subscription.address, replace(job.record, returned=1))

    def _settle(self, job: Job, error: BaseException | None) -> None:
        may_come_again = (job.frozen or job.session != self._subscription.loop.session) and self._can_lose
        if may_come_again:
            self._remember(job, error)
        # One with no ID cannot be remembered. Its count gets it an ID when it comes again.
        clear = not (may_come_again and job.named_here)
        if error is None:
            self._settlement.succeed(job)
            self._crashes.leave(job, clear=clear)
            return
        # First, because a retry in place can start on another thread at once.
        self._crashes.leave(job, clear=clear)
        if may_come_again and job.crash_token and not (job.named_here or self._settlement.is_stale(job)):
            # If a retry were stored and the original came again too, each attempt would double it.
            self._settlement.put_back(job, _TO_NOTICE)
        else:
            self._settlement.fail(job, error, self._retry)

    def _remember(self, job: Job, error: BaseException | None) -> None:
        address = self._subscription.address
        if not (job.named_here or (job.claim and error is None)):
            job.crash_token = job.crash_token or crash_token(address, job.record)
            self._outcomes.remember(address, job, error)
            if job.frozen and error is None:
                self._crashes.note_done(job)

    def _settle_interrupted(self, job: Job, succeeded: bool) -> None:
        """An interruption is neither a failure nor a crash."""
        if succeeded:
            self._settle(job, None)
        else:
            self._crashes.leave(job, clear=True)
            self._settlement.put_back(job, 0)

    def health(self, *, all_alive: bool) -> Health:
        if self._driver.leaving or self._subscription.loop.stopped:
            return Health("it is closed")
        if not all_alive:
            return Health("one of its workers has died")
        subscription = self._subscription
        return Health(subscription.problem or self._settlement.problem or subscription.hoarding.problem)
