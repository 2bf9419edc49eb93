"""What the benchmarks share."""

import statistics
import threading
import time

BODY = bytes(1024)
PREFETCH = 256
BROKERS = ["rabbitmq", "activemq", "rocketmq"]


class Stopwatch:
    """After its block: `rate` in messages a second, and `cpu`, this process's microseconds a message."""

    def __init__(self, count):
        self._count = count

    def __enter__(self):
        self._wall, self._cpu = time.perf_counter(), time.process_time()
        return self

    def __exit__(self, *_):
        self.rate = self._count / (time.perf_counter() - self._wall)
        self.cpu = (time.process_time() - self._cpu) / self._count * 1e6


def measure(count, work):
    with Stopwatch(count) as watch:
        work()
    return watch


def drain(queue, count):
    left, done = iter(range(count - 1, -1, -1)), threading.Event()

    def handler(message):
        if not next(left):
            done.set()

    with queue.consume(handler, prefetch=PREFETCH):
        assert done.wait(600), "messages are missing"


def medians(rounds):
    """For each work in the rounds, its median rate and CPU. The first round only warms the server up."""
    return {
        work: [statistics.median(getattr(r[work], figure) for r in rounds[1:]) for figure in ("rate", "cpu")]
        for work in rounds[0]
    }


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")
