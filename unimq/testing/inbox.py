"""Waiting for messages in a test, without sleeping."""

import inspect
import logging
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from unimq import Message
from unimq.port import steady_time

T = TypeVar("T")

log = logging.getLogger("unimq")

#: How many seconds a wait lasts unless it is told.
DEFAULT_TIMEOUT = 30.0
_SHOWN = 20


class Inbox:
    """A handler that keeps what it is given. It can wrap the handler under test."""

    def __init__(self, handler: Callable[[Message], object] | None = None) -> None:
        #: The messages whose handling succeeded, in the order that it ended.
        self.messages: list[Message] = []
        #: Each attempt that raised, with its exception.
        self.failures: list[tuple[Message, BaseException]] = []
        self._handler = handler
        self._changed = threading.Condition()

    def __call__(self, message: Message) -> object:
        try:
            result = self._handler(message) if self._handler else None
        except BaseException as error:
            self._record(message, error)
            raise
        if inspect.iscoroutine(result):
            return self._await(message, result)
        self._record(message, None)
        return result

    async def _await(self, message: Message, handling: Awaitable[object]) -> object:
        try:
            result = await handling
        except BaseException as error:
            self._record(message, error)
            raise
        self._record(message, None)
        return result

    def _record(self, message: Message, error: BaseException | None) -> None:
        with self._changed:
            if error is None:
                self.messages.append(message)
            else:
                self.failures.append((message, error))
            self._changed.notify_all()

    @property
    def texts(self) -> list[str]:
        return [message.text for message in self.messages]

    def wait(self, count: int = 1, *, timeout: float | None = None) -> list[Message]:
        """Wait until at least `count` messages have been handled, and return all that have."""
        __tracebackhide__ = True
        self._wait(lambda: len(self.messages) >= count, f"{count} messages", timeout)
        return self.messages.copy()

    def wait_for(self, test: Callable[[Message], object] | str, *, timeout: float | None = None) -> Message:
        """Wait for a handled message that passes `test`, or whose text it is."""
        __tracebackhide__ = True
        passes = (lambda message: message.body == test.encode()) if isinstance(test, str) else test
        self._wait(lambda: any(map(passes, self.messages)), f"a message matching {test!r}", timeout)
        return next(filter(passes, self.messages))

    def _wait(self, done: Callable[[], bool], what: str, timeout: float | None) -> None:
        __tracebackhide__ = True
        timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        with self._changed:
            if not self._changed.wait_for(done, timeout):
                raise AssertionError(f"waited {timeout:g} s for {what}. {self._report()}")

    def _report(self) -> str:
        lines = [f"{len(self.messages)} were handled, and {len(self.failures)} attempts failed."]
        lines += [f"  handled {message!r}: {message.body[:80]!r}" for message in self.messages[-_SHOWN:]]
        lines += [f"  failed {message!r}: {error!r}" for message, error in self.failures[-_SHOWN:]]
        if self.failures:
            lines += ["The last failure:", "".join(traceback.format_exception(self.failures[-1][1]))]
        return "\n".join(lines + _logged_failures(besides=[error for _, error in self.failures]))


def eventually(check: Callable[[], T], *, timeout: float | None = None) -> T:
    """Call `check` until it returns something true, and return that."""
    __tracebackhide__ = True
    timeout = DEFAULT_TIMEOUT if timeout is None else timeout
    end, pause = steady_time() + timeout, 0.01
    while not (result := check()):
        if steady_time() > end:
            summary = f"the condition was still {result!r} after {timeout:g} s"
            raise AssertionError("\n".join([summary, *_logged_failures(besides=[])]))
        time.sleep(pause)
        pause = min(2 * pause, 0.2)
    return result


class _Watcher(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.seen: list[tuple[str, BaseException | None]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.seen.append((record.getMessage(), record.exc_info[1] if record.exc_info else None))


@contextmanager
def watching_handlers() -> Iterator[None]:
    """Within this, a wait that fails also shows the exceptions of handlers that no `Inbox` wraps."""
    log.addHandler(watcher := _Watcher())
    try:
        yield
    finally:
        log.removeHandler(watcher)


def _logged_failures(besides: list[BaseException]) -> list[str]:
    known = set(map(id, besides))
    watchers = [handler for handler in log.handlers if isinstance(handler, _Watcher)]
    seen = [entry for watcher in watchers[-1:] for entry in watcher.seen if id(entry[1]) not in known]
    if not seen:
        return []
    lines = ["Meanwhile, unimq logged:"]
    lines += [f"  {text}: {error!r}" if error else f"  {text}" for text, error in seen[-_SHOWN:]]
    if errors := [error for _, error in seen if error]:
        lines += ["The last exception:", "".join(traceback.format_exception(errors[-1]))]
    return lines
