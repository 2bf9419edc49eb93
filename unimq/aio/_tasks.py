"""Driving invocations as tasks on the caller's loop."""

import asyncio
import contextvars
import inspect
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar, TypeVar

from unimq._api.signals import is_exit_by_signal
from unimq._engine.handlers import Health, check_result, context_copier, is_async
from unimq._engine.invocation import Driver, Invoker
from unimq._engine.scheduler import Job
from unimq._engine.subscription import Subscription
from unimq._model.retry import Retry
from unimq.aio._bridge import Bridge, start_closing
from unimq.port import Deadline, steady_time
from unimq.record import Record

T = TypeVar("T")

#: A backlog of handlers that never wait still gives the loop's other tasks a turn this often.
_SLICE = 0.002
#: For the calls to Redis and the broker around a handler. More would only queue at the server.
_HELPERS = 8
_TO_UNWIND = 1.0
#: Pauses share an alarm, so one can end this much late.
_LONGEST_ALARM = 0.02


@types.coroutine
def _within(context: contextvars.Context, coroutine: Coroutine[Any, Any, None]) -> Generator[Any, Any, None]:
    """Await it in another context. A task of its own would do that too, at several times the cost."""
    step: Callable[[Any], Any] = coroutine.send
    value = None
    while True:
        try:
            awaited = context.run(step, value)
        except StopIteration:
            return
        finally:
            # An error's traceback holds this frame.
            del value
        try:
            step, value = coroutine.send, (yield awaited)
        except BaseException as error:
            step, value = coroutine.throw, error


def _comes_of_cancelling(error: BaseException) -> bool:
    """A handler's clean-up may raise something else. A TaskGroup cancels its own task when a child fails."""
    return not isinstance(error, BaseExceptionGroup) and any(
        isinstance(each, asyncio.CancelledError) for each in (error, error.__context__)
    )


def _succeeded(call: Future[object]) -> bool:
    try:
        check_result(call.result())
    except BaseException:
        return False
    return True


