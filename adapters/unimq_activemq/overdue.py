"""A publisher's second look at the delayed messages that it has put into a queue's wait queues.

If no consumer of that queue is unimq, nobody else moves them on.
"""

from collections.abc import Callable, Iterable, Sized
from contextlib import AbstractContextManager, suppress
from functools import partial

from unimq.port import Address, Deadline, Endpoint, Error, Refused, Unavailable, steady_time
from unimq.record import now_ms
from unimq_activemq import codec, names, waiting
from unimq_activemq.session import Session

Aside = Callable[[], AbstractContextManager[Session]]

#: A look can miss a message that the broker has not loaded yet.
_LOOK_ON_MS = 60_000
#: The least time between two looks of a connection that keeps sending.
_REST = 3.0
#: Below that of a consumer, which times them better.
_OPTIONS = {"ack": "client-individual", "activemq.priority": -1, "activemq.prefetchSize": 200}
#: For each broker and user: the first and the last due time of each queue. It outlives a connection, and
#: a standby that takes over has the same wait queues.
_watched: dict[tuple[frozenset[tuple[str, int]], str | None], dict[Address, tuple[int, int]]] = {}


def _queues(endpoint: Endpoint) -> dict[Address, tuple[int, int]]:
    return _watched.setdefault((frozenset(endpoint.hosts), endpoint.username), {})


def watch(endpoint: Endpoint, address: Address, due: int) -> None:
    queues = _queues(endpoint)
    first, last = queues.get(address, (due, due))
    queues[address] = min(first, due), max(last, due)


class Lookout:
    """One connection's share of the looking. A connection in use is not pinged, so a send looks too."""

    def __init__(self, endpoint: Endpoint, deadline: Deadline, aside: Aside) -> None:
        self._queues = _queues(endpoint)
        self._heartbeat, self._deadline, self._aside = endpoint.heartbeat, deadline, aside
        self._rest = Deadline(_REST)

    def release(self, session: Session) -> None:
        self._rest.reset(_REST)
        # Well within an aside's time, since a send that is cut short may arrive twice.
        now, enough = now_ms(), Deadline(min(1, self._heartbeat / 2, self._deadline.left / 4))
        if (due := self._due(now)) and _look(session, due, self._aside, enough):
            for address, times in due.items():
                if times[1] + _LOOK_ON_MS < now and self._queues.get(address) == times:
                    self._queues.pop(address, None)

    def after_send(self) -> None:
        """The send has been confirmed, so nothing here may fail it, or use its session."""
        if not self._queues or self._rest.left:
            return
        began = steady_time()
        if self._due(now_ms()):
            with suppress(Error), self._aside() as session:
                self.release(session)
        # However slow the looks are, the publisher keeps most of its time.
        self._rest.reset(max(_REST, 4 * (steady_time() - began)))

    def _due(self, now: int) -> dict[Address, tuple[int, int]]:
        return {address: times for address, times in self._queues.copy().items() if times[0] <= now}


def _look(session: Session, addresses: Iterable[Address], aside: Aside, enough: Deadline) -> bool:
    """False if some are left, as on a full broker."""
    arrived: list[tuple[Address, dict[str, str], bytes]] = []
    now = now_ms()
    subscriptions = [
        session.subscribe(
            names.wait_queue(address, wait),
            partial(lambda *frame: arrived.append(frame), address),
            # A selector sees only the loaded page, so those that have waited their time must make way.
            _OPTIONS | {"selector": f"unimq_due <= {now} OR JMSTimestamp <= {now - wait * 1000}"},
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
                _send_on(session, sender, arrived, enough)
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


def _send_on(
    session: Session, sender: Session, arrived: list[tuple[Address, dict[str, str], bytes]], enough: Deadline
) -> None:
    """At least one batch. What is left after `enough` waits for the next look."""
    transaction = {"transaction": "overdue"}
    while arrived:
        sender.write("BEGIN", dict(transaction), receipt=False)
        for number, (address, stored, body) in enumerate(arrived, 1):
            headers, body = codec.encode(record := codec.decode(stored, body), sender.id)
            headers["destination"] = names.destination(address)
            waiting.postpone(headers, address, record, has_scheduler=False)
            sender.write("SEND", headers | transaction, body, receipt=number == len(arrived))
        sender.confirm()
        sender.write("COMMIT", dict(transaction))
        sender.confirm()
        for _, stored, _ in arrived:
            session.write("ACK", {"id": stored["ack"]}, receipt=False)
        arrived.clear()
        _await(session, arrived, 0.1)
        if not enough.left:
            return


def _await(session: Session, arrived: Sized, seconds: float) -> None:
    """The broker loads a page in the background, and only while somebody is subscribed."""
    loading = Deadline(seconds)
    while not arrived and loading.left:
        session.idle(loading.left)
    session.catch_up()
