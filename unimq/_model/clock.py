"""The time that messages live by: when they are due, retried and expired."""

import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import BuiltinImporter, ModuleSpec
from importlib.util import module_from_spec

# freezegun replaces the functions of `time` under every name that they were imported by, and may have done so
# already. A second copy of the module has functions of its own.
_time = module_from_spec(ModuleSpec("time", BuiltinImporter))  # type: ignore[arg-type]
BuiltinImporter.exec_module(_time)

# Not `monotonic`, which some releases of time-machine stop.
#: Seconds that never go back or stand still.
steady_time: Callable[[], float] = _time.perf_counter
_wall_time_ns: Callable[[], int] = _time.time_ns


def _wall_time_despite_time_machine() -> int:
    """It changes the code behind every copy of `time`, and has a way out that works only meanwhile."""
    # Missing while the module is still being imported.
    way_out = getattr(sys.modules["time_machine"], "escape_hatch", None)
    while way_out:
        # Another thread may begin or end a travel between any two of these calls.
        with suppress(ValueError, IndexError):
            if way_out.is_travelling():
                return int(way_out.time.time_ns())
            now = _wall_time_ns()
            if not way_out.is_travelling():
                return now
    return _wall_time_ns()


class Clock:
    """The real time, even in a test that freezes Python's, because a broker goes by the real time too."""

    def now_ms(self) -> int:
        """Milliseconds since the epoch, for times that a message carries."""
        if "time_machine" in sys.modules:
            return _wall_time_despite_time_machine() // 1_000_000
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
