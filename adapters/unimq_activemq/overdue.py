"""A publisher's second look at the delayed messages that it has put into a queue's wait queues.

If no consumer of that queue is unimq, nobody else moves them on.
"""

from collections.abc import Callable, Sized
from contextlib import AbstractContextManager, suppress

from unimq.port import Address, Deadline, Endpoint, Refused, Unavailable
from unimq.record import now_ms
from unimq_activemq import codec, names
from unimq_activemq.session import Session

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


def release(
    session: Session, endpoint: Endpoint, aside: Callable[[], AbstractContextManager[Session]]
) -> None:
    queues, now = _queues(endpoint), now_ms()
    for address, (first, last) in queues.copy().items():
        if first <= now:
            with suppress(Refused):
                if not _release(session, address, aside):
                    return
            if last + _LOOK_ON_MS < now and queues.get(address) == (first, last):
                queues.pop(address, None)


def _release(
    session: Session, address: Address, aside: Callable[[], AbstractContextManager[Session]]
) -> bool:
    """False if time ran out, as it does on a full broker."""
    arrived: list[tuple[dict[str, str], bytes]] = []
    wait_queues = ",".join(names.wait_queue(address, wait) for wait in names.WAITS)
    options = _OPTIONS | {"selector": f"unimq_due <= {now_ms()}"}
    subscription = session.subscribe(wait_queues, lambda *frame: arrived.append(frame), options)
    try:
        session.confirm()
        _await(session, arrived)
        if arrived:
            with aside() as sender:
                # The rest waits for the next look, since a send that is cut short may arrive twice.
                enough = Deadline(1)
                while arrived and enough.left:
                    for frame in arrived:
                        headers, body = codec.encode(codec.decode(*frame), sender.id)
                        sender.write("SEND", headers | {"destination": names.destination(address)}, body)
                    sender.confirm()
                    for headers, _ in arrived:
                        session.write("ACK", {"id": headers["ack"]}, receipt=False)
                    arrived.clear()
                    _await(session, arrived)
    except Unavailable:
        return False
    finally:
        session.unsubscribe(subscription)
        session.forget(headers["ack"] for headers, _ in arrived)
        session.confirm()
    return not arrived


def _await(session: Session, arrived: Sized) -> None:
    """The broker loads a page in the background, and only while somebody is subscribed."""
    loading = Deadline(0.1)
    while not arrived and loading.left:
        session.idle(loading.left)
    session.catch_up()
