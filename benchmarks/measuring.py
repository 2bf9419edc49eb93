"""What the benchmarks share."""

import multiprocessing
import statistics
import threading

import psutil

from unimq.compare.accounting import Stopwatch

BODY = bytes(1024)
PREFETCH = 256
BROKERS = ["rabbitmq", "activemq", "rocketmq"]


class Countdown:
    """A handler that times `count` messages from the first to the last, so that connecting is left out."""

    def __init__(self, count):
        self.count = self.left = count
        self.watch = Stopwatch(count - 1)
        self.done = threading.Event()

    def __call__(self, body):
        if self.left == self.count:
            self.watch.start()
        self.left -= 1
        if not self.left:
            self.watch.stop()
            self.done.set()

    def wait(self):
        assert self.done.wait(600), "messages are missing"
        return self.watch


def measure(count, work):
    with Stopwatch(count) as watch:
        work()
    return watch


def drain(queue, count):
    with queue.consume(countdown := Countdown(count), prefetch=PREFETCH):
        return countdown.wait()


def apart(work, *args):
    """In a fresh process."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, args)


def peak_megabytes(work):
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append(psutil.Process().memory_info().rss / 1e6)

    threading.Thread(target=sample).start()
    try:
        work()
    finally:
        done.set()
    return max(samples)


def with_range(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare(broker, what, first, second, unit="MB"):
    row(broker, what, f"{first:,.0f}, then {second:,.0f} {unit} ({second / first - 1:+.0%})")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")
