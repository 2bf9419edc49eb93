"""Ten times the backlog drains at the same rate, in the same memory. Each is drained by a fresh process.

python benchmarks/backlog.py [BROKER...]
"""

import itertools
import statistics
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
            # Two warm the broker up. The other small ones surround the large, as the machine's speed drifts.
            counts = (*[50_000] * 4, 500_000, *[50_000] * 2)
            drains = [apart(fill, url, count) or apart(draining, url, count) for count in counts]
            large = drains.pop(4)
            small = map(statistics.median, zip(*drains[2:], strict=True))
            peaks, rates = zip(small, large, strict=True)
            compare(broker, "memory draining 50,000 and 500,000", *peaks)
            compare(broker, "rate draining 50,000 and 500,000", *rates, unit="a second")


if __name__ == "__main__":
    main(sys.argv[1:] or BROKERS)