class HandlerTasks(Driver):
    may_block: ClassVar[bool] = False

    def __init__(
        self,
        bridge: Bridge,
        subscription: Subscription,
        handler: Callable[[Any], object],
        to_message: Callable[[Record], object],
        concurrency: int,
        retry: Retry,
        on_closed: Callable[["HandlerTasks"], object],
    ) -> None:
        self.subscription = subscription
        self._bridge = bridge
        self._handler = handler
        self._to_message = to_message
        self._on_closed = on_closed
        self._invoker = Invoker(subscription, self, retry)
        self._fresh_context = context_copier()
        self._helpers = ThreadPoolExecutor(_HELPERS, "unimq-settle")
        # A plain function may block, so it gets a thread.
        self._threads = None if is_async(handler) else ThreadPoolExecutor(concurrency, "unimq-handler")
        #: What a thread is doing for a job, and whether that is its handler.
        self._on_threads: dict[Job, tuple[Future[Any], bool]] = {}
        self._idle: deque[asyncio.Future[None]] = deque()
        self._closing: asyncio.Task[None] | None = None
        self._alarm: asyncio.Future[None] | None = None
        self._give_way_at = 0.0
        self._out_of_time = False
        subscription.scheduler.listeners.append(self._on_ready)
        self._workers = [asyncio.create_task(self._work()) for _ in range(concurrency)]

    def _on_ready(self) -> None:
        self._bridge.post(lambda: self._wake(self.subscription.scheduler.ready or 1))

    def _wake(self, count: int) -> None:
        while count and self._idle:
            if not (worker := self._idle.popleft()).done():
                worker.set_result(None)
                count -= 1

    async def _work(self) -> None:
        take, invoke, fresh = self.subscription.scheduler.take, self._invoker.invoke, self._fresh_context
        task = asyncio.current_task()
        assert task
        while not self.leaving:
            if not (job := take(0, bool)):
                self._idle.append(idle := self._bridge.loop.create_future())
                await idle
                continue
            try:
                await _within(fresh(), invoke(job))
            except Exception as error:
                raise asyncio.CancelledError from error
            # Before Python 3.13, a TaskGroup whose child fails leaves its own request to cancel behind.
            while task.cancelling():
                task.uncancel()
            if steady_time() > self._give_way_at:
                await asyncio.sleep(0)
                self._give_way_at = steady_time() + _SLICE

    def call(self, job: Job) -> object:
        message = self._to_message(job.record)
        return self._call_on_a_thread(job, message) if self._threads else self._handler(message)

    async def _call_on_a_thread(self, job: Job, message: object) -> object:
        def call() -> object:
            try:
                return self._handler(message)
            except StopIteration as error:
                # An asyncio future cannot carry this one.
                raise RuntimeError("the handler raised StopIteration") from error

        assert self._threads
        work = self._threads.submit(contextvars.copy_context().run, call)
        return await self.result_of(await self._watch(job, work, is_handler=True))

    async def result_of(self, returned: object) -> object:
        return await returned if inspect.isawaitable(returned) else returned

    async def aside(self, job: Job, action: Callable[[], T]) -> T:
        return await self._watch(job, self._helpers.submit(action), is_handler=False)

    async def _watch(self, job: Job, work: Future[T], *, is_handler: bool) -> T:
        self._on_threads[job] = work, is_handler
        try:
            return await self._bridge.watch(work)
        finally:
            if work.done():
                self._on_threads.pop(job, None)

    async def pause(self, seconds: float) -> None:
        end = steady_time() + seconds
        while (left := end - steady_time()) > 0:
            # An alarm takes a thread, and a thousand tasks may pause at once.
            if not self._alarm or self._alarm.done():
                self._alarm = self._bridge.alarm(min(left, _LONGEST_ALARM))
            await asyncio.shield(self._alarm)

    def is_interruption(self, error: BaseException) -> bool:
        if self._out_of_time or not self._bridge.loop.is_running() or is_exit_by_signal(error):
            return True
        # A CancelledError that nobody aimed at this task is the handler's own failure.
        task = asyncio.current_task(self._bridge.loop)
        return not task or (task.cancelling() > 0 and _comes_of_cancelling(error))

    def passes_on(self, fault: BaseException) -> bool:
        """A signal's handler raises these wherever the loop happens to be."""
        return isinstance(fault, KeyboardInterrupt | SystemExit)

    def when_at_rest(self, job: Job, then: Callable[[bool], None]) -> None:
        if job in self._on_threads:
            # A thread cannot be stopped, so its message stays claimed until it ends.
            work, is_handler = self._on_threads.pop(job)
            work.add_done_callback(lambda done: then(is_handler and _succeeded(done)))
        else:
            self._helpers.submit(then, False)

    def health(self) -> Health:
        return self._invoker.health(all_alive=not any(worker.done() for worker in self._workers))

    def start_closing(self, timeout: float) -> asyncio.Task[None]:
        self.leaving = True
        self._closing = self._closing or start_closing(self._close(timeout))
        return self._closing

    async def _close(self, timeout: float) -> None:
        deadline = Deadline(timeout)
        self.subscription.scheduler.listeners.remove(self._on_ready)
        self._wake(len(self._idle))
        self._helpers.submit(self.subscription.begin_closing)
        late = await self._bridge.wait(self._workers, timeout)
        self._out_of_time = True
        for worker in late:
            worker.cancel()
        if late:
            await self._bridge.wait(late, _TO_UNWIND)

        def finish() -> None:
            if all(worker.done() for worker in late):
                self._helpers.shutdown()
            if self._threads:
                self._threads.shutdown(wait=not late)
            self.subscription.close_unless_shared(deadline.left)

        try:
            await self._bridge.call(finish)
        finally:
            self._on_closed(self)
