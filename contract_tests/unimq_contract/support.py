"""Small things that many contract tests need."""

import unimq
from unimq.testing.inbox import Inbox, eventually

__all__ = [
    "AT_ONCE",
    "NEVER",
    "Inbox",
    "bury",
    "dead",
    "eventually",
    "fail",
    "listen",
    "until_marker",
    "with_option",
]

#: The default six retries, with no waiting.
AT_ONCE = unimq.Retry(delay=0)
NEVER = unimq.Retry(times=0)


def fail(message):
    raise ValueError("no good")


def listen(source, handler=None, **options):
    inbox = Inbox(handler)
    inbox.consumer = source.consume(inbox, **options)
    return inbox


def until_marker(inbox, target, **options):
    """The texts that were handled before a marker sent now. What was sent earlier has then had its turn."""
    # Twice, because an unordered source may put the first ahead of what is delivered together with it.
    for _ in range(2):
        id = target.publish("marker", **options)
        inbox.wait_for(lambda message, id=id: message.id == id)
    return [text for text in inbox.texts if text != "marker"]


def dead(source, count=1):
    """The source's dead letters, once there are that many."""
    letters, received = source.dead_letters, []
    try:
        eventually(lambda: letters.depth() >= count, timeout=90)
        return letters.peek(max(count, 100))
    except unimq.Unsupported:
        # Every adapter can do this. They stay unsettled, so a test that looks twice needs the others.
        eventually(lambda: received.extend(letters.receive(100)) or len(received) >= count, timeout=90)
        return received


def bury(source, target, items):
    """Make dead letters of these."""
    ids, inbox = target.publish_many(items), Inbox(fail)
    with source.consume(inbox, retry=NEVER, prefetch=500):
        eventually(lambda: len(inbox.failures) >= len(ids), timeout=120)
    return ids


def with_option(url, option):
    return f"{url}{'&' if '?' in url else '?'}{option}"
