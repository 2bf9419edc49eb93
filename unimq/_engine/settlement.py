"""How a job ends: acknowledged, retried, dead-lettered, or left for the broker to deliver again."""

from concurrent.futures import Future
from dataclasses import replace

from unimq._engine.events import log, tell
from unimq._engine.fetch_loop import FetchLoop
from unimq._engine.scheduler import Job, Scheduler
from unimq._engine.services import Services
from unimq._model.address import Address
from unimq._model.errors import Closed
from unimq._model.retry import Again, GiveUp, Retry, decide, due_time
from unimq.port import StoredWeakly
from unimq.record import Record

_SEND_AGAIN = 1.0
#: Keeps a dead letter whose handler always fails from spinning.
_LEAST_DEAD_PAUSE = 0.1


class Settlement:
    """Only `succeed` can wait, and only for the dedup store."""

    def __init__(self, services: Services, address: Address, loop: FetchLoop, scheduler: Scheduler) -> None:
        self._address = address
        self._loop = loop
        self._scheduler = scheduler
        self._clock = services.clock
        self._claims = services.claims
        self._send_queue = services.send_queue
        self._telemetry = services.connector.telemetry
        self._broadcast = address.kind == "broadcast"
        self._unstored: tuple[Job, str] | None = None

    def succeed(self, job: Job) -> None:
        remembered = job.claim and self._claims and self._claims.finish(job.claim) and not job.named_here
        if self._telemetry.on:
            self._telemetry.count("handled", self._address)
        # If it is remembered, a late acknowledgement can repeat nothing, so it waits for company.
        self.acknowledge(job, not remembered or len(self._loop.settled) >= self._scheduler.ready)

    def fail(self, job: Job, error: BaseException, retry: Retry) -> None:
        record, address = job.record, self._address
        if self.is_stale(job):
            log.warning("message %r in %s failed, and will come again", record.id, address, exc_info=error)
            self.abandon(job)
        elif address.dead:
            log.warning("message %r failed, and stays among %s", record.id, address, exc_info=error)
            self.release(job)
            pause = max(retry.backoff(1), _LEAST_DEAD_PAUSE)
            self._scheduler.put_aside(job, pause, lambda: self.forward(job, address, record))
        elif isinstance(action := decide(error, record.attempt, retry), Again):
            log.warning(
                "attempt %d of message %r in %s failed; the next is in %g s",
                *(record.attempt, record.id, address, action.delay),
                exc_info=error,
            )
            self._retry(job, action.delay)
        else:
            self.give_up(job, action, error)

    def _retry(self, job: Job, delay: float) -> None:
        record = job.record
        self._telemetry.count("retried", self._address)
        due = due_time(self._clock, delay, record.expires) if delay else 0
        if self._address.ordered or self._broadcast:
            record.attempt += 1
            job.retried_here = True
            self.put_back(job, max(0, due - self._clock.now_ms()) / 1000)
        else:
            self.release(job)
            self.forward(
                job, self._address, replace(record, attempt=record.attempt + 1, due=due, passes=0, returned=0)
            )

    def give_up(self, job: Job, why: GiveUp, error: BaseException | None = None) -> None:
        fate = "dropped, as a broadcast has no dead letters" if self._broadcast else "dead-lettered"
        cause = why.reason if error else f"{why.reason}; {why.error}"
        log.error("message %r in %s is %s (%s)", job.record.id, self._address, fate, cause, exc_info=error)
        if self._broadcast:
            self.acknowledge(job)
        else:
            self._telemetry.count("dead_lettered", self._address, reason=why.reason)
            self.release(job)
            self.forward(job, self._address.dead_letters, job.record.as_dead(*why, self._clock.now_ms()))

    def forward(self, job: Job, address: Address, copy: Record, first_try: bool = True) -> None:
        """Acknowledge the original only once the broker has confirmed the copy."""

        def on_answer(answer: Future[str]) -> None:
            # A weakly stored copy is no less safe than the acknowledgement that follows it.
            if (error := answer.exception()) and not isinstance(error, StoredWeakly):
                self._unstored = job, f"message {copy.id!r} cannot be stored in {address}: {error}"
                if first_try:
                    log.warning("message %r is held until %s takes it: %s", copy.id, address, error)
                tell(lambda observer: observer.held_up(address, error))
                self._scheduler.put_aside(job, _SEND_AGAIN, lambda: self.forward(job, address, copy, False))
            else:
                self.acknowledge(job)

        if self.is_stale(job):
            self._scheduler.remove(job)
            return
        try:
            self._send_queue.submit(address, [copy], wait_for_room=False).add_done_callback(on_answer)
        except Closed:
            self._scheduler.remove(job)

    def acknowledge(self, job: Job, at_once: bool = True) -> None:
        self._loop.ack(job, at_once)
        self._scheduler.remove(job)

    def put_back(self, job: Job, delay: float) -> None:
        """It keeps its claim and its place among its order key's messages."""
        self._scheduler.put_back([job], delay)
        # Looked at afterwards, because a session that ends leaves the jobs in somebody's hands alone.
        if self.is_stale(job):
            self.abandon(job)

    def abandon(self, job: Job) -> None:
        """For a stale job, which the broker will deliver again."""
        # In this order, or a timer could claim it again in between, and nobody would release that claim.
        self._scheduler.remove(job)
        self.release(job)

    def release(self, *jobs: Job) -> None:
        if self._claims:
            self._claims.release(job.claim for job in jobs if job.claim)

    def is_stale(self, job: Job) -> bool:
        """The broker delivers again what was not acknowledged, except to a broadcast."""
        return job.session != self._loop.session and not self._broadcast

    @property
    def problem(self) -> str | None:
        unstored = self._unstored
        return unstored[1] if unstored and unstored[0] in self._scheduler.jobs() else None
