"""A publisher's second look at the delayed messages that it has put into a queue's wait queues.

If no consumer of that queue is unimq, nobody else moves them on.
"""

from collections.abc import Callable, Iterable, Sized
from contextlib import AbstractContextManager
from functools import partial

from unimq.port import Address, Deadline, Endpoint, Refused, Unavailable
from unimq.record import now_ms
from unimq_activemq import codec, names
from unimq_activemq.session import Session

Aside = Callable[[], AbstractContextManager[Session]]

#: A look can miss a message that the broker has not loaded yet.
_LOOK_ON_MS = 60_000
#: Below that of a consumer, which times them better.
_OPTIONS = {"ack": "client-individual", "activemq.priority": -1, "activemq.prefetchSize": 200}
#: For each broker and user: the first and the last due time of each queue. It outlives a connection.
_watched: dict[tuple[str, str | None], dict[Address, tuple[int, int]]] = {}


def _queues(endpoint: Endpoint) -> dict[Address, tuple[int, int]]:
    return _watched.setdefault((str(endpoint), endpoint.username), {})


def watch(endpoint: Endpoint, address: Address, due: int) -> None:
    queues = _queues(endpoint)
    first, last = queues.get(address, (due, due))
    queues[address] = min(first, due), max(last, due)


def release(session: Session, endpoint: Endpoint, aside: Aside) -> None:
    queues, now = _queues(endpoint), now_ms()
    due = {address: times for address, times in queues.copy().items() if times[0] <= now}
    if due and _look(session, due, aside):
        for address, times in due.items():
            if times[1] + _LOOK_ON_MS < now and queues.get(address) == times:
                queues.pop(address, None)


def _look(session: Session, addresses: Iterable[Address], aside: Aside) -> bool:
    """False if some are left, as on a full broker."""
    arrived: list[tuple[Address, dict[str, str], bytes]] = []
    options = _OPTIONS | {"selector": f"unimq_due <= {now_ms()}"}
    subscriptions = [
        session.subscribe(
            names.wait_queue(address, wait),
            partial(lambda *frame: arrived.append(frame), address),
            options,
        )
        for address in addresses
        for wait in names.WAITS
    ]
    try:
        session.confirm()
        # Briefly, as a publish may be waiting for this connection.
        _await(session, arrived, 0.02)
        if arrived:
            with aside() as sender:
                _send_on(session, sender, arrived)
    except Refused:
        # A user who may only send can do nothing for them.
        return True
    except Unavailable:
        return False
    finally:
        for subscription in subscriptions:
            session.unsubscribe(subscription)
        session.forget(headers["ack"] for _, headers, _ in arrived)
        session.confirm()
    return not arrived


def _send_on(session: Session, sender: Session, arrived: list[tuple[Address, dict[str, str], bytes]]) -> None:
    # The rest waits for the next look, since a send that is cut short may arrive twice.
    enough = Deadline(1)
    while arrived and enough.left:
        for address, stored, body in arrived:
            headers, body = codec.encode(codec.decode(stored, body), sender.id)
            sender.write("SEND", headers | {"destination": names.destination(address)}, body)
        sender.confirm()
        for _, stored, _ in arrived:
            session.write("ACK", {"id": stored["ack"]}, receipt=False)
        arrived.clear()
        _await(session, arrived, 0.1)


def _await(session: Session, arrived: Sized, seconds: float) -> None:
    """The broker loads a page in the background, and only while somebody is subscribed."""
    loading = Deadline(seconds)
    while not arrived and loading.left:
        session.idle(loading.left)
    session.catch_up()
