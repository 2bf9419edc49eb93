"""Telling what happens: to the log, and to the tools that observe this process."""

import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from unimq._model.address import Address
from unimq._model.errors import Error, Unavailable


class _ThisThread(threading.local):
    open_log_calls = 0


_this_thread = _ThisThread()


def inside_log_call() -> bool:
    """An application's filter or handler is running here, perhaps under one of our locks."""
    return _this_thread.open_log_calls > 0


class _Log(logging.LoggerAdapter[logging.Logger]):
    """An application's filter or handler that raises must not end the thread that was logging."""

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        _this_thread.open_log_calls += 1
        try:
            self.logger.log(level, msg, *args, stacklevel=2, **options)
        except Exception:
            traceback.print_exc()
        finally:
            _this_thread.open_log_calls -= 1


log = _Log(logging.getLogger("unimq"))


class Observer:
    """Hears of what every client in this process does. Any thread may call it, so it must be quick."""

    def opened(self, prefix: str, close: Callable[[float], None]) -> None:
        """A client was made with this URL prefix. `close` takes a timeout."""

    def declared(self, address: Address) -> None:
        """A queue, topic or group was declared, or a broadcast was opened."""

    def held_up(self, address: Address, error: BaseException) -> None:
        """Reading this address, or storing a retry or dead letter there, failed and will be tried again."""


_observers: list[Observer] = []


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


def tell(news: Callable[[Observer], object]) -> None:
    for observer in _observers.copy():
        try:
            news(observer)
        except Exception:
            log.exception("an observer failed")


class Outage:
    """Logs a loss once and the recovery once, however many attempts lie between."""

    def __init__(self, subject: str, on_recovery: Callable[[], object] = bool) -> None:
        self._subject = subject
        self._on_recovery = on_recovery
        self._expected = False
        self._logged: type | None = None
        self.cause: Exception | None = None

    @contextmanager
    def expected(self) -> Iterator[None]:
        """A loss within this is the caller's own doing, so it is not logged."""
        self._expected = True
        try:
            yield
        finally:
            self._expected = False

    def begin(self, cause: Exception) -> None:
        if type(cause) is not self._logged and not self._expected:
            self._logged = type(cause)
            level = logging.WARNING if isinstance(cause, Unavailable) else logging.ERROR
            trace = None if isinstance(cause, Error) else cause
            log.log(
                level, "%s is interrupted, and will keep trying: %s", self._subject, cause, exc_info=trace
            )
        self.cause = cause

    def end(self) -> None:
        self.cause = None
        if self._logged:
            self._logged = None
            log.info("%s has reconnected", self._subject)
            self._on_recovery()
