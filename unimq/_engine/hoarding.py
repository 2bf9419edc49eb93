"""Keeping a consumer whose handlers are slow or hung from sitting on the messages that it has prefetched.

It looks at the scheduler a few times in a heartbeat, so that it costs a message nothing.
"""

from unimq._engine.events import log
from unimq._engine.fetch_loop import FetchLoop
from unimq._engine.scheduler import Job, Scheduler
from unimq._engine.services import Services
from unimq._engine.settlement import Settlement
from unimq._model.address import Address

#: These three are in heartbeats. A message goes back once it has waited one.
_BETWEEN_LOOKS = 0.25
_STUCK = 30
#: Where messages can go back only all together, which is dearer.
_BEFORE_STEPPING_DOWN = 60
#: In seconds.
_TO_SEE_HANDLERS_END = 0.1


class Hoarding:
    """Only the fetch loop's thread calls it, but for `problem`."""

    def __init__(
        self,
        services: Services,
        address: Address,
        concurrency: int,
        loop: FetchLoop,
        scheduler: Scheduler,
        settlement: Settlement,
    ) -> None:
        self._now = services.clock.monotonic
        self._heartbeat = services.connector.heartbeat
        self._address = address
        self._loop = loop
        self._scheduler = scheduler
        self._settlement = settlement
        is_ordered = address.ordered and not address.dead
        self._can_give_back = "give_back" in services.connector.implements and not is_ordered
        #: When each job was first seen held, waiting only for a handler, and in somebody's hands.
        self._held_since: dict[Job, float] = {}
        self._ready_since: dict[Job, float] = {}
        self._taken_since: dict[Job, float] = {}
        self._takes, self._looked_at, self._moved_at = 0, self._now(), self._now()
        self._concurrency = concurrency
        self._stuck_for = 0.0
        #: The session that is to end once its running handlers have.
        self._ending: int | None = None
        scheduler.later(_BETWEEN_LOOKS * self._heartbeat, self._look)

    def _look(self) -> None:
        self._scheduler.later(_BETWEEN_LOOKS * self._heartbeat, self._look)
        now, loop, (held, taken, ready) = self._now(), self._loop, self._scheduler.census()
        self._held_since = {job: self._held_since.get(job, now) for job in held}
        self._ready_since = {job: self._ready_since.get(job, now) for job in ready}
        self._taken_since = {job: self._taken_since.get(job, now) for job in taken}
        takes, self._takes = self._scheduler.takes - self._takes, self._scheduler.takes
        if takes or not taken or (loop.window and len(held) == len(taken)):
            self._moved_at = now
        self._stuck_for = now - self._moved_at

        if self._address.kind == "broadcast":
            pass
        elif not self._can_give_back:
            self._step_down_if_overdue(now)
        elif now - min(self._ready_since.values(), default=now) >= self._heartbeat:
            self._give_back()
        elif 0 < loop.window < loop.prefetch:
            # As many as the handlers get through in half of the time that a message may wait.
            enough = int(takes / (now - self._looked_at) * self._heartbeat / 2)
            # Those that wait for another consumer's claim must not use up the handlers' share.
            loop.widen(min(loop.prefetch, max(enough, self._concurrency) + self._scheduler.waiting))
        self._looked_at = now

    def _give_back(self) -> None:
        self._settlement.release(*(jobs := self._scheduler.drop_ready()))
        log.info("%d messages go back to %s, as its handlers are busy", len(jobs), self._address)
        self._loop.give_back()

    def _step_down_if_overdue(self, now: float) -> None:
        limit, held = _BEFORE_STEPPING_DOWN * self._heartbeat, self._held_since
        if (
            now - min(held.values(), default=now) >= limit
            # The others would wait for a hung handler, and a retry in place would lose its count.
            and now - min(self._taken_since.values(), default=now) < limit / 2
            and not any(job.retried_here for job in held)
        ):
            self._ending = self._loop.session

    def admit(self, jobs: list[Job]) -> list[Job]:
        """Called after every fetch. What it does not return goes back to the broker with the session."""
        loop, scheduler = self._loop, self._scheduler
        if not loop.window and scheduler.is_hungry:
            loop.widen(self._concurrency)
        if self._ending != loop.session:
            return jobs
        if not any(job.retried_here for job in scheduler.jobs()):
            self._settlement.release(*scheduler.drop_waiting(lambda _: True))
        if not scheduler.jobs():
            loop.step_down(worked=scheduler.takes)
        return [job for job in jobs if job.in_transit]

    def quiet_for(self, at_most: float) -> float:
        if not self._loop.window and self._scheduler.is_hungry:
            return 0
        return min(at_most, _TO_SEE_HANDLERS_END) if self._ending == self._loop.session else at_most

    @property
    def problem(self) -> str | None:
        if self._stuck_for < _STUCK * self._heartbeat:
            return None
        return f"no handler has ended for {self._stuck_for:.0f} s, and messages wait for one"
