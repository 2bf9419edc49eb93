"""The messages that one subscription holds, and whose turn it is.

A job waits behind its order key, then for its dedup claim, then for a handler.
"""

import heapq
import itertools
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from unimq._engine.claims import Claim
from unimq._model.clock import Clock
from unimq.record import Record

#: The session of a job whose receipt is worth nothing.
NO_SESSION = -1


@dataclass(slots=True, eq=False)
class Job:
    record: Record
    receipt: Any
    #: The receipt is worth nothing once the connection that it came on is gone.
    session: int
    #: Set if the message may have killed an earlier consumer.
    crash_token: str = ""
    #: The broker could not tell whether this is a redelivery.
    may_be_first: bool = False
    claim: Claim | None = None
    #: Its order key, if the source is ordered.
    lane: str = ""
    #: Its attempt count exists only in this process.
    retried_here: bool = False
    #: It came with no ID, so dedup would not know it again.
    named_here: bool = False
    dated_here: bool = False
    #: It only needs sending to its address again.
    in_transit: bool = False
    #: The process stood still while it ran, so the broker may have taken it back without our knowing.
    frozen: bool = False


class Scheduler:
    """It starts no thread. `wake` asks for `run_timers` to be called, and `claim` for `make_ready`.

    Neither may block or call back at once.
    """

    def __init__(self, clock: Clock, wake: Callable[[], None], claim: Callable[[list[Job]], None]) -> None:
        self._clock = clock
        self._wake = wake
        self._claim = claim
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._hands_free = threading.Condition(self._lock)
        self._hands_watched = False
        #: Told when jobs become ready, for takers that cannot block. They must return at once.
        self.listeners: list[Callable[[], None]] = []
        #: How many jobs have been taken so far.
        self.takes = 0
        #: A taker has found nothing since `drop_ready`.
        self.is_hungry = True
        self._held: set[Job] = set()
        self._taken: set[Job] = set()
        self._lanes: dict[str, deque[Job]] = {}
        self._ready: deque[Job] = deque()
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._tie_breaker = itertools.count()

    def add(self, jobs: list[Job]) -> None:
        with self._lock:
            self._held.update(jobs)
            self._offer([job for job in jobs if not job.lane or self._joins_lane_first(job)])

    def _joins_lane_first(self, job: Job) -> bool:
        lane = self._lanes.setdefault(job.lane, deque())
        lane.append(job)
        return len(lane) == 1

    def _offer(self, jobs: list[Job]) -> None:
        """Either all of a subscription's jobs have a claim, or none has."""
        if jobs and jobs[0].claim:
            self._claim(jobs)
        else:
            self._announce(jobs)

    def _announce(self, jobs: list[Job]) -> None:
        if jobs:
            self._ready += jobs
            self._changed.notify(len(jobs))
            for listener in self.listeners.copy():
                listener()

    def add_taken(self, job: Job) -> None:
        """Hold a job that no handler will see."""
        with self._lock:
            self._held.add(job)
            self._taken.add(job)

    def make_ready(self, jobs: list[Job]) -> None:
        """Their claims were granted. Those that were dropped meanwhile stay dropped."""
        with self._lock:
            self._announce([job for job in jobs if job in self._held])

    def take(self, timeout: float | None, cancelled: Callable[[], bool]) -> Job | None:
        with self._lock:
            if not (self._ready or self._has_ready()) and timeout != 0:
                self._changed.wait_for(lambda: self._has_ready() or cancelled(), timeout)
            if cancelled() or not self._ready:
                # Another taker must not sleep through a job that was meant for this one.
                self._changed.notify(len(self._ready))
                return None
            job = self._ready.popleft()
            self._taken.add(job)
            self.takes += 1
            return job

    def _has_ready(self) -> bool:
        if not (self._ready or self.is_hungry):
            self.is_hungry = True
            self._wake()
        return bool(self._ready)

    def interrupt_takers(self) -> None:
        with self._lock:
            self._changed.notify_all()

    def put_back(self, jobs: list[Job], delay: float) -> None:
        """They keep their places in their lanes, and come up again after `delay`."""

        def come_up() -> None:
            with self._lock:
                self._offer([job for job in jobs if job in self._held])

        with self._lock:
            for job in jobs:
                self._let_go(job)
        self.later(delay, come_up)

    def put_aside(self, job: Job, delay: float, then: Callable[[], None]) -> None:
        """Like `put_back`, but it comes up in the hands of `then`, not a handler's."""

        def come_up() -> None:
            if job in self._held:
                self.add_taken(job)
                then()

        with self._lock:
            self._let_go(job)
        self.later(delay, come_up)

    def _let_go(self, job: Job) -> None:
        self._taken.discard(job)
        if self._hands_watched and not self._taken:
            self._hands_free.notify_all()

    def wait_until_none_taken(self, timeout: float) -> None:
        with self._lock:
            self._hands_watched = True
            self._hands_free.wait_for(lambda: not self._taken, timeout)

    def remove(self, job: Job) -> None:
        with self._lock:
            self._held.discard(job)
            self._let_go(job)
            if job.lane and (lane := self._lanes.get(job.lane)) and lane[0] is job:
                lane.popleft()
                if lane:
                    self._offer([lane[0]])
                else:
                    del self._lanes[job.lane]

    def drop_waiting(self, is_lost: Callable[[Job], bool]) -> set[Job]:
        """Forget the lost jobs, except those in somebody's hands, which go on holding their lanes."""
        with self._lock:
            dropped = set(filter(is_lost, self._held - self._taken))
            self._held -= dropped
            self._ready = deque(job for job in self._ready if job not in dropped)
            for key in {job.lane for job in dropped if job.lane}:
                old = self._lanes.pop(key)
                if lane := deque(job for job in old if job not in dropped):
                    self._lanes[key] = lane
                    if lane[0] is not old[0]:
                        self._offer([lane[0]])
        return dropped

    def drop_ready(self) -> list[Job]:
        """Forget the jobs that wait only for a handler. None may have a lane."""
        with self._lock:
            dropped, self._ready = list(self._ready), deque()
            self._held.difference_update(dropped)
            self.is_hungry = False
            # A taker that is waiting already must say so again.
            self._changed.notify_all()
            for listener in self.listeners.copy():
                listener()
        return dropped

    def census(self) -> tuple[set[Job], set[Job], list[Job]]:
        """All the jobs, those in somebody's hands, and those that wait only for a handler."""
        with self._lock:
            return self._held.copy(), self._taken.copy(), list(self._ready)

    def jobs(self) -> set[Job]:
        with self._lock:
            return self._held.copy()

    @property
    def ready(self) -> int:
        return len(self._ready)

    @property
    def taken(self) -> int:
        return len(self._taken)

    @property
    def waiting(self) -> int:
        """Held, but neither in somebody's hands nor about to be."""
        return len(self._held) - len(self._taken) - len(self._ready)

    def later(self, delay: float, action: Callable[[], None]) -> None:
        with self._lock:
            heapq.heappush(self._timers, (self._clock.monotonic() + delay, next(self._tie_breaker), action))
        self._wake()

    def run_timers(self) -> None:
        now = self._clock.monotonic() if self._timers else 0
        while self._timers and self._timers[0][0] <= now:
            with self._lock:
                action = heapq.heappop(self._timers)[2]
            action()

    def quiet_for(self, at_most: float) -> float:
        """How long it can be until `run_timers` is called."""
        return max(0, min(at_most, self._timers[0][0] - self._clock.monotonic())) if self._timers else at_most
