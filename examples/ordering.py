"""Ordering: one order's steps are handled in turn, even through a retry. Other orders do not wait."""

import logging
from queue import SimpleQueue

import unimq

# Hides the warning about the failure below.
logging.getLogger("unimq").setLevel(logging.ERROR)
seen: SimpleQueue[unimq.Message] = SimpleQueue()


def apply_step(message: unimq.Message) -> None:
    if (message.order_key, message.text, message.attempt) == ("order-1", "paid", 1):
        raise TimeoutError("the bank did not answer")
    seen.put(message)


with unimq.connect() as mq:
    steps = mq.queue("example.steps", ordered=True)
    steps.consume(apply_step, concurrency=4, retry=unimq.Retry(delay=0.2))

    for step in ("created", "paid", "shipped"):
        for order in ("order-1", "order-2"):
            steps.publish(step, order_key=order)

    handled = [seen.get(timeout=30) for _ in range(6)]
    for order in ("order-1", "order-2"):
        print(order, *(f"{step.text}({step.attempt})" for step in handled if step.order_key == order))
