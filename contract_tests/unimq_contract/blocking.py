"""`unimq.aio` dressed as the threaded client, so that the same tests can run through it."""

import asyncio
import contextvars
import functools
import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import unimq
import unimq.aio

#: Starts the names of the threads that are the loop's, and not unimq's.
LOOPS_OWN = "default-executor"
_task = contextvars.ContextVar("task", default=0)


def running_in():
    """Which of a consumer's threads or tasks this handler has. A task borrows any thread of the loop's."""
    return _task.get() or threading.get_ident()


@contextmanager
def connecting(interface):
    """Gives `unimq.connect`, or for "asyncio" a function that is called in the same way."""
    if interface == "asyncio":
        with Loop() as loop:
            yield loop.connect
    else:
        yield unimq.connect


class Loop:
    """An event loop on a thread of its own."""

    def __enter__(self):
        self._pid, self._loop = os.getpid(), asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(64, LOOPS_OWN))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def move_here(self, coroutine):
        """Go on running the loop on the calling thread, as signals need, until `coroutine` ends."""
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.run_until_complete(coroutine)

    def connect(self, *args, **options):
        return self.call(unimq.aio.connect, *args, **options)

    def call(self, function, *args, **options):
        async def run():
            result = function(*map(_undress, args), **options)
            result = await result if inspect.isawaitable(result) else result
            if isinstance(result, asyncio.Future):
                return asyncio.run_coroutine_threadsafe(_await(result), self._loop)
            return result

        if self._pid != os.getpid():
            # A forked child has no running loop until it starts one.
            self.__enter__()
        # The caller's context goes along, so that a call from a handler is known as one.
        return self.dress(
            contextvars.copy_context().run(asyncio.run_coroutine_threadsafe, run(), self._loop).result()
        )

    def dress(self, value):
        if isinstance(value, list):
            return [self.dress(item) for item in value]
        return _Blocking(self, value) if type(value).__module__.startswith("unimq.aio") else value


def _undress(value):
    if isinstance(value, list) and any(isinstance(item, _Blocking) for item in value):
        return [_undress(item) for item in value]
    return vars(value)["_target"] if isinstance(value, _Blocking) else value


async def _await(future):
    return await future


class _Blocking:
    def __init__(self, loop, target):
        self._loop, self._target = loop, target

    def __getattr__(self, name):
        value = getattr(self._target, name)
        return functools.partial(self._loop.call, value) if callable(value) else self._loop.dress(value)

    def consume(self, handler, **options):
        async def on_the_loop(message):
            _task.set(id(asyncio.current_task()))
            # The tests' handlers block.
            return await asyncio.to_thread(handler, message)

        is_plain = callable(handler) and not inspect.isgeneratorfunction(handler)
        return self._loop.call(self._target.consume, on_the_loop if is_plain else handler, **options)

    def run_on_this_thread(self):
        self._loop.move_here(self._target.run())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
