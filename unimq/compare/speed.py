"""One round of the works that are measured in messages a second."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import unimq
from unimq.compare import accounting
from unimq.compare.accounting import Account, Series, Stopwatch, as_run
from unimq.compare.results import Run, Workload

_GROUPS = 3
#: These works are slower, so they get that share of the messages.
_SINGLES_SHARE, _FANOUT_SHARE = 10, 4


def one_round(
    plain: unimq.Client, deduped: unimq.Client, name: str, workload: Workload
) -> Iterator[tuple[str, Run]]:
    queue = plain.queue(name)
    series = Series(max(1, workload.count // _SINGLES_SHARE), workload.size)
    with Stopwatch(series.count) as publishing:
        _publish_singly(queue, series, workload.concurrency)
    yield "single publish", as_run(publishing.figures, drain(queue, series, workload))

    for client, suffix in ((plain, ""), (deduped, " with dedup")):
        queue, series = client.queue(name), Series(workload.count, workload.size)
        with Stopwatch(series.count) as publishing:
            queue.publish_many(series)
        account = drain(queue, series, workload)
        # Only consumers dedup, so publishing is reported once.
        if client is plain:
            yield "bulk publish", as_run(publishing.figures, account)
        yield f"consume{suffix}", as_run(account.watch.figures, account)

    for client, suffix in ((plain, ""), (deduped, " with dedup")):
        yield f"fanout to {_GROUPS} groups{suffix}", _fanout(client.topic(name), workload)


def _publish_singly(queue: unimq.Queue, series: Series, threads: int) -> None:
    bodies = iter(series)
    with ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(lambda _: all(map(queue.publish, bodies)), range(threads)))
        finally:
            # After Ctrl-C or a failure, this leaves the threads nothing to go on with.
            all(bodies)


class Draining(Account):
    """Timed from the first message to the last, so that connecting is left out."""

    def __init__(self, series: Series) -> None:
        super().__init__(series)
        self.watch = Stopwatch(max(1, series.count - 1))
        self._count = series.count

    def arrived(self, due: float) -> None:
        if self.missing == self._count:
            self.watch.start()
        if self.missing == 1:
            self.watch.stop()


def drain(queue: unimq.Queue, series: Series, workload: Workload) -> Draining:
    account = Draining(series)
    with _consume(queue, account, workload) as consumer:
        account.wait(consumer)
        queue.publish(series.marker)
        account.marked.wait(accounting.PATIENCE)
    return account


def _fanout(topic: unimq.Topic, workload: Workload) -> Run:
    """A message counts once, when every group has it."""
    series = Series(max(1, workload.count // _FANOUT_SHARE), workload.size)
    accounts = [Account(series) for _ in range(_GROUPS)]
    with ExitStack() as stack:
        consumers = {
            account: stack.enter_context(_consume(topic.group(f"g{number}"), account, workload))
            for number, account in enumerate(accounts)
        }
        with Stopwatch(series.count) as watch:
            topic.publish_many(series)
            for account, consumer in consumers.items():
                account.wait(consumer)
        topic.publish(series.marker)
        for account in accounts:
            account.marked.wait(accounting.PATIENCE)
    return as_run(watch.figures, *accounts)


def _consume(source: unimq.Queue | unimq.Group, account: Account, workload: Workload) -> unimq.Consumer:
    return source.consume(account, concurrency=workload.concurrency, prefetch=workload.prefetch)
