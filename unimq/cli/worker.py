"""One process of `unimq run`."""

import _thread
import inspect
import os
import pkgutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import unimq
from unimq.admin import is_async
from unimq.cli.app import ending
from unimq.cli.output import logs_shown, note
from unimq.diagnostics import mask_passwords

#: What a worker tells its supervisor.
READY, FAILED = b"r", b"f"


class Watcher:
    """Whoever wants to know how the start goes."""

    def connected(self, close: Callable[[], object]) -> None:
        pass

    def ready(self, target: str) -> None:
        note(f"Running {target} in process {os.getpid()}.")


class _Supervisor(Watcher):
    """It stops a worker by hanging up, which its death does too.

    A signal would be the second where the whole group gets one, and would cut handlers short.
    """

    def __init__(self, descriptor: int) -> None:
        self._line = descriptor
        os.set_inheritable(descriptor, False)

    def connected(self, close: Callable[[], object]) -> None:
        def wait() -> None:
            # Made once the application has been imported, so that it is gevent's kind if that patches.
            with suppress(OSError), socket.socket(fileno=os.dup(self._line)) as line:
                line.settimeout(None)
                line.recv(1)
            close()

        threading.Thread(target=wait, name="unimq-supervisor", daemon=True).start()

    def ready(self, target: str) -> None:
        super().ready(target)
        self.tell(READY)

    def tell(self, news: bytes) -> None:
        with suppress(OSError):
            os.write(self._line, news)


def serve(target: str, watcher: Watcher) -> None:
    # Handlers can be running before `run` listens for signals, and an early one should let them finish too.
    signal.signal(signal.SIGTERM, _interrupt)
    with logs_shown():
        setup = _load(target)
        if is_async(setup):
            # Only now, because it imports ssl, which gevent must patch first.
            import asyncio

            asyncio.run(_serve_async(target, setup, watcher))
            return
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _interrupt)
        with unimq.connect() as mq, suppress(KeyboardInterrupt):
            watcher.connected(mq.close)
            with _application(target):
                _check_ran(target, setup(mq))
            watcher.ready(target)
            mq.run()


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Under gevent or eventlet a signal can land in any thread, where it would end only that one."""
    if threading.current_thread().name == threading.main_thread().name:
        raise KeyboardInterrupt
    # Both pass what a bare thread raises on to the main one.
    _thread.start_new_thread(signal.default_int_handler, (number, frame))


async def _serve_async(target: str, setup: Callable[[Any], Any], watcher: Watcher) -> None:
    import asyncio

    import unimq.aio

    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    async with unimq.aio.connect() as mq:

        def close() -> None:
            # The loop is closed if a signal came first.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(stop.set)

        async def close_when_told() -> None:
            await stop.wait()
            await mq.close()

        watcher.connected(close)
        with _application(target):
            await setup(mq)
        closing = asyncio.create_task(close_when_told())
        # By then `run` listens for signals.
        loop.call_soon(watcher.ready, target)
        await mq.run()
        closing.cancel()


def _load(target: str) -> Callable[[Any], Any]:
    module, _, name = target.partition(":")
    if not all(word.isidentifier() for word in f"{module}.{name}".split(".")) or module.endswith(".py"):
        raise unimq.ConfigError(f"write MODULE:FUNCTION, such as app:setup for app.py, not {target!r}")
    sys.path.insert(0, os.getcwd())
    with _application(target):
        try:
            setup = pkgutil.resolve_name(f"{module}:")
        except ModuleNotFoundError as error:
            if f"{module}.".startswith(f"{error.name}."):
                raise unimq.ConfigError(f"no module {module!r} in this folder or on Python's path") from None
            raise
    for word in name.split("."):
        setup = getattr(setup, word, None)
    if not callable(setup):
        raise unimq.ConfigError(f"the module {module!r} has no function {name!r}")
    return setup  # type: ignore[no-any-return]


def _check_ran(target: str, result: object) -> None:
    if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise unimq.ConfigError(f"{target} returned before its body ran. Use a plain def or async def")


@contextmanager
def _application(target: str) -> Iterator[None]:
    """In place of a traceback, the application's error says where it was raised."""
    try:
        yield
    except unimq.Error:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith(os.getcwd() + os.sep)]
        own = [frame for frame in own if "site-packages" not in frame.filename]
        frame = (own or frames)[-1]
        # A syntax error's text has its place.
        place = "" if isinstance(error, SyntaxError) else f" at {frame.filename}:{frame.lineno}"
        text = mask_passwords(str(error))
        raise unimq.Error(f"{target} failed{place}: {type(error).__name__}: {text}") from None


if __name__ == "__main__":
    supervisor = _Supervisor(int(sys.argv[2]))
    with ending():
        try:
            serve(sys.argv[1], supervisor)
        except unimq.Closed:
            # It was stopped during `setup`.
            pass
        except unimq.Error:
            supervisor.tell(FAILED)
            raise
