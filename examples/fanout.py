"""Fanout: every group gets every message, and the members of one group share them."""

from queue import SimpleQueue

import unimq

seen: SimpleQueue[str] = SimpleQueue()

with unimq.connect() as mq:
    orders = mq.topic("example.orders")
    orders.group("billing").consume(lambda message: seen.put(f"billing got {message.text}"))
    for _ in range(2):
        orders.group("shipping").consume(lambda message: seen.put(f"shipping got {message.text}"))

    orders.publish_many(["order 1", "order 2"])

    for line in sorted(seen.get(timeout=30) for _ in range(4)):
        print(line)
