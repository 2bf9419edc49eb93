"""`receive`: messages that the caller settles by hand."""

import threading
import time
from collections.abc import Callable
from functools import partial

from unimq.backlog import Job
from unimq.errors import Closed, Unavailable
from unimq.intake import Intake
from unimq.message import Message
from unimq.retry import Retry

#: Once it has something, `receive` ends at the first gap this long in the arrivals...
_GAP = 0.15
#: ...and a steady trickle does not keep it waiting longer than this.
_LINGER = 2.0
#: A subscription that nobody reads is closed after this long, so that it does not hoard messages.
_IDLE = 2.0


class Puller:
    def __init__(self, subscribe: Callable[[int], Intake], *, keeps_subscription: bool) -> None:
        self._subscribe = subscribe
        self._keeps_subscription = keeps_subscription
        self._lock = threading.Lock()
        self._intake: Intake | None = None
        self._unsettled: set[Job] = set()
        self._wanted = 0
        self._used_at = 0.0
        self._closed = False

    def receive(self, most: int, timeout: float, retry: Retry) -> list[Message]:
        end = time.monotonic() + timeout
        with self._lock:
            if self._closed:
                raise Closed("the client is closed")
            if not self._intake or self._intake.stopped:
                self._intake = self._subscribe(most)
                self._intake.backlog.later(_IDLE, partial(self._release_if_idle, self._intake))
            intake = self._intake
            self._wanted += most
        jobs: list[Job] = []
        try:
            while len(jobs) < most and not self._closed:
                # Messages that wait for a key, a claim or a retry must not use up this call's share.
                held_up = min(intake.backlog.waiting, 4 * self._wanted + 256)
                if (need := len(self._unsettled) + self._wanted + held_up) > intake.prefetch:
                    intake.prefetch = need
                    intake.wake()
                left = max(0, end - time.monotonic())
                if job := intake.take(min(left, _GAP), lambda: self._closed):
                    if not jobs:
                        end = min(end, time.monotonic() + _LINGER)
                    jobs.append(job)
                elif jobs or not left:
                    break
        except BaseException:
            intake.backlog.put_back(jobs, 0)
            jobs = []
            raise
        finally:
            with self._lock:
                self._unsettled.update(jobs)
                self._wanted -= most
                self._used_at = time.monotonic()
        if not jobs and (cause := intake.outage.cause):
            # An empty list would say that the source is empty.
            raise Unavailable(f"cannot receive from {intake.address}: {cause}")
        return [intake.message_class(job.record, partial(self._settle, intake, job, retry)) for job in jobs]

    def _settle(self, intake: Intake, job: Job, retry: Retry, error: BaseException | None) -> None:
        with self._lock:
            if job not in self._unsettled:
                return
            if self._closed:
                raise Closed("the client is closed, so this message has gone back to the broker")
            self._unsettled.remove(job)
            self._used_at = time.monotonic()
        intake.finish(job, error, retry)

    def _release_if_idle(self, intake: Intake) -> None:
        with self._lock:
            if (
                time.monotonic() - self._used_at >= _IDLE
                and self._can_release(intake)
                and not intake.backlog.taken
            ):
                intake.stop(_IDLE)
            elif not self._keeps_subscription:
                intake.backlog.later(_IDLE / 4, partial(self._release_if_idle, intake))

    def _can_release(self, intake: Intake) -> bool:
        return not (
            self._keeps_subscription or self._wanted or self._unsettled or intake.backlog.holds_retries()
        )

    def release(self, timeout: float) -> None:
        """Return what was fetched ahead, unless somebody is reading."""
        with self._lock:
            if not (intake := self._intake) or not self._can_release(intake):
                return
            self._intake = None
        intake.close(timeout)

    def reads(self, intakes: list[Intake]) -> bool:
        return self._intake in intakes

    def close(self) -> None:
        self._closed = True
        if intake := self._intake:
            for job in self._unsettled.copy():
                intake.abandon(job)
            intake.backlog.interrupt_takers()
