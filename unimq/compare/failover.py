"""How long a steady stream of messages stands still when a replicated broker's leader is killed."""

import itertools
import time

import unimq
from unimq.compare import accounting
from unimq.compare.accounting import Account, Series, as_run
from unimq.compare.results import Run, Workload
from unimq.port import steady_time
from unimq.testing import Server

_MESSAGES, _BEFORE_THE_KILL = 400, 100
_BETWEEN_MESSAGES = 0.01


class _Timed(Account):
    def __init__(self, series: Series) -> None:
        super().__init__(series)
        #: When each message that was the newest so far was handled.
        self.advances: list[float] = []
        self._newest = -1.0

    def arrived(self, due: float) -> None:
        # One that the killed node had in hand can come much later, when the stream has long gone on.
        if due > self._newest:
            self._newest = due
            self.advances.append(steady_time())


def measure(client: unimq.Client, name: str, server: Server, workload: Workload) -> Run:
    queue, series = client.queue(name), Series(_MESSAGES, workload.size)
    account = _Timed(series)
    with queue.consume(account, concurrency=workload.concurrency, prefetch=workload.prefetch) as consumer:
        for number in range(series.count):
            if number == _BEFORE_THE_KILL:
                server.leader().kill()
            queue.publish(series.body(number, steady_time()))
            time.sleep(_BETWEEN_MESSAGES)
        account.wait(consumer)
        queue.publish(series.marker)
        account.marked.wait(accounting.PATIENCE)
    pause = max((later - earlier for earlier, later in itertools.pairwise(account.advances)), default=0)
    return as_run({"seconds": round(pause, 2)}, account)
