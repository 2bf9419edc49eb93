"""The port, on ActiveMQ Classic."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from unimq.port import (
    Address,
    Connection,
    Deadline,
    Delivery,
    Depth,
    Endpoint,
    Loss,
    Refused,
    TakeWaiting,
    Unavailable,
    Unsupported,
    Wanted,
    stand_in,
    steady_time,
)
from unimq.record import Record, now_ms
from unimq_activemq import codec, names, notes, overdue, waiting
from unimq_activemq.declaring import Destinations
from unimq_activemq.probes import SEED
from unimq_activemq.session import Session
from unimq_activemq.subscription import Subscription

_TALLY_LIFE_MS = 3600 * 1000
#: So that the broker works on the start of a batch while the rest is encoded.
_FLUSH_EVERY = 25
_GLANCE = 100


class ActiveMQConnection(Connection):
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        super().__init__(endpoint, deadline)
        self.session = Session(endpoint, deadline)
        self.destinations: Destinations
        self._overdue: overdue.Lookout
        self._idle_notes = Deadline(notes.IDLE)
        self._subscription: Subscription

    def open(self) -> None:
        self.session.open()
        self.destinations = Destinations(self.session, self.endpoint, self.deadline)
        self._overdue = overdue.Lookout(self.endpoint, self.deadline, self.destinations.briefly)

    def ping(self) -> None:
        self.session.ping()
        self._overdue.release(self.session)

    def describe(self) -> tuple[str, str]:
        version = self.session.server.removeprefix("ActiveMQ/")
        return version, "once it is flushed to disk, if KahaDB has its stock settings"

    def declare(self, address: Address) -> None:
        if not address.never_declare:
            self.destinations.declare(address)

    @stand_in
    def delete(self, address: Address) -> None:
        raise Unsupported(
            f"STOMP cannot delete {address}. purge() empties it; remove "
            f"{names.bare(names.destination(address))} in ActiveMQ's console or over JMX"
        )

    def send(self, address: Address, records: Sequence[Record]) -> Mapping[int, Refused]:
        session, destination = self.session, names.destination(address)
        self.destinations.require(address)
        delays = address.kind != "topic" and any(record.due and record.attempt == 1 for record in records)
        has_scheduler = False
        # In doubt it goes to a wait queue, where nothing is lost.
        with suppress(Refused, Unavailable):
            has_scheduler = delays and self.destinations.has_scheduler()
        # A transaction writes the journal once for all.
        transaction = {"transaction": "batch"} if len(records) > 1 else {}
        if transaction:
            session.write("BEGIN", dict(transaction), receipt=False)
        for number, record in enumerate(records, 1):
            headers, body = codec.encode(record, session.id)
            headers["destination"] = destination
            if record.due:
                waiting.postpone(headers, address, record, has_scheduler)
                if delays and not has_scheduler and address.kind == "queue":
                    overdue.watch(self.endpoint, address, record.due)
            # Each receipt costs a write to disk. If a SEND without one fails, the broker fails the COMMIT.
            session.write("SEND", headers | transaction, body, receipt=number == len(records))
            if not number % _FLUSH_EVERY:
                session.flush()
        try:
            # COMMIT succeeds after a refused SEND that did ask for a receipt, so that receipt comes first.
            session.confirm()
            if transaction:
                session.write("COMMIT", dict(transaction))
                session.confirm()
        except Refused as error:
            if transaction:
                # Errors for the other SENDs are still on their way, and would be taken for later ones'.
                session.abandon(error)
            raise
        except Unavailable as error:
            if self.deadline.left:
                raise
            raise Unavailable(
                f"{error} (ActiveMQ blocks publishers when its store or memory is full)"
            ) from None
        self._overdue.after_send()
        return {}

    def _browse(self, address: Address, visit: Callable[[dict[str, str], bytes], object]) -> None:
        self.destinations.require(address)
        self.session.browse(
            names.destination(address), lambda headers, body: SEED not in headers and visit(headers, body)
        )

    def count(self, address: Address, wanted: Wanted | None) -> Depth:
        """A browse is the only way, and the broker may end one early without saying so."""
        count, end = 0, steady_time() + self.deadline.left / 2

        def visit(headers: dict[str, str], body: bytes) -> bool:
            nonlocal count
            count += not wanted or wanted(codec.decode(headers, body))
            return steady_time() > end

        self._browse(address, visit)
        return Depth(count, "at least")

    def glance(self, address: Address) -> Depth:
        return Depth(len(self.browse(address, _GLANCE)), "at least")

    def browse(self, address: Address, limit: int) -> list[Record]:
        records: list[Record] = []

        def visit(headers: dict[str, str], body: bytes) -> bool:
            records.append(codec.decode(headers, body))
            return len(records) == limit

        self._browse(address, visit)
        return records

    def take_waiting(self, address: Address, take: TakeWaiting) -> int:
        self.destinations.require(address)
        held = 0 if address.kind == "topic" else waiting.take_parked(self.session, address, take)
        if self.destinations.has_scheduler():
            held += waiting.take_scheduled(self.session, address, take)
        return held

    def tally(self, address: Address, token: str) -> int:
        """The count is in the newest of some messages that expire by themselves."""
        counts = [0]
        self.session.browse(
            names.tally_queue(address),
            lambda headers, _: counts.append(int(headers["unimq_count"])),
            selector=f"unimq_token = '{token}'",
        )
        return counts[-1]

    def set_tally(self, address: Address, token: str, count: int) -> None:
        fields = {"unimq_token": token, "unimq_count": count, "expires": now_ms() + _TALLY_LIFE_MS}
        self.session.write("SEND", {"destination": names.tally_queue(address)} | fields)
        self.session.confirm()

    def note(self, address: Address) -> str:
        return notes.read(self.session, names.note_queue(address))

    def update_note(self, address: Address, change: Callable[[str], str]) -> None:
        notes.Writer(self.session, self.deadline, names.note_queue(address)).update(change)
        if not self._idle_notes.left:
            self._idle_notes.reset(notes.IDLE)
            with suppress(Refused, Unavailable), self.destinations.briefly() as aside:
                if not notes.renew_idle(aside):
                    self._idle_notes.reset(0)

    def subscribe(self, address: Address, prefetch: int) -> None:
        self.destinations.require(address)
        self._subscription = Subscription(self.session, address, prefetch, self.endpoint.patience)

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        return self._subscription.fetch(prefetch, timeout)

    def ack(self, receipts: Sequence[Any]) -> None:
        self._subscription.ack(receipts)

    def give_back(self, keep: Collection[Any]) -> None:
        self._subscription.give_back(keep)

    def taken_back(self) -> Collection[Any]:
        return self._subscription.taken_back()

    def losses(self) -> Sequence[Loss]:
        return self._subscription.losses()

    def wake(self) -> None:
        self.session.network.wake()

    def finish(self) -> None:
        self.session.disconnect()

    def close(self) -> None:
        self.session.network.close()
