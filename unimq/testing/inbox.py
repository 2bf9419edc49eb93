"""Waiting for messages in a test, without sleeping."""

import threading
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

from unimq.message import Message

T = TypeVar("T")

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

    def wait(self, count: int = 1, *, timeout: float = 30) -> list[Message]:
        """Wait until at least `count` messages have been handled, and return all that have."""
        __tracebackhide__ = True
        self._wait(lambda: len(self.messages) >= count, f"{count} messages", timeout)
        return self.messages.copy()

    def wait_for(self, test: Callable[[Message], object] | str, *, timeout: float = 30) -> Message:
        """Wait for a handled message that passes `test`, or whose text it is."""
        __tracebackhide__ = True
        passes = (lambda message: message.body == test.encode()) if isinstance(test, str) else test
        self._wait(lambda: any(map(passes, self.messages)), f"a message matching {test!r}", timeout)
        return next(filter(passes, self.messages))

    def _wait(self, done: Callable[[], bool], what: str, timeout: float) -> None:
        __tracebackhide__ = True
        with self._changed:
            if not self._changed.wait_for(done, timeout):
                raise AssertionError(f"waited {timeout:g} s for {what}. {self._report()}")

    def _report(self) -> str:
        lines = [f"{len(self.messages)} were handled, and {len(self.failures)} attempts failed."]
        lines += [f"  handled {message!r}: {message.body[:80]!r}" for message in self.messages[-_SHOWN:]]
        lines += [f"  failed {message!r}: {error!r}" for message, error in self.failures[-_SHOWN:]]
        if self.failures:
            lines += ["The last failure:", "".join(traceback.format_exception(self.failures[-1][1]))]
        return "\n".join(lines)


def eventually(check: Callable[[], T], *, timeout: float = 30) -> T:
    """Call `check` until it returns something true, and return that."""
    __tracebackhide__ = True
    end, pause = time.monotonic() + timeout, 0.01
    while not (result := check()):
        if time.monotonic() > end:
            raise AssertionError(f"the condition was still {result!r} after {timeout:g} s")
        time.sleep(pause)
        pause = min(2 * pause, 0.2)
    return result
