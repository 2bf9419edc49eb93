"""Ten times the backlog drains at the same rate, in the same memory. Each is drained by a fresh process.

python benchmarks/backlog.py [BROKER...]
"""

import itertools
import sys

from measuring import BODY, BROKERS, apart, compare, drain, heading, peak_megabytes

import unimq
from unimq.testing import start


def fill(url, count):
    with unimq.connect(url, dedup="") as mq:
        mq.queue("backlog").publish_many(itertools.repeat(BODY, count))


def draining(url, count):
    with unimq.connect(url, dedup="") as mq:
        watches = []
        peak = peak_megabytes(lambda: watches.append(drain(mq.queue("backlog"), count)))
    return peak, watches[0].rate


def main(brokers):
    heading("Broker", "Measure", "Result")
    for broker in brokers:
        with start(broker) as server:
            url = server.url
            # The first only warms the broker up.
            counts = (50_000, 50_000, 500_000)
            drains = [apart(fill, url, count) or apart(draining, url, count) for count in counts]
            peaks, rates = zip(*drains[1:], strict=True)
            compare(broker, "memory draining 50,000 and 500,000", *peaks)
            compare(broker, "rate draining 50,000 and 500,000", *rates, unit="a second")


if __name__ == "__main__":
    main(sys.argv[1:] or BROKERS)
