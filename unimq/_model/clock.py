"""The time that messages live by: when they are due, retried and expired."""

import time
from collections.abc import Callable
from functools import partial

# An application's test may replace the functions of `time`, under every name that they were imported by.
#: Seconds that never go back or stand still.
steady_time = partial(time.monotonic)
_wall_time_ns = partial(time.time_ns)


class Clock:
    """The real time."""

    def now_ms(self) -> int:
        """Milliseconds since the epoch, for times that a message carries."""
        return _wall_time_ns() // 1_000_000

    def monotonic(self) -> float:
        """Seconds that never go back, for timers inside this process."""
        return steady_time()

    def after(self, seconds: float) -> int:
        """That long from now, rounded up so that nothing is early."""
        return self.now_ms() + int(seconds * 1000) + 2

    def watch(self, wake: Callable[[], None]) -> None:
        """Call `wake` when the time jumps. The real time never does."""

    def unwatch(self, wake: Callable[[], None]) -> None:
        """Undo `watch`."""


REAL_TIME = Clock()


class SimulatedClock(Clock):
    """It stands still until `advance` is called."""

    def __init__(self, start_ms: int = 1_700_000_000_000) -> None:
        self._start_ms = start_ms
        self._passed_ms = 0
        self._sleepers: set[Callable[[], None]] = set()

    def now_ms(self) -> int:
        return self._start_ms + self._passed_ms

    def monotonic(self) -> float:
        return self._passed_ms / 1000

    def watch(self, wake: Callable[[], None]) -> None:
        self._sleepers.add(wake)

    def unwatch(self, wake: Callable[[], None]) -> None:
        self._sleepers.discard(wake)

    def advance(self, seconds: float) -> None:
        self._passed_ms += round(seconds * 1000)
        for wake in self._sleepers.copy():
            wake()
