"""A client written in Python, and unimq as one."""

import multiprocessing
import time
import uuid
from contextlib import ExitStack

from measuring import BODY, PREFETCH, Countdown, measure

import unimq
from unimq.compare.accounting import HEAD, Series
from unimq.compare.latency import at_fixed_rate, percentiles


def new_id():
    return uuid.uuid4().hex


class _Delays(Countdown):
    def __init__(self, count, pipe):
        super().__init__(count)
        self.pipe, self.delays = pipe, []

    def __call__(self, body):
        if self.left == self.count:
            self.pipe.send("ready")
        else:
            self.delays.append(time.monotonic() - HEAD.unpack_from(body)[2])
        super().__call__(body)


class Client(ExitStack):
    """A subclass connects in `open`, and writes what it is measured on: `send`, `send_all` or `receive`.

    Sending ends when the broker has confirmed. Receiving acknowledges each message after the handler.
    """

    def __init__(self, url, name):
        super().__init__()
        self.url, self.name = url, name
        self.open()

    def open(self):
        pass

    def single(self, count):
        self.send(BODY)
        return measure(count - 1, lambda: [self.send(BODY) for _ in range(count - 1)])

    def bulk(self, count):
        self.send_all([BODY])
        return measure(count - 1, lambda: self.send_all([BODY] * (count - 1)))

    def consume(self, count):
        self.receive(countdown := Countdown(count))
        return countdown.wait()

    def latency(self, count, rate):
        """p50 in milliseconds, to the same client in another process."""
        context = multiprocessing.get_context("spawn")
        pipe, other_end = context.Pipe()
        consumer = context.Process(target=self._time_arrivals, args=(self.url, self.name, count, other_end))
        consumer.start()
        other_end.close()
        self.send(BODY)
        pipe.recv()
        at_fixed_rate(self.send, Series(count, len(BODY)), rate)
        delays = pipe.recv()
        consumer.join()
        return percentiles(delays)["p50_ms"]

    @classmethod
    def _time_arrivals(cls, url, name, count, pipe):
        with cls(url, name) as client:
            client.receive(timing := _Delays(count + 1, pipe))
        pipe.send(timing.delays)


class Unimq(Client):
    """Without dedup, unless it is given a store."""

    def __init__(self, url, name, dedup=""):
        super().__init__(url, name)
        self.queue = self.enter_context(unimq.connect(url, dedup=dedup)).queue(name)
        self.send, self.send_all = self.queue.publish, self.queue.publish_many

    def receive(self, countdown):
        with self.queue.consume(lambda message: countdown(message.body), prefetch=PREFETCH):
            countdown.wait()
