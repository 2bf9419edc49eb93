"""The rules between a delivery and a handler: filter, time and claim."""

from collections.abc import Sequence
from functools import partial

from unimq._engine.crashes import CrashWatch, crash_token
from unimq._engine.events import log
from unimq._engine.fetch_loop import ACKS_MAY_GATHER, FetchLoop
from unimq._engine.hoarding import Hoarding
from unimq._engine.keys import is_echo
from unimq._engine.rosters import Membership
from unimq._engine.scheduler import NO_SESSION, Job, Scheduler
from unimq._engine.services import Services
from unimq._engine.settlement import Settlement
from unimq._engine.sorting import Sorter
from unimq._model.address import Address
from unimq._model.filter import filter_from
from unimq._model.retry import EXPIRED, GiveUp, describe, unreadable
from unimq.dedup import ClaimState
from unimq.port import Deadline, Delivery
from unimq.record import Record, new_id

_CLAIM_AGAIN = 0.1
_AFTER_A_FAULT = 1.0
_CONFLICT = GiveUp("conflict", "Conflict: another body was handled under this ID. A replay delivers this one")
_ECHO = GiveUp("conflict", "Conflict: its handler published it again under its own ID. A replay delivers it")


class Subscription:
    """One reader of one address. Its jobs are taken from `scheduler`, and end in `settlement`."""

    def __init__(
        self,
        services: Services,
        address: Address,
        prefetch: int,
        concurrency: int,
        membership: Membership | None,
    ) -> None:
        self.services = services
        self.address = address
        self.loop = FetchLoop(services, address, prefetch, self)
        self.scheduler = Scheduler(services.clock, self.loop.wake, self._claim)
        self.settlement = Settlement(services, address, self.loop, self.scheduler)
        self.crashes = CrashWatch(services.tallies, address, services.clock)
        parts = self.loop, self.scheduler, self.settlement
        self.hoarding = Hoarding(services, address, concurrency or 1, *parts)
        takes_all = address.dead or filter_from(address.filter).takes_all
        self._sorter = None if takes_all else Sorter(services, address, membership, *parts)
        self._membership = membership
        self._polls = not concurrency
        self._clock = services.clock
        self._path = "" if address.dead or address.kind == "broadcast" else address.path
        self._broadcast = address.kind == "broadcast"
        self._ordered = address.ordered and not address.dead
        self._claims = None if self._broadcast else services.claims
        self._last_fault: tuple[Job, str] | None = None

    def accept(self, deliveries: list[Delivery]) -> None:
        jobs = [self._new_job(delivery) for delivery in deliveries]
        if jobs := self.hoarding.admit(self._sorter.sift(jobs) if self._sorter else jobs):
            self.scheduler.add([job for job in jobs if self._screen(job)])
        self.scheduler.run_timers()

    def _new_job(self, delivery: Delivery) -> Job:
        record, receipt, redelivered, in_transit = delivery
        job = Job(record, receipt, self.loop.session)
        job.in_transit, record.source = in_transit, self._path
        # Messages with no ID and one body share a count, so a mere doubt is no reason to keep one for them.
        watched = redelivered or record.returned or (redelivered is None and record.id)
        if watched and not (self.address.dead or self._broadcast):
            job.crash_token, job.may_be_first = crash_token(self.address, record), redelivered is None
        if not (record.id and record.published_at):
            job.named_here, job.dated_here = not record.id, not record.published_at
            record.id = record.id or new_id()
            record.published_at = record.published_at or self._clock.now_ms()
        return job

    def _screen(self, job: Job) -> bool:
        """Whether it is for a handler."""
        record = job.record
        if self.address.dead:
            pass
        elif record.unreadable:
            self.scheduler.add_taken(job)
            self.settlement.give_up(job, unreadable(record.unreadable))
            return False
        elif job.in_transit or (record.due and record.due > self._clock.now_ms()):
            self._postpone(job)
            return False

        if self._ordered:
            job.lane = record.order_key
        if self._claims and self._membership:
            job.claim = self._claims.new_claim(self.address, record, self._membership)
        return True

    def _postpone(self, job: Job) -> None:
        if self._broadcast:
            # It has no place on the broker to wait in, and must not hold a prefetch slot meanwhile.
            self.loop.ack(job)
            kept, delay = Job(job.record, None, NO_SESSION), (job.record.due - self._clock.now_ms()) / 1000
            self.scheduler.later(delay, lambda: self.scheduler.add([kept]))
        else:
            self.scheduler.add_taken(job)
            self.settlement.forward(job, self.address, job.record)

    def _claim(self, jobs: list[Job]) -> None:
        assert self._claims
        self._claims.ask([job.claim for job in jobs if job.claim], partial(self._on_claimed, jobs))

    def _on_claimed(self, jobs: list[Job], states: Sequence[ClaimState]) -> None:
        by_state: dict[ClaimState, list[Job]] = {state: [] for state in ClaimState}
        for job, state in zip(jobs, states, strict=True):
            by_state[state].append(job)
        self.scheduler.make_ready(by_state[ClaimState.MINE])
        for job in by_state[ClaimState.DONE]:
            if job.claim and job.claim.conflicts:
                why = _ECHO if is_echo(job.record) else _CONFLICT
                self.scheduler.put_aside(job, 0, partial(self.settlement.give_up, job, why))
            else:
                self.drop_duplicate(job)
        if busy := by_state[ClaimState.BUSY]:
            self.scheduler.put_back(busy, _CLAIM_AGAIN)

    def drop_duplicate(self, job: Job) -> None:
        log.debug("dropped a duplicate of message %r in %s", job.record.id, self.address)
        self.services.connector.telemetry.count("duplicates", self.address)
        self.settlement.acknowledge(job)

    def may_run(self, job: Job) -> bool:
        """Whether a handler may start on a job that was taken. If not, it goes to `pass_over`."""
        return (
            not self.settlement.is_stale(job)
            and (not job.claim or self._has_claim(job))
            and not (job.record.expires and self._has_expired(job.record))
        )

    def pass_over(self, job: Job) -> None:
        if not self.settlement.is_stale(job) and self._has_claim(job) and self._has_expired(job.record):
            self.settlement.give_up(job, EXPIRED)
        else:
            self.settlement.put_back(job, 0)

    def _has_claim(self, job: Job) -> bool:
        return not (self._claims and job.claim) or self._claims.is_good(job.claim)

    def _has_expired(self, record: Record) -> bool:
        return 0 < record.expires <= self._clock.now_ms() and not self.address.dead

    def recover(self, job: Job, fault: BaseException) -> None:
        """Something other than its handler has failed, so the job spends no attempt."""
        self._last_fault = job, f"message {job.record.id!r} could not be run or settled: {describe(fault)}"
        self.crashes.leave(job, clear=False)
        self.settlement.put_back(job, _AFTER_A_FAULT)
        log.error("%s will try again, as %s", self.address, self._last_fault[1], exc_info=fault)

    @property
    def problem(self) -> str | None:
        """Why messages are held up just now."""
        if (fault := self._last_fault) and fault[0] in self.jobs():
            return fault[1]
        parts = self.loop, self._claims, self._sorter
        return next((problem for part in parts if part and (problem := part.problem)), None)

    def jobs(self) -> set[Job]:
        return self.scheduler.jobs().union(self._sorter.undecided.copy() if self._sorter else ())

    def drop_stale(self) -> None:
        self.settlement.release(*self.scheduler.drop_waiting(self.settlement.is_stale))
        if self._sorter:
            self._sorter.drop_stale()

    def on_stop(self) -> None:
        if self._membership:
            self.services.rosters.leave(self.address, polls=self._polls)

    def quiet_for(self, at_most: float) -> float:
        if self._sorter:
            at_most = self._sorter.quiet_for(at_most)
        # With dedup, acknowledgements gather without waking the loop.
        if self._claims and (self.scheduler.ready or self.scheduler.waiting or self.loop.settled):
            at_most = min(at_most, ACKS_MAY_GATHER)
        return self.scheduler.quiet_for(self.hoarding.quiet_for(at_most))

    def await_settling(self, timeout: float) -> None:
        self.scheduler.wait_until_none_taken(timeout)

    def begin_closing(self) -> None:
        """It can wait for the broker. Whoever stops the process may not wait for the handlers as we do."""
        if self._sorter:
            self._sorter.closing = True
        self.crashes.pardon()

    def stop(self, deadline: Deadline) -> None:
        """Let what is in hand be settled, and have the rest returned to the broker."""
        self.await_settling(deadline.left)
        self.crashes.pardon()
        self.loop.stop(deadline.left)

    def close_unless_shared(self, timeout: float) -> None:
        """A broadcast's subscription outlives its consumers."""
        if not self._broadcast:
            self.stop(Deadline(timeout))
            self.loop.join()
