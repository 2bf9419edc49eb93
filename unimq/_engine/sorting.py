"""What becomes of the messages that a consumer's own filter does not match.

One is dropped only if no filter in the group's roster matches it either. Otherwise it is passed on. In an
ordered group that would change the order, so there the consumer steps down when it comes to that message.
"""

from collections import deque
from dataclasses import replace

from unimq._engine.fetch_loop import FetchLoop
from unimq._engine.rosters import Membership
from unimq._engine.scheduler import Job, Scheduler
from unimq._engine.services import Services
from unimq._engine.settlement import Settlement
from unimq._model.address import Address
from unimq._model.clock import REAL_TIME
from unimq._model.filter import WantedBy, filter_from, pause_before_pass, wanted_by
from unimq._model.retry import EXPIRED, GiveUp, due_time
from unimq._model.roster import Roster

_UNWANTED = GiveUp("rejected", "Unwanted: it was due for another attempt, but no filter matches it any more")
_LOOK_AGAIN = 0.02


class Sorter:
    """Only the fetch loop's thread calls it."""

    def __init__(
        self,
        services: Services,
        address: Address,
        membership: Membership | None,
        loop: FetchLoop,
        scheduler: Scheduler,
        settlement: Settlement,
    ) -> None:
        self._rosters = services.rosters
        self._clock = services.clock
        self._heartbeat = services.connector.heartbeat
        self._address = address
        self._matches = filter_from(address.filter).matches
        self._membership = membership
        self._loop = loop
        self._scheduler = scheduler
        self._settlement = settlement
        self._began_ms = self._clock.now_ms()
        #: Waiting for the roster or, in an ordered group, behind a message that is another's.
        self.undecided: deque[Job] = deque()
        #: The process's other consumers may have closed already, and their backlog is wanted after a restart.
        self.closing = False
        self._last_came = 0.0
        self._blocked_for: WantedBy | None = None

    def sift(self, jobs: list[Job]) -> list[Job]:
        """The jobs that this consumer goes on with, in their order."""
        own, undecided, before = [], self.undecided, len(self.undecided)
        for job in jobs:
            if job.in_transit or (not (undecided and self._address.ordered) and self._matches(job.record)):
                own.append(job)
            elif self._membership:
                undecided.append(job)
            else:
                self._loop.ack(job)
        if len(undecided) > before or self._blocked_for:
            self._last_came = REAL_TIME.monotonic()
        self._blocked_for = self._blocked_for if undecided else None
        if undecided and self._membership and not self.closing:
            if roster := self._rosters.as_of(self._membership, self._last_came, self._loop.wake):
                self._blocked_for = self._decide(roster, own)
            if self._blocked_for is WantedBy.A_CONSUMER and not (own or self._scheduler.jobs()):
                self._loop.step_down(worked=self._scheduler.takes)
        return own

    def _decide(self, roster: Roster, own: list[Job]) -> WantedBy | None:
        """Returns for whom an ordered group's next message waits."""
        now, ordered = self._clock.now_ms(), self._address.ordered
        # The consumers of a process start one by one, and the first must not drop the others' backlog.
        backlog_until = self._began_ms if now < self._began_ms + self._heartbeat * 500 else -1
        while self.undecided:
            job = self.undecided[0]
            record = job.record
            if ordered and self._matches(record):
                own.append(job)
            elif not (taker := wanted_by(roster, record, or_formerly=record.published_at <= backlog_until)):
                if record.attempt > 1 or record.sweep:
                    self._give_up(job, _UNWANTED)
                else:
                    self._loop.ack(job)
            elif 0 < record.expires <= now:
                self._give_up(job, EXPIRED)
            elif record.due > now or record.unreadable:
                # It does not reach a handler from here.
                job.in_transit = not record.unreadable
                own.append(job)
            elif ordered:
                return taker
            else:
                self._pass_on(job, taker)
            self.undecided.popleft()
        return None

    def _give_up(self, job: Job, why: GiveUp) -> None:
        self._scheduler.add_taken(job)
        self._settlement.give_up(job, why)

    def _pass_on(self, job: Job, taker: WantedBy) -> None:
        record = job.record
        passes = record.passes + 1 if taker is WantedBy.A_CONSUMER else 1
        pause = pause_before_pass(taker, passes, self._heartbeat / 2)
        due = due_time(self._clock, pause, record.expires) if pause else 0
        self._scheduler.add_taken(job)
        copy = replace(record, passes=passes, returned=int(bool(job.crash_token)), due=due)
        self._settlement.forward(job, self._address, copy)

    def drop_stale(self) -> None:
        self.undecided = deque(job for job in self.undecided if not self._settlement.is_stale(job))
        self._blocked_for = None

    def quiet_for(self, at_most: float) -> float:
        if self.closing:
            return at_most
        if not self._blocked_for:
            # The roster may have come while the loop was awake, and so without waking it.
            is_known = self.undecided and self._membership and self._membership.last.covers(self._last_came)
            return 0 if is_known else at_most
        return min(at_most, _LOOK_AGAIN if self._blocked_for is WantedBy.A_CONSUMER else 10 * _LOOK_AGAIN)

    @property
    def problem(self) -> str | None:
        if self._blocked_for is WantedBy.A_FILTER:
            return "its next message waits for a consumer with the group's newest filter"
        return self._membership.problem if self._membership and self.undecided else None
