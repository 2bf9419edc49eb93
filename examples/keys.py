"""Routing by key: `*` is exactly one word, and `#` is zero or more."""

from queue import SimpleQueue

import unimq

seen: SimpleQueue[str] = SimpleQueue()

with unimq.connect() as mq:
    events = mq.topic("example.events")
    for name, pattern in {"exact": "user.eu.created", "created": "*.*.created", "users": "user.#"}.items():
        events.group(name, keys=[pattern]).consume(
            lambda message, pattern=pattern: seen.put(f"{pattern} matched {message.key}")
        )

    for key in ("invoice.paid", "user.eu.created", "shop.us.created", "user.deleted"):
        events.publish(b"", key=key)

    for line in sorted(seen.get(timeout=30) for _ in range(5)):
        print(line)
