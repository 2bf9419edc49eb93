"""Publish and consume rates per broker: 1 KiB, persistent, confirmed, prefetch 256.

python benchmarks/rates.py [BROKER...]
"""

import statistics
import sys
import threading
import time

import unimq
from unimq.testing import start

BODY = bytes(1024)
BULK, SINGLES, ROUNDS = 20_000, 1000, 3


def measure(count, work):
    """Messages a second, and this process's CPU microseconds per message."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return count / (time.perf_counter() - wall), (time.process_time() - cpu) / count * 1e6


def drain(queue, count):
    left, done = iter(range(count - 1, -1, -1)), threading.Event()
    with queue.consume(lambda _: next(left) or done.set(), prefetch=256):
        assert done.wait(300), "messages are missing"


def one_round(plain, deduped):
    return {
        "publish one at a time": measure(SINGLES, lambda: [plain.publish(BODY) for _ in range(SINGLES)]),
        "publish in bulk": measure(
            2 * BULK, lambda: [queue.publish_many([BODY] * BULK) for queue in (plain, deduped)]
        ),
        "consume": measure(BULK + SINGLES, lambda: drain(plain, BULK + SINGLES)),
        "consume with dedup": measure(BULK, lambda: drain(deduped, BULK)),
    }


def main(brokers):
    print("| Broker | Work | Messages a second | Client CPU, µs a message |\n|---|---|--:|--:|")
    for broker in brokers:
        with (
            start(broker) as server,
            start("redis") as redis,
            unimq.connect(server.url, dedup="") as plain,
            unimq.connect(server.url, dedup=redis.url) as deduped,
        ):
            # The first round warms the server up.
            rounds = [one_round(plain.queue("plain"), deduped.queue("deduped")) for _ in range(1 + ROUNDS)][
                1:
            ]
        for work in rounds[0]:
            rate, cpu = (
                statistics.median(figures) for figures in zip(*(r[work] for r in rounds), strict=True)
            )
            print(f"| {broker} | {work} | {rate:,.0f} | {cpu:.0f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["rabbitmq", "activemq", "rocketmq"])
