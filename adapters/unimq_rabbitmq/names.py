"""The names of unimq's objects on RabbitMQ. They are a stored format."""

from unimq.port import Address
from unimq.record import new_id

#: Each wait queue's TTL in milliseconds, up to about 24 days.
WAITS = tuple(125 << power for power in range(25))
_TOLERATED_LATENESS_MS = 250


def exchange(address: Address) -> str:
    reserved = address.name.startswith("amq.") and address.name != "amq.topic"
    return f"unimq.topic:{address.name}" if reserved else address.name


def queue(address: Address) -> str:
    if address.dead:
        return f"unimq.dead:{address.path}"
    return f"unimq.queue:{address.path}" if address.path.startswith("amq.") else address.path


def wait_queue(address: Address, wait_ms: int) -> str:
    return f"unimq.wait.{wait_ms}:{address.path}"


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


def wait_for(remaining_ms: int) -> int:
    """The longest wait that is not late. The core sends a message back for what remains."""
    covering = next((wait for wait in WAITS if wait >= remaining_ms), None)
    if covering and covering - remaining_ms <= _TOLERATED_LATENESS_MS:
        return covering
    return max(wait for wait in WAITS if wait <= remaining_ms)
