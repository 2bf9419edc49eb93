"""Dead letters: look at them, replay one after a fix, and compensate for one that can never work."""

import logging
import time
from queue import SimpleQueue

import unimq

# Hides the reports of the failures below.
logging.getLogger("unimq").setLevel(logging.CRITICAL)
seen: SimpleQueue[str] = SimpleQueue()
stock = {"lamp": 0}


def ship(message: unimq.Message) -> None:
    if message.text not in stock:
        raise unimq.Reject("discontinued")
    if not stock[message.text]:
        raise LookupError("out of stock")
    seen.put(f"shipped the {message.text}")


def refund(letter: unimq.DeadLetter) -> None:
    seen.put(f"refunded the {letter.text}")


with unimq.connect() as mq:
    shipments = mq.queue("example.shipments")
    shipments.consume(ship, retry=unimq.Retry(times=1, delay=0.1))
    lamp, _ = shipments.publish_many(["lamp", "sofa"])

    while len(letters := shipments.dead_letters.peek()) < 2:
        time.sleep(0.1)
    for letter in sorted(letters, key=lambda letter: letter.text):
        print(f"{letter.text}: {letter.reason} at attempt {letter.attempt} ({letter.error})")

    stock["lamp"] = 1
    shipments.dead_letters.replay([lamp])
    print(seen.get(timeout=30))

    shipments.dead_letters.consume(refund)
    print(seen.get(timeout=30))
