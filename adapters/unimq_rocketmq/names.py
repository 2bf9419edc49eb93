"""The names of unimq's topics and groups on RocketMQ. They are a stored format.

RocketMQ allows no dot, so `|` stands for it. No name of a user's holds `|` or `%`.
"""

import hashlib
import re
from functools import lru_cache

from unimq.port import Address

BROADCAST_GROUP = "unimq%broadcast"
ORDER_GROUP = "unimq%order"
LOCK_GROUP = "unimq%lock"
#: The broker's own log of delayed messages.
TIMERS = "rmq_sys_wheel_timer"
_LONGEST = 120
_BROKERS = re.compile(
    r"TBW102|BenchmarkTest|SELF_TEST_TOPIC|OFFSET_MOVED_EVENT|SCHEDULE_TOPIC_XXXX|CHECKPOINT_TOPIC"
    r"|TRANS_CHECK_MAX_TIME_TOPIC|DefaultCluster(_REPLY_TOPIC)?|RMQ_SYS_.*|rmq_sys_.*"
)


def _own(role: str, address: Address) -> str:
    name = f"unimq%{role}%{address.path}".replace("/", "%").replace(".", "|")
    if len(name) <= _LONGEST:
        return name
    return f"{name[: _LONGEST - 34]}%%{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def shared_topic(address: Address) -> str:
    """Where a topic's messages are, for every group and for other clients."""
    if _BROKERS.fullmatch(address.name):
        return _own("topic", Address("topic", address.name))
    return address.name.replace(".", "|")


@lru_cache(1024)
def target(address: Address) -> str:
    """Where a message for this address alone is sent."""
    if address.dead:
        return _own("dead", address)
    if address.kind in ("queue", "group"):
        return _own("queue" if address.kind == "queue" else "retry", address)
    return shared_topic(address)


def source_of(topic: str) -> Address | None:
    """The queue or group whose dead letters are in this topic, unless its name was cut short."""
    if not topic.startswith("unimq%dead%") or "%%" in topic:
        return None
    name, _, group = topic.removeprefix("unimq%dead%").replace("|", ".").partition("%")
    return Address("group" if group else "queue", name, group)


def sources(address: Address) -> list[str]:
    """Where this address's messages are read from."""
    if address.kind == "group" and not address.dead:
        return [shared_topic(address), target(address)]
    return [target(address)]


def consumer_group(address: Address) -> str:
    return _own("group", address)


def note_group(address: Address) -> str:
    """The source's own, unless its `note_topic` would then be another group's `lapsed_topic`."""
    group = consumer_group(address)
    collides = address.kind == "group" and group.endswith(f"_{shared_topic(address)}")
    return _own("note", address) if collides else group


def note_topic(address: Address) -> str:
    """A group's classic retry topic. POP does not use it, and any user of the group can create it."""
    return f"%RETRY%{note_group(address)}"


def lapsed_topic(group: str, topic: str) -> str:
    """Where the broker puts a message whose lease has run out."""
    return f"%RETRY%{group}_{topic}"
