"""Broadcast: every running instance gets its own copy, and nothing is kept for one that is not running."""

import unimq

with unimq.connect() as first, unimq.connect() as second:
    settings = first.topic("example.settings")
    settings.publish("nobody is listening yet")

    instances = {
        "first": first.topic("example.settings").broadcast(),
        "second": second.topic("example.settings").broadcast(),
    }
    settings.publish("clear your cache")

    for name, broadcast in instances.items():
        for message in broadcast.receive(timeout=30):
            print(f"{name} got: {message.text}")
            message.ack()
