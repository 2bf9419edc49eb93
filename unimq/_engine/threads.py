"""Driving invocations on threads."""

import threading
from collections.abc import Callable
from typing import Any

from unimq._engine.events import log
from unimq._engine.handlers import Health, context_copier
from unimq._engine.invocation import Driver, Invoker
from unimq._engine.scheduler import Job
from unimq._engine.subscription import Subscription
from unimq._model.retry import Retry
from unimq.port import Deadline
from unimq.record import Record


class HandlerThreads(Driver):
    def __init__(
        self,
        subscription: Subscription,
        handler: Callable[[Any], object],
        to_message: Callable[[Record], object],
        concurrency: int,
        retry: Retry,
    ) -> None:
        self.subscription = subscription
        self._handler = handler
        self._to_message = to_message
        self._invoker = Invoker(subscription, self, retry)
        self._fresh_context = context_copier()
        name = f"unimq-handler-{subscription.address.path}"
        self._workers = [
            threading.Thread(target=self._work, name=name, daemon=True) for _ in range(concurrency)
        ]

    def start(self) -> None:
        for worker in self._workers:
            worker.start()

    def _work(self) -> None:
        take, invoke, fresh = self.subscription.scheduler.take, self._invoker.invoke, self._fresh_context

        def is_leaving() -> bool:
            return self.leaving

        while job := take(None, is_leaving):
            # Nothing in it suspends, so one step runs it to its end.
            fresh().run(next, invoke(job).__await__(), None)

    def call(self, job: Job) -> object:
        return self._handler(self._to_message(job.record))

    def health(self) -> Health:
        return self._invoker.health(all_alive=all(worker.is_alive() for worker in self._workers))

    def stop_taking(self) -> None:
        self.leaving = True
        self.subscription.scheduler.interrupt_takers()

    def join(self, deadline: Deadline) -> None:
        for worker in self._workers:
            worker.join(deadline.left)
        if self.subscription.scheduler.taken and any(worker.is_alive() for worker in self._workers):
            address = self.subscription.address
            log.warning("closing %s under a running handler, whose message will come again", address)
