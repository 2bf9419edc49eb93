"""The port, on ActiveMQ Classic."""

from collections.abc import Callable, Collection, Mapping, Sequence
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
from unimq.record import Record, new_id, now_ms
from unimq_activemq import codec, names, notes
from unimq_activemq.session import Session
from unimq_activemq.subscription import SEED, Subscription, touch

_TALLY_LIFE_MS = 3600 * 1000
#: So that the broker works on the start of a batch while the rest is encoded.
_FLUSH_EVERY = 25
_GLANCE = 100


class ActiveMQConnection(Connection):
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        super().__init__(endpoint, deadline)
        self.session = Session(endpoint, deadline)
        self._subscription: Subscription

    def open(self) -> None:
        self.session.open()

    def ping(self) -> None:
        self.session.write("BEGIN", {"transaction": "ping"}, receipt=False)
        self.session.write("ABORT", {"transaction": "ping"})
        self.session.confirm()

    def describe(self) -> tuple[str, str]:
        version = self.session.server.removeprefix("ActiveMQ/")
        return version, "once it is flushed to disk, if KahaDB has its stock settings"

    def declare(self, address: Address) -> None:
        if address.kind == "group":
            self._seed(names.destination(address))
        elif address.kind == "queue":
            try:
                touch(self.session, names.destination(address))
                self.session.confirm()
            except Refused:
                # A user who may only send cannot subscribe, and a first send creates the queue anyway.
                pass

    def _seed(self, queue: str) -> None:
        """A killed broker forgets a new queue unless a message has been through it."""
        token, taken = new_id(), []
        options = {"selector": f"{SEED} = '{token}'", "activemq.prefetchSize": 1}
        subscription = self.session.subscribe(queue, lambda *_: taken.append(True), options)
        self.session.write("SEND", {"destination": queue, "persistent": "true", SEED: token})
        self.session.confirm()
        # If it is behind a backlog or goes to a consumer, that consumer drops it.
        end = steady_time() + 0.05
        while not taken and steady_time() < end:
            self.session.idle(0.01)
        self.session.unsubscribe(subscription)
        self.session.confirm()

    @stand_in
    def delete(self, address: Address) -> None:
        raise Unsupported(
            f"STOMP cannot delete {address}. purge() empties it; remove "
            f"{names.destination(address).removeprefix('/queue/')} in ActiveMQ's console or over JMX"
        )

    def send(self, address: Address, records: Sequence[Record]) -> Mapping[int, Refused]:
        session, destination = self.session, names.destination(address)
        # A transaction writes the journal once for all.
        transaction = {"transaction": "batch"} if len(records) > 1 else {}
        if transaction:
            session.write("BEGIN", dict(transaction), receipt=False)
        for number, record in enumerate(records, 1):
            headers, body = codec.encode(record)
            headers["destination"] = destination
            # A topic's delayed message goes out at once, and waits in each group's own wait queues.
            if record.due and address.kind != "topic" and (remaining := record.due - (now := now_ms())) > 0:
                headers["destination"] = names.wait_queue(address, names.wait_for(remaining))
                headers["timestamp"] = str(now)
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
        return {}

    def _browse(self, queue: str, visit: Callable[[dict[str, str], bytes], object], **options: str) -> None:
        self.session.browse(
            queue, lambda headers, body: SEED not in headers and visit(headers, body), **options
        )

    def count(self, address: Address, wanted: Wanted | None) -> Depth:
        """A browse is the only way, and the broker may end one early without saying so."""
        count, end = 0, steady_time() + self.deadline.left / 2

        def visit(headers: dict[str, str], body: bytes) -> bool:
            nonlocal count
            count += not wanted or wanted(codec.decode(headers, body))
            return steady_time() > end

        self._browse(names.destination(address), visit)
        return Depth(count, "at least")

    def glance(self, address: Address) -> Depth:
        return Depth(len(self.browse(address, _GLANCE)), "at least")

    def browse(self, address: Address, limit: int) -> list[Record]:
        records: list[Record] = []

        def visit(headers: dict[str, str], body: bytes) -> bool:
            records.append(codec.decode(headers, body))
            return len(records) == limit

        self._browse(names.destination(address), visit)
        return records

    def take_waiting(self, address: Address, take: TakeWaiting) -> int:
        session, queues = self.session, [names.wait_queue(address, wait) for wait in names.WAITS]
        arrived: list[tuple[dict[str, str], bytes]] = []
        options = {"ack": "client-individual", "activemq.prefetchSize": 200}
        subscriptions = [
            session.subscribe(queue, lambda *frame: arrived.append(frame), options) for queue in queues
        ]
        session.confirm()
        heard_at = steady_time()
        while arrived or steady_time() - heard_at < 0.3:
            session.idle(0 if arrived else 0.05)
            if arrived:
                take([codec.decode(*frame) for frame in arrived])
                for headers, _ in arrived:
                    session.write("ACK", {"id": headers["ack"]}, receipt=False)
                arrived.clear()
                heard_at = steady_time()
        for subscription in subscriptions:
            session.unsubscribe(subscription)
        held: list[None] = []
        for queue in queues:
            self._browse(queue, lambda *_: held.append(None))
        return len(held)

    def tally(self, address: Address, token: str) -> int:
        """The count is in the newest of some messages that expire by themselves."""
        counts = [0]
        self._browse(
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

    def subscribe(self, address: Address, prefetch: int) -> None:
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
        self.session.write("DISCONNECT", {})
        self.session.confirm()

    def close(self) -> None:
        self.session.network.close()
