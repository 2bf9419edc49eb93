"""Publish and consume rates per broker: 1 KiB, persistent, confirmed, prefetch 256.

python benchmarks/rates.py [BROKER...]
"""

import sys

from measuring import BODY, BROKERS, drain, heading, measure, medians, row

import unimq
from unimq.testing import start

BULK, SINGLES, ROUNDS = 20_000, 1000, 3


def one_round(plain, deduped):
    deduped.publish_many([BODY] * (BULK // 2))
    return {
        "publish one at a time": measure(SINGLES, lambda: [plain.publish(BODY) for _ in range(SINGLES)]),
        "publish in bulk": measure(BULK, lambda: plain.publish_many([BODY] * BULK)),
        "consume": measure(BULK + SINGLES, lambda: drain(plain, BULK + SINGLES)),
        "consume with Redis dedup": measure(BULK // 2, lambda: drain(deduped, BULK // 2)),
    }


def main(brokers):
    heading("Broker", "Work", "Messages a second", "Client CPU, µs a message")
    for broker in brokers:
        with (
            start(broker) as server,
            start("redis") as redis,
            unimq.connect(server.url, dedup="") as plain,
            unimq.connect(server.url, dedup=redis.url) as deduped,
        ):
            rounds = [one_round(plain.queue("plain"), deduped.queue("deduped")) for _ in range(1 + ROUNDS)]
        for work, (rate, cpu) in medians(rounds).items():
            row(broker, work, f"{rate:,.0f}", f"{cpu:.0f}")


if __name__ == "__main__":
    main(sys.argv[1:] or BROKERS)
