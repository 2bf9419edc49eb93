"""unimq.aio beside FastStream on RabbitMQ: 1 KiB, persistent, confirmed, a quorum queue, prefetch 256.

Both publish from 256 tasks that each await one confirmation at a time, and acknowledge after the handler.

python benchmarks/beside_faststream.py
"""

import asyncio
import statistics

from faststream import AckPolicy
from faststream.rabbit import Channel, RabbitBroker, RabbitQueue
from measuring import BODY, PREFETCH, Stopwatch, heading, row, with_range

import unimq.aio
from unimq.testing import start

TASKS, EACH, ROUNDS = 256, 40, 9
COUNT = TASKS * EACH


async def publish_from_tasks(publish):
    async def task():
        for _ in range(EACH):
            await publish()

    with Stopwatch(COUNT) as watch:
        await asyncio.gather(*(task() for _ in range(TASKS)))
    return watch


def countdown():
    left, done = iter(range(COUNT - 1, -1, -1)), asyncio.Event()

    async def handler(body):
        if not next(left):
            done.set()

    return handler, done


async def with_unimq(url):
    async with unimq.aio.connect(url, dedup="") as mq:
        queue, (handler, done) = mq.queue("both"), countdown()
        await queue.depth()
        publishing = await publish_from_tasks(lambda: queue.publish(BODY))
        with Stopwatch(COUNT) as consuming:
            await queue.consume(handler, concurrency=PREFETCH, prefetch=PREFETCH)
            await done.wait()
    return {("unimq", "publish"): publishing, ("unimq", "consume"): consuming}


async def with_faststream(url):
    broker, (handler, done) = RabbitBroker(url, logger=None), countdown()
    queue = RabbitQueue("both", declare=False)
    broker.subscriber(queue, channel=Channel(prefetch_count=PREFETCH), ack_policy=AckPolicy.NACK_ON_ERROR)(
        handler
    )
    await broker.connect()
    publishing = await publish_from_tasks(lambda: broker.publish(BODY, "both", persist=True))
    with Stopwatch(COUNT) as consuming:
        await broker.start()
        await done.wait()
    await broker.stop()
    return {("FastStream", "publish"): publishing, ("FastStream", "consume"): consuming}


def main():
    with start("rabbitmq") as server:
        rounds = [
            asyncio.run(with_unimq(server.url)) | asyncio.run(with_faststream(server.url))
            for _ in range(1 + ROUNDS)
        ]
    heading("Work", "unimq.aio, a second", "FastStream, a second", "Ratio")
    for work in ("publish", "consume"):
        ours, theirs = (
            # The first round only warms the server up.
            [each[name, work].rate for each in rounds[1:]]
            for name in ("unimq", "FastStream")
        )
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        rates = (f"{statistics.median(side):,.0f}" for side in (ours, theirs))
        row(work, *rates, with_range(ratios, ".1f"))


if __name__ == "__main__":
    main()
