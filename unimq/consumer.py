"""Running a handler on threads."""

import inspect
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from unimq.backlog import Job
from unimq.broker import log
from unimq.checks import Duration, seconds
from unimq.crashes import CRASHED
from unimq.errors import ConfigError
from unimq.intake import Intake
from unimq.retry import Retry

if TYPE_CHECKING:
    from unimq.engine import Engine

_NEVER_RUNS = "its body would not run, and the message would count as handled. Use a plain function"


def check_handler(handler: object) -> None:
    if not callable(handler):
        raise ConfigError(f"a handler must be callable, not {type(handler).__name__}")
    if any(
        test(handler)
        for test in (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    ):
        raise ConfigError(f"the handler is an async or generator function, so {_NEVER_RUNS}")


def _check_result(result: object) -> None:
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise ConfigError(f"the handler returned an awaitable or a generator, so {_NEVER_RUNS}")


class Consumer:
    """A running `consume`."""

    def __init__(
        self,
        engine: "Engine",
        intake: Intake,
        handler: Callable[[Any], object],
        concurrency: int,
        retry: Retry,
    ) -> None:
        self._engine = engine
        self._intake = intake
        self._handler = handler
        self._retry = retry
        self._closing = threading.Event()
        name = f"unimq-handler-{intake.address.path}"
        self._workers = [
            threading.Thread(target=self._work, name=name, daemon=True) for _ in range(concurrency)
        ]

    def _start(self) -> None:
        for worker in self._workers:
            worker.start()

    def _work(self) -> None:
        intake, closing = self._intake, self._closing.is_set
        self._engine.in_callback.active = True
        while job := intake.take(None, closing):
            if not job.crash_token:
                intake.finish(job, self._run(job), self._retry)
                continue
            with self._engine.crashes.watch(intake.address, job.crash_token) as may_run:
                if not may_run:
                    intake.give_up(job, CRASHED)
                elif closing() or not intake.may_run(job):
                    # Counting took time, and may have waited for another suspect's whole run.
                    intake.backlog.put_back([job], 0)
                else:
                    intake.finish(job, self._run(job), self._retry)

    def _run(self, job: Job) -> BaseException | None:
        try:
            if (result := self._handler(self._intake.message_class(job.record))) is not None:
                _check_result(result)
        except BaseException as error:
            return error
        return None

    def close(self, timeout: Duration = 30) -> None:
        """Let running handlers finish and acknowledge, and return the rest to the broker.

        Inside a handler it returns at once, and the closing goes on behind it.
        """
        limit = seconds(timeout, "timeout")
        if self._engine.in_this_process:
            self._stop_taking()
            self._engine.outside_callbacks(lambda: self._finish(time.monotonic() + limit))

    def _stop_taking(self) -> None:
        self._closing.set()
        self._intake.backlog.interrupt_takers()

    def _finish(self, end: float) -> None:
        self._join(end)
        # A broadcast's subscription outlives its consumers.
        if self._intake.address.kind != "broadcast":
            self._intake.close(max(0, end - time.monotonic()))

    def _join(self, end: float) -> None:
        for worker in self._workers:
            worker.join(max(0, end - time.monotonic()))
        if self._intake.backlog.taken and any(worker.is_alive() for worker in self._workers):
            log.warning(
                "closing %s under a running handler, whose message will come again", self._intake.address
            )
        self._engine.consumers.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Consumer of {self._intake.address}>"
