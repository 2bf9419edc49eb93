"""The names of unimq's destinations on ActiveMQ. They are a stored format."""

import re

from unimq.port import Address

#: How long each wait queue holds a message at a time, in seconds.
WAITS = tuple(1 << 3 * power for power in range(7))
#: A delay reaches the adapter a moment short of its round number.
_TOLERATED_LATENESS_MS = 100

PROBE_QUEUE = "/queue/unimq.probe:scheduler"
PROBE_TOPIC = "/topic/VirtualTopic.unimq:probe"
PROBE_GROUP = "/queue/Consumer.unimq:probe.VirtualTopic.unimq:probe"
ALL_NOTES = "/queue/unimq.note:.*"
#: A topic that nobody reads.
DISCARD = "/topic/unimq.discard"
#: No queue's name starts with this.
NOWHERE = "unimq.nowhere:"


def _word(name: str) -> str:
    return name.replace(".", "~")


def _words(name: str) -> str:
    """The broker drops empty words, so `a..b` would be `a.b`."""
    return _word(name) if "" in name.split(".") else name


def destination(address: Address) -> str:
    if address.dead:
        return _own("dead", address)
    if address.kind == "queue":
        looks_like_group = re.match(r"Consumer\.[^.]+\.VirtualTopic\.", address.name)
        return f"/queue/{_word(address.name) if looks_like_group else _words(address.name)}"
    if address.kind == "group":
        return f"/queue/Consumer.{_word(address.group)}.VirtualTopic.{_words(address.name)}"
    return f"/topic/VirtualTopic.{_words(address.name)}"


def bare(destination: str) -> str:
    """As the broker's own tools show it."""
    return destination.split("/", 2)[2]


def shows(existing: set[str], address: Address) -> bool:
    """Whether one of these destinations belongs to the address. A restart keeps only a topic's groups."""
    own = destination(address.source)
    if address.kind in ("queue", "group"):
        waits = (wait_queue(address, wait) for wait in WAITS)
        return not existing.isdisjoint([own, destination(address.dead_letters), *waits])
    group = re.compile(rf"/queue/Consumer\.[^.]+\.{re.escape(bare(own))}")
    return own in existing or any(map(group.fullmatch, existing))


def wait_queue(address: Address, wait: int) -> str:
    return _own(f"wait.{wait}", address)


def tally_queue(address: Address) -> str:
    return _own("tally", address)


def note_queue(address: Address) -> str:
    """The source is a word of its own, so that one pattern finds all notes."""
    return ALL_NOTES.replace("*", _word(address.path))


def _own(role: str, address: Address) -> str:
    return f"/queue/unimq.{role}:{_word(address.path)}"


def wait_for(remaining_ms: int) -> int:
    """The longest wait that is not late. The shortest ends early for a message that is due."""
    return max(wait for wait in WAITS if wait == 1 or wait * 1000 <= remaining_ms + _TOLERATED_LATENESS_MS)
