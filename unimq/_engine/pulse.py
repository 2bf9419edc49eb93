"""Noticing that the whole process has stood still, for long enough that a broker may have given up on it."""

import threading
from collections.abc import Callable, Iterable

from unimq._engine.events import log
from unimq._engine.scheduler import Job
from unimq._model.clock import REAL_TIME
from unimq.port import Deadline


class Pulse:
    """Its thread waits for nothing but the time, so it is late only if every thread is."""

    def __init__(self, heartbeat: float, running: Callable[[], Iterable[Job]]) -> None:
        #: It runs out if the process stands still, until the jobs that were running are marked `frozen`.
        self.next_beat = Deadline(heartbeat)
        #: Those that found it run out, and may have ended before the thread could see them.
        self.witnesses: list[Job] = []
        self._heartbeat = heartbeat
        self._running = running
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="unimq-pulse", daemon=True)

    def start(self) -> None:
        """Only the first call counts."""
        if not self._thread.ident:
            self.next_beat.reset(self._heartbeat)
            self._thread.start()

    def _run(self) -> None:
        last = REAL_TIME.monotonic()
        while not self._closed.wait(self._heartbeat / 10):
            if not self.next_beat.left:
                self._report(REAL_TIME.monotonic() - last)
            last = REAL_TIME.monotonic()
            self.next_beat.reset(self._heartbeat)

    def _report(self, seconds: float) -> None:
        jobs = {*self._running(), *self.witnesses}
        self.witnesses.clear()
        for job in jobs:
            job.frozen = True
        if jobs:
            log.warning(
                "this process stood still for %.0f s while it handled %s, and sent no heartbeat. A handler "
                "held the GIL, and its work belongs in a child process, or else the machine was suspended",
                *(seconds, ", ".join(sorted(repr(job.record.id) for job in jobs)[:10])),
            )

    def close(self) -> None:
        self._closed.set()
        if self._thread.ident:
            self._thread.join()
