"""Telling a message that kills its process from the ones prefetched or running beside it.

Brokers mark every returned message alike. So a returned message is counted on the broker just before
its handler starts, and the count is cleared when the handler ends. A count that is still there means
that the process died during that very handler. Such a message runs alone from then on.
"""

import hashlib
import logging
import threading
from collections.abc import Callable
from enum import Enum, auto
from typing import TypeVar

from unimq._engine.connections import GRACE, SharedConnection
from unimq._engine.events import log
from unimq._engine.outcomes import content_token
from unimq._engine.scheduler import Job
from unimq._model.address import Address
from unimq._model.clock import Clock
from unimq._model.errors import Error
from unimq._model.retry import GiveUp
from unimq.port import Connection
from unimq.record import Record

T = TypeVar("T")

_MOST_COUNTED = 3
#: The first crash goes uncounted, because a first delivery is not watched.
CRASHED = GiveUp("crashed", f"Crashed: its consumer died {_MOST_COUNTED + 1} times while handling it")
_TIMEOUT = 3.0
_REST_AFTER_FAILURE = 10.0
#: A handler that never ends must not stop the others for good.
_MOST_TO_DRAIN = 60.0


class Turn(Enum):
    RUN = auto()
    #: Keep the job, and ask again in a moment.
    WAIT = auto()
    #: It has killed too many consumers. Its count is cleared, and it is to be a dead letter.
    CRASHED = auto()
    #: Its handler has succeeded in a process that lost the message by standing still.
    DONE = auto()
    #: It has no ID, so the count may be a twin's. It is to be sent round again with one.
    NEEDS_AN_ID = auto()


def crash_token(address: Address, record: Record) -> str:
    name = f"{address.path}\n{record.id}\n{record.published_at}\n{record.attempt}\n".encode()
    return hashlib.blake2b(name if record.id else name + record.body, digest_size=16).hexdigest()


class Tallies:
    """A client's access to the counts. It is best effort: a broker that blocks writes needs its consumers."""

    def __init__(self, connection: SharedConnection | None, clock: Clock) -> None:
        """`connection` is None where the broker keeps no counts."""
        #: Held by the one suspect that runs in this client.
        self.solitary = threading.Lock()
        self._connection = connection
        self._clock = clock
        self._resting_until = 0.0

    def get(self, address: Address, token: str) -> int:
        return self._ask(lambda connection: connection.tally(address, token), _TIMEOUT, repeat=True) or 0

    def set(self, address: Address, token: str, count: int, timeout: float = _TIMEOUT) -> None:
        self._ask(lambda connection: connection.set_tally(address, token, count), timeout, repeat=not count)

    def _ask(self, action: Callable[[Connection], T], timeout: float, *, repeat: bool) -> T | None:
        """A message often comes back because connections were lost, and then this one was too."""
        if not self._connection or self._clock.monotonic() < self._resting_until:
            return None
        try:
            if repeat:
                return self._connection.call(action, timeout)
            with self._connection.use(timeout) as connection:
                return action(connection)
        except Exception as error:
            level, trace = (logging.INFO, None) if isinstance(error, Error) else (logging.ERROR, error)
            log.log(level, "crashes go uncounted for a while: %s", error, exc_info=trace)
            self._resting_until = self._clock.monotonic() + _REST_AFTER_FAILURE
            return None


class CrashWatch:
    """Decides when each handler of one subscription may start."""

    def __init__(self, tallies: Tallies, address: Address, clock: Clock) -> None:
        self._tallies = tallies
        self._clock = clock
        self._address = address
        self._running: set[Job] = set()
        self._counts: dict[Job, int] = {}
        self._suspect: Job | None = None
        self._suspect_since = 0.0

    def join(self, job: Job) -> bool:
        """Start beside the others, unless a suspect wants to be alone. Never blocks."""
        # Added before looking, so that this job and a suspect cannot both miss each other.
        self._running.add(job)
        if self._suspect:
            self._running.discard(job)
            return False
        return True

    def enter(self, job: Job) -> Turn:
        """After RUN or WAIT, `leave` must follow. Both can wait for the broker."""
        if not job.crash_token:
            return Turn.RUN if self.join(job) else Turn.WAIT
        if job not in self._counts:
            self._counts[job] = self._tallies.get(self._address, job.crash_token)
            if self._counts[job] and (job.named_here or self._was_done(job)):
                self.leave(job, clear=True)
                return Turn.NEEDS_AN_ID if job.named_here else Turn.DONE
        count = self._counts.get(job, 0)
        # Where the broker cannot tell a first delivery, the first crash is counted too.
        if count >= _MOST_COUNTED + job.may_be_first:
            self.leave(job, clear=True)
            return Turn.CRASHED
        if not (self._is_alone(job) if count else self.join(job)):
            return Turn.WAIT
        self._tallies.set(self._address, job.crash_token, count + 1)
        return Turn.RUN

    def _was_done(self, job: Job) -> bool:
        token = content_token(self._address, job)
        was_done = bool(self._tallies.get(self._address, token))
        # Reading a count may have created it.
        self._tallies.set(self._address, token, 0)
        return was_done

    def note_done(self, job: Job) -> None:
        """Tell the consumers that get it next, who would take each other for dead as they stood still too."""
        if not self._tallies.get(self._address, token := content_token(self._address, job)):
            self._tallies.set(self._address, token, 1)

    def pardon(self, is_lost: Callable[[Job], bool] | None = None) -> None:
        """Clear the counts of running handlers: all of them at a close, or those whose messages were lost."""
        for job in self._running.copy():
            # For one with no ID the count is what ends a loop of lost connections.
            if is_lost and (job.named_here or not is_lost(job)):
                continue
            if self._counts.pop(job, None) is not None:
                self._tallies.set(self._address, job.crash_token, 0, GRACE)

    @property
    def running(self) -> set[Job]:
        return self._running.copy()

    def _is_alone(self, job: Job) -> bool:
        if self._suspect is not job:
            if not self._tallies.solitary.acquire(blocking=False):
                return False
            self._suspect, self._suspect_since = job, self._clock.monotonic()
        return not self._running or self._clock.monotonic() - self._suspect_since > _MOST_TO_DRAIN

    def leave(self, job: Job, *, clear: bool) -> None:
        if job.crash_token:
            if self._counts.pop(job, None) is not None and clear:
                self._tallies.set(self._address, job.crash_token, 0)
            if self._suspect is job:
                self._suspect = None
                self._tallies.solitary.release()
        self._running.discard(job)
