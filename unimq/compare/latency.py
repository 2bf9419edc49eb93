"""Latency at a fixed rate, from this process to a consumer in another."""

import math
import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import unimq
from unimq.compare import accounting
from unimq.compare.accounting import Account, Series, as_run
from unimq.compare.results import Run, Workload
from unimq.port import steady_time


class _Timed(Account):
    def __init__(self, series: Series) -> None:
        super().__init__(series)
        self.delays: list[float] = []

    def arrived(self, due: float) -> None:
        # The monotonic clock is the machine's, so two processes can compare readings.
        self.delays.append(steady_time() - due)


def at_fixed_rate(send: Callable[[bytes], object], series: Series, rate: float) -> None:
    """Each body holds its scheduled time, so a sender that falls behind adds to the latency."""
    began = steady_time()
    for number in range(series.count):
        due = began + number / rate
        if (early := due - steady_time()) > 0:
            time.sleep(early)
        send(series.body(number, due))


def percentiles(delays: Sequence[float]) -> dict[str, float]:
    """By nearest rank, in milliseconds."""
    ranked = sorted(delays)
    return {
        name: round(ranked[math.ceil(len(ranked) * thousandths / 1000) - 1] * 1000, 3)
        for name, thousandths in (("p50_ms", 500), ("p99_ms", 990), ("p99.9_ms", 999))
        if ranked
    }


def measure(client: unimq.Client, url: str, name: str, workload: Workload) -> Run:
    queue = client.queue(name)
    series = Series(max(1, round(workload.rate * workload.latency_seconds)), workload.size)
    unconfirmed: deque[Future[str]] = deque()

    def send(body: bytes) -> None:
        unconfirmed.append(queue.submit(body))
        while unconfirmed and unconfirmed[0].done():
            unconfirmed.popleft().result()

    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    consumer = context.Process(target=_consume, args=(other_end, url, name, series, workload), daemon=True)
    consumer.start()
    other_end.close()
    try:
        # The first marker shows that the whole path is open before the clock starts.
        queue.publish(series.marker)
        _answer(pipe)
        at_fixed_rate(send, series, workload.rate)
        for future in unconfirmed:
            future.result()
        run: Run = _answer(pipe)
        return run
    finally:
        consumer.kill()
        consumer.join()
        pipe.close()


def _answer(pipe: Connection) -> Any:
    try:
        answer = pipe.recv()
    except EOFError:
        raise unimq.Unavailable("the consumer's process died") from None
    if isinstance(answer, unimq.Error):
        raise answer
    return answer


def _consume(pipe: Connection, url: str, name: str, series: Series, workload: Workload) -> None:
    # Ctrl-C reaches the parent too, which ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    account = _Timed(series)
    try:
        with unimq.connect(url, dedup="") as client:
            queue = client.queue(name)
            consumer = queue.consume(account, concurrency=workload.concurrency, prefetch=workload.prefetch)
            if not account.marked.wait(accounting.PATIENCE):
                raise unimq.Unavailable("a message did not reach the consumer's process")
            account.marked.clear()
            pipe.send(None)
            account.wait(consumer)
            queue.publish(series.marker)
            account.marked.wait(accounting.PATIENCE)
    except unimq.Error as error:
        pipe.send(error)
    else:
        pipe.send(as_run(percentiles(account.delays), account))
