"""Park queues, which have no TTL: what lies there stays within a client's reach until the keeper moves it.

They hold retries, which only a unimq consumer causes, and a *spare* of each message that the broker delays.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pika.spec import BasicProperties

from unimq.port import Address, Deadline, Delivery, Missing, Refused
from unimq.record import Record, now_ms
from unimq_rabbitmq import codec, names, topology
from unimq_rabbitmq.reader import Reader
from unimq_rabbitmq.session import Session
from unimq_rabbitmq.writer import Outgoing

#: How late the broker may be with a message before its spare takes its place.
SPARE_AFTER_MS = 2000
#: How long a spare is kept after it is due. Where no consumer is unimq, nothing else removes it.
SPARE_KEPT_MS = 3600 * 1000
#: A keeper queue that someone has deleted or purged does not show by itself.
_TRUSTED_FOR = 30.0
_PERSISTENT = 2

#: Publishes that many messages to an exchange, given the first one's queue. Returns the refusals by index.
Store = Callable[[str, str, int, Callable[[], Iterable[Outgoing]]], dict[int, Refused]]


class Waiting(NamedTuple):
    record: Record
    #: Ties a delayed message to its spare and its receipt. A retry has none.
    token: str = ""
    #: The groups for which `unimq move` has taken it.
    taken_by: frozenset[str] = frozenset()
    parked_at: int = 0

    @property
    def wanted_at(self) -> int:
        """When the keeper sends it from a park queue to its address."""
        return self.record.due + (SPARE_AFTER_MS if self.token else 0)

    def encode(self, headers: dict[str, Any], *, routed_by_key: bool) -> tuple[BasicProperties, bytes]:
        properties, body = codec.encode(self.record, routed_by_key=routed_by_key)
        own = {names.TOKEN: self.token, names.TAKEN_BY: " ".join(self.taken_by)}
        properties.headers = {**(properties.headers or {}), **{n: v for n, v in own.items() if v}, **headers}
        return properties, body


class WaitingReader(Reader):
    """Keeps the headers that a consumer's reader removes."""

    def __init__(self, session: Session, address: Address, queue: str) -> None:
        super().__init__(session, queue)
        self._is_keyed = address.kind == "topic"
        self._extras: dict[int, tuple[str, frozenset[str], int]] = {}

    def _on_message(self, method: Any, properties: Any, body: bytes) -> None:
        headers = properties.headers or {}
        parked_at = str(headers.get(names.PARKED_AT, ""))
        self._extras[method.delivery_tag] = (
            str(headers.get(names.TOKEN, "")),
            frozenset(str(headers.pop(names.TAKEN_BY, "")).split()),
            int(parked_at) if parked_at.isdecimal() else 0,
        )
        if not self._is_keyed:
            # Its routing key is only its queue's name, whichever exchange it came through.
            method.exchange = ""
        super()._on_message(method, properties, body)

    def waiting(self, deliveries: Iterable[Delivery]) -> dict[int, Waiting]:
        """By delivery tag. Ask once for each."""
        return {each.receipt: Waiting(each.record, *self._extras.pop(each.receipt)) for each in deliveries}


class Parking:
    """Writes what the keeper reads, for one connection."""

    def __init__(self, session: Session, store: Store) -> None:
        self._session = session
        self._store = store
        #: The park queues that exist, and that the keeper has been told of.
        self._announced: set[str] = set()
        self._trusted = Deadline(_TRUSTED_FOR)

    def park(self, address: Address, messages: Sequence[Waiting]) -> dict[int, Refused]:
        """All are retries, or all are spares."""
        now, kind = now_ms(), names.SPARE if messages[0].token else names.RETRY
        queues = names.park_queues(address, kind)
        parks = [names.park_for(each.wanted_at - now) for each in messages]

        def encode() -> Iterable[Outgoing]:
            for each, park in zip(messages, parks, strict=True):
                properties, body = each.encode({names.PARKED_AT: str(now)}, routed_by_key=False)
                if each.token:
                    properties.expiration = str(max(each.record.due + SPARE_KEPT_MS - now, 1))
                yield queues[park], properties, body

        def store() -> dict[int, Refused]:
            if queues[max(parks)] not in self._announced:
                # With all the shorter ones, so that a keeper can stop looking at the first that is missing.
                needed = [queue for park, queue in queues.items() if park <= max(parks)]
                topology.create_missing(self._session, dict.fromkeys(needed, _arguments(address, kind)))
                topology.declare_keeper_queue(self._session, address)
                self.announce(address, needed[-1])
                self._announced.update(needed)
            return self._store("", queues[parks[0]], len(messages), encode)

        if self._trusted.left:
            with suppress(Missing):
                return store()
        self.forget()
        return store()

    def forget(self) -> None:
        self._announced.clear()
        self._trusted.reset(_TRUSTED_FOR)

    def announce(self, address: Address, park_queue: str = "") -> None:
        """A notice makes the keeper queue's active consumer the keeper, and names a queue that may be new."""
        queue = names.keeper_queue(address)
        notice = queue, BasicProperties(delivery_mode=_PERSISTENT), park_queue.encode()
        # Under a policy it can be full, and then there are notices enough.
        if (refused := self._store("", queue, 1, lambda: [notice])) and not self._session.ready(queue):
            raise refused[0]

    def write_receipts(self, address: Address, tokens: Sequence[str]) -> None:
        """Have the keeper drop whatever still comes with these tokens."""
        queue = names.receipt_queue(address)
        receipts = [
            (queue, BasicProperties(delivery_mode=_PERSISTENT, headers={names.TOKEN: token}), b"")
            for token in tokens
        ]
        if receipts:
            self._store("", queue, len(receipts), lambda: receipts)


def _arguments(address: Address, kind: str) -> dict[str, Any]:
    if kind == names.SPARE:
        return topology.DISCARDING
    # A retry that a policy pushes out goes to its source, whose consumer parks it again.
    return topology.forwarding("") | {"x-dead-letter-routing-key": names.queue(address)}
