"""`delay` holds a message back. Past its `ttl` it becomes a dead letter, and is never handled."""

import logging
from datetime import timedelta

import unimq

# Hides the report of the expiry below.
logging.getLogger("unimq").setLevel(logging.CRITICAL)

with unimq.connect() as mq:
    reminders = mq.queue("example.reminders")
    reminders.publish("in a second", delay=timedelta(seconds=1))
    reminders.publish("too late to matter", delay=60, ttl=0.5)
    reminders.publish("at once")

    for _ in range(2):
        for message in reminders.receive(timeout=30):
            print("handled:", message.text)
            message.ack()

    # Expiry is noticed by whoever reads the queue.
    with reminders.consume(lambda message: print("handled:", message.text)):
        for letter in reminders.dead_letters.receive(timeout=30):
            print(f"{letter.reason}: {letter.text}")
            letter.ack()
