"""The names of unimq's objects on RabbitMQ. They are a stored format."""

from typing import NamedTuple

from unimq.port import Address
from unimq.record import new_id

#: Each hop queue's TTL in milliseconds, up to about 24 days.
WAITS = tuple(125 << power for power in range(25))
#: How long a message stays in each park queue before it may be parked again, up to about 6 days.
PARKS = tuple(250 << 3 * power for power in range(8))
#: What a park queue holds.
RETRY, SPARE = "retry", "spare"
_TOLERATED_LATENESS_MS = 250
ALL_DROPPED = "unimq.dropped"
#: A queue that never exists.
NOWHERE = "unimq.nowhere:"
#: Starts the name of each header that says where a delayed message goes after one hop.
AFTER = "unimq_after_"
#: The header that a delayed message shares with its spare and its receipt.
TOKEN = f"{AFTER}token"
#: The header with the time at which a message entered its park queue.
PARKED_AT = f"{AFTER}parked"
#: The header with the groups that `unimq move` has taken a topic's delayed message for.
TAKEN_BY = "unimq_taken_by"


class WayOut(NamedTuple):
    """The exchanges and queues between a topic's exit queue and its own exchange."""

    due: str
    gate: str
    detour: str
    release: str
    forward: str
    sink: str


def exchange(address: Address) -> str:
    reserved = address.name.startswith("amq.") and address.name != "amq.topic"
    return f"unimq.topic:{address.name}" if reserved else address.name


def queue(address: Address) -> str:
    if address.dead:
        return f"unimq.dead:{address.path}"
    return f"unimq.queue:{address.path}" if address.path.startswith("amq.") else address.path


def broadcast_queue(address: Address) -> str:
    return f"unimq.broadcast:{address.name}/{new_id()}"


def waiter(address: Address) -> str:
    """A topic and a queue can have the same name."""
    return f"{address.name}/" if address.kind == "topic" else address.path


def wait_queue(address: Address, wait_ms: int) -> str:
    """Only formats 1 and 2 put messages there."""
    return f"unimq.wait.{wait_ms}:{waiter(address)}"


def hop(address: Address, wait_ms: int) -> str:
    """A queue, and the exchange after it. Hop 0 is only the exchange to publish to."""
    return f"unimq.hop.{wait_ms}:{waiter(address)}"


def timed_queues(address: Address) -> list[str]:
    """All that a message can wait in under a TTL, in the order in which it would pass them."""
    kinds = [wait_queue] if address.kind == "group" else [hop, wait_queue]
    return [kind(address, wait) for wait in reversed(WAITS) for kind in kinds]


def exit_queue(address: Address) -> str:
    return f"unimq.exit:{waiter(address)}"


def receipt_queue(address: Address) -> str:
    return f"unimq.receipts:{waiter(address)}"


def park_queues(address: Address, kind: str) -> dict[int, str]:
    """By length of stay, shortest first. Nobody retries a topic, or delays a message for one group."""
    if (address.kind, kind) in (("topic", RETRY), ("group", SPARE)):
        return {}
    return {park: f"unimq.{kind}.{park}:{waiter(address)}" for park in PARKS}


def keeper_queue(address: Address) -> str:
    return f"unimq.keeper:{waiter(address)}"


def way_out(topic: Address) -> WayOut:
    """These sort after the topic, because a broker that starts restores bindings in the order of names."""
    return WayOut(
        *(max(f"unimq.{role}:{waiter(topic)}", f"{exchange(topic)}/unimq:{role}") for role in WayOut._fields)
    )


def lock(address: Address) -> str:
    """For a topic's delayed messages, or a source's dead letters."""
    return f"unimq.lock:{waiter(address)}"


def dropped_exchange(address: Address) -> str:
    return f"unimq.dropped:{address.path}"


def dropped_queue(address: Address) -> str:
    return f"unimq.dropped:{queue(address)}"


def tally_queue(token: str) -> str:
    return f"unimq.tally:{token}"


def note_queue(address: Address) -> str:
    return f"unimq.note:{address.path}"


def peek_token(address: Address) -> str:
    """Names the tally of how deep anyone has looked into its dead letters."""
    return f"peek:{address.path}"


def scratch_queue(name: str) -> str:
    """Never the same twice: declaring a queue that another client is deleting ends the connection."""
    return f"unimq.scratch.{new_id()[:8]}:{name}"


def scratch_exchange(name: str) -> str:
    """Always the same, so that one which a kill has left is deleted next time."""
    return f"unimq.scratch:{name}"


def park_for(remaining_ms: int) -> int:
    """The longest stay that is not late, or else the shortest."""
    return max((park for park in PARKS if park <= remaining_ms), default=PARKS[0])


def waits_for(remaining_ms: int) -> list[int]:
    """The fewest different waits, longest first, whose sum is not early and barely late."""
    unit = WAITS[0]
    remaining_ms = min(remaining_ms, sum(WAITS) - _TOLERATED_LATENESS_MS)
    sums = range(-(-remaining_ms // unit), (remaining_ms + _TOLERATED_LATENESS_MS) // unit + 1)
    units = min(sums, key=int.bit_count)
    return [wait for wait in reversed(WAITS) if units & wait // unit]
