"""Between an event loop and the engine's threads."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from unimq._model.errors import Closed, ConfigError

T = TypeVar("T")

#: Threads are made only as needed. The loop's own few would be used up by a handful of `receive` calls.
_MOST_CALLS = 1024


def _copy_outcome(work: Future[T], future: asyncio.Future[T]) -> None:
    if not future.done():
        if error := work.exception():
            future.set_exception(error)
        else:
            future.set_result(work.result())


def start_closing(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    """In an empty context, so that it does not count as the handler that may have asked for it."""
    return asyncio.create_task(work, context=contextvars.Context())


class Bridge:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(_MOST_CALLS, "unimq-call")
        self._posted: deque[Callable[[], object]] = deque()
        self._ringing = False
        #: For a thread that waits on the loop, and must not do so for ever.
        self.closing: Future[None] = Future()

    def check_loop(self) -> None:
        if asyncio.get_running_loop() is not self.loop:
            raise ConfigError("this client belongs to another event loop. Connect on this one")

    async def call(self, action: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        """Run a blocking call on a thread. If the caller is cancelled, `undo` gets the late result."""
        self.check_loop()
        try:
            work = self._threads.submit(contextvars.copy_context().run, action)
        except RuntimeError:
            raise Closed("the client is closed") from None
        try:
            return await self.watch(work)
        except asyncio.CancelledError:
            if undo:
                with suppress(RuntimeError):
                    self._threads.submit(lambda: undo(work.result()))
            raise

    def watch(self, work: Future[T]) -> asyncio.Future[T]:
        """Cancelling the result leaves the work alone."""
        future = self.loop.create_future()
        # The callback does not hold `work`, or each publish would leave a cycle for the garbage collector.
        work.add_done_callback(lambda done: self.post(partial(_copy_outcome, done, future)))
        return future

    def alarm(self, seconds: float) -> asyncio.Future[None]:
        """Done after that long. The loop's own timers stand still in a test that freezes the time."""
        rung: Future[None] = Future()
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), rung.set_result, [None])
        timer.name, timer.daemon = "unimq-alarm", True
        timer.start()
        future = self.watch(rung)
        future.add_done_callback(lambda _: timer.cancel())
        return future

    async def wait(self, tasks: Collection[asyncio.Task[None]], timeout: float) -> list[asyncio.Task[None]]:
        """Those that are still running after `timeout`."""
        alarm = self.alarm(timeout)
        # This also takes a `SystemExit` that ended one of them, which asyncio would log as never retrieved.
        ended: asyncio.Future[Any] = asyncio.gather(*tasks, return_exceptions=True)
        try:
            await asyncio.wait([alarm, ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            alarm.cancel()
        return [task for task in tasks if not task.done()]

    def post(self, action: Callable[[], object]) -> None:
        """Run it on the loop. One wake-up carries all that is posted meanwhile."""
        self._posted.append(action)
        if not self._ringing:
            self._ringing = True
            # A loop that has closed has nobody left to tell.
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._ringing = False
        for _ in range(len(self._posted)):
            self._posted.popleft()()

    async def close(self) -> None:
        self.closing.set_result(None)
        await asyncio.to_thread(self._threads.shutdown)
