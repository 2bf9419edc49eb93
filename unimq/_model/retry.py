"""What becomes of a message whose handler failed. The time is passed in."""

import sys
from dataclasses import dataclass
from typing import Literal, NamedTuple

from unimq._model.checks import MAX_DELAY, Duration, seconds, shown, whole
from unimq._model.clock import Clock
from unimq._model.errors import ConfigError, Reject

Reason = Literal["failed", "rejected", "expired", "crashed", "conflict"]

_MAX_ERROR_BYTES = 1000
_MAX_FLOAT = sys.float_info.max


@dataclass(frozen=True, init=False)
class Retry:
    """Retry `times` times after the first attempt, waiting `delay`, then `factor` times longer each time."""

    times: int
    delay: float
    factor: float
    max_delay: float

    def __init__(
        self, times: int = 6, delay: Duration = 1.0, factor: float = 2.0, max_delay: Duration = 300
    ) -> None:
        if isinstance(factor, bool) or not isinstance(factor, int | float) or not 1 <= factor <= _MAX_FLOAT:
            raise ConfigError(f"factor must be a finite number of 1 or more, not {shown(factor)}")
        vars(self).update(
            times=whole(times, "times", least=0),
            delay=seconds(delay, "delay", most=MAX_DELAY),
            factor=float(factor),
            max_delay=seconds(max_delay, "max_delay", most=MAX_DELAY),
        )

    def backoff(self, attempt: int) -> float:
        """Seconds to wait after that attempt failed."""
        try:
            return self.delay and min(self.delay * self.factor ** (attempt - 1), self.max_delay)
        except OverflowError:
            return self.max_delay


class Again(NamedTuple):
    delay: float


class GiveUp(NamedTuple):
    reason: Reason
    error: str


EXPIRED = GiveUp("expired", "Expired: its ttl passed before it could be handled")


def unreadable(why: str) -> GiveUp:
    return GiveUp("rejected", f"Unreadable: {why}")


def decide(error: BaseException, attempt: int, retry: Retry) -> Again | GiveUp:
    if isinstance(error, Reject):
        return GiveUp("rejected", describe(error))
    if attempt > retry.times:
        return GiveUp("failed", describe(error))
    return Again(retry.backoff(attempt))


def due_time(clock: Clock, delay: float, expires: int) -> int:
    """A message that expires while it waits comes back at its deadline, to be dead-lettered."""
    due = clock.after(delay)
    return min(due, expires or due)


def describe(error: BaseException) -> str:
    """The error's type and text, short enough for a header."""
    try:
        text = str(error)
    except BaseException:
        text = "(its text cannot be read)"
    whole_text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return whole_text.encode(errors="backslashreplace")[:_MAX_ERROR_BYTES].decode(errors="ignore")
