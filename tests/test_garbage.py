"""What a message needs is freed with it, and does not wait for the garbage collector."""

import asyncio
import gc

import unimq.aio
from unimq.outbox import Parcel


def parcels():
    return sum(type(found) is Parcel for found in gc.get_objects())


def test_an_asyncio_publish_leaves_no_cycle():
    async def publish():
        async with unimq.aio.connect("memory://garbage", dedup="") as mq:
            for _ in range(100):
                await mq.queue("jobs").publish(b"")

    gc.disable()
    try:
        before = parcels()
        asyncio.run(publish())
        assert parcels() <= before
    finally:
        gc.enable()
