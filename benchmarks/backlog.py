"""Ten times the backlog drains at the same rate, in the same memory. Each is drained by a fresh process.

python benchmarks/backlog.py [BROKER...]
"""

import itertools
import statistics
import sys

from measuring import BODY, BROKERS, apart, drain, heading, peak_megabytes, row, with_range

import unimq
from unimq.testing import start

SMALL, LARGE, ROUNDS = 50_000, 500_000, 3


def fill(url, count):
    with unimq.connect(url, dedup="") as mq:
        mq.queue("backlog").publish_many(itertools.repeat(BODY, count))


def draining(url, count):
    with unimq.connect(url, dedup="") as mq:
        watches = []
        peak = peak_megabytes(lambda: watches.append(drain(mq.queue("backlog"), count)))
    return watches[0].rate, peak


def describe(figures, unit):
    """The machine's speed drifts, so each large drain is set against the two small ones on either side."""
    larges = figures[2::3]
    smalls = [
        statistics.median(figures[at - 2 : at] + figures[at + 1 : at + 3]) for at in range(2, 3 * ROUNDS, 3)
    ]
    changes = [large / small - 1 for small, large in zip(smalls, larges, strict=True)]
    return (
        f"{statistics.median(smalls):,.0f}, then {statistics.median(larges):,.0f} {unit}",
        with_range(changes, "+.0%"),
    )


def main(brokers):
    heading("Broker", f"Draining {SMALL:,}, then {LARGE:,}", "Change", "Peak memory", "Change")
    for broker in brokers:
        with start(broker) as server:
            warm_up = [SMALL] * 2
            counts = [*warm_up, *[SMALL, SMALL, LARGE] * ROUNDS, SMALL, SMALL]
            drains = [
                apart(fill, server.url, count) or apart(draining, server.url, count) for count in counts
            ]
        rates, peaks = zip(*drains[len(warm_up) :], strict=True)
        row(broker, *describe(rates, "a second"), *describe(peaks, "MB"))


if __name__ == "__main__":
    main(sys.argv[1:] or BROKERS)
