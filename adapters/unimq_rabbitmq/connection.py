"""The port, on RabbitMQ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pika.spec import BasicProperties

from unimq.port import (
    ORDERED_WINDOW,
    Address,
    Connection,
    Deadline,
    Delivery,
    Depth,
    Endpoint,
    Error,
    Loss,
    Missing,
    Refused,
    TakeWaiting,
    Wanted,
    steady_time,
)
from unimq.record import Record
from unimq_rabbitmq import broadcasts, dropped, names, notes, topology, waiting
from unimq_rabbitmq.aside import Aside
from unimq_rabbitmq.keeper import Keeper
from unimq_rabbitmq.locks import turn_at
from unimq_rabbitmq.reader import WIDEST, Reader
from unimq_rabbitmq.sender import Sender
from unimq_rabbitmq.session import Session

#: Fixed for the same reason as ORDERED_WINDOW.
_PEEK_WINDOWS = (100, 1000, 10_000, WIDEST)
_TALLY_LIFE_MS = 24 * 3600 * 1000


class RabbitMQConnection(Connection):
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        super().__init__(endpoint, deadline)
        self.session = Session(endpoint, deadline)
        self._sender = Sender(self.session)
        self._drops: dropped.Watch | None = None
        self._subscription: tuple[Address, Reader] | None = None
        self._aside = Aside(endpoint, self.session)
        self._keepers: list[Keeper] = []
        self._bound_at = steady_time()

    def open(self) -> None:
        self.session.open()

    def ping(self) -> None:
        self.session.call("basic_qos")

    def describe(self) -> tuple[str, str]:
        return self.session.version, "once it is flushed to disk, in a quorum queue"

    def declare(self, address: Address) -> None:
        topology.declare(self.session, address)

    def delete(self, address: Address) -> None:
        topology.delete(self.session, address)

    def send(self, address: Address, records: Sequence[Record]) -> Mapping[int, Refused]:
        return self._sender.send(address, records)

    def count(self, address: Address, wanted: Wanted | None) -> Depth:
        ready, consumers = self.session.census(names.queue(address))
        if address.dead and consumers:
            # One may be a peek, which holds what it looks at.
            with turn_at(self.session, address):
                ready = self.session.ready(names.queue(address))
        elif not (address.dead or consumers) and self._send_due_retries(address):
            ready = self.session.ready(names.queue(address))
        return Depth(ready, "at most" if wanted else "exactly")

    def _send_due_retries(self, address: Address) -> bool:
        """A user who may only count, or an alarm, must not stop the count."""
        try:
            return waiting.send_due_retries(self.session, address, self._aside)
        except Error:
            return True
        finally:
            self._aside.finish()

    def browse(self, address: Address, limit: int) -> list[Record]:
        if not (count := self.count(address, None)):
            return []
        window = self._peek_window(address, limit, count)
        with turn_at(self.session, address):
            return self._look(address, limit, count, window)

    def _look(self, address: Address, limit: int, count: int, window: int) -> list[Record]:
        reader = Reader(self.session, names.queue(address))
        reader.widen(window)
        records: list[Record] = []
        seen, heard_at = 0, steady_time()
        while seen < min(count, reader.window):
            if deliveries := reader.fetch(self.deadline.slice(f"looking at {address} took too long")):
                records += [delivery.record for delivery in deliveries[: limit - len(records)]]
                seen, heard_at = seen + len(deliveries), steady_time()
            elif steady_time() - heard_at > 2:
                # Another consumer has taken the rest.
                break
        reader.close()
        return records

    def _peek_window(self, address: Address, limit: int, count: int) -> int:
        """At least as deep as anyone has looked lately, which a tally remembers."""
        if count <= _PEEK_WINDOWS[0]:
            return _PEEK_WINDOWS[0]
        token, level = names.peek_token(address), len(_PEEK_WINDOWS) - 1
        with self.session.briefly("tally"):
            level = min(self.tally(address, token), level)
        while _PEEK_WINDOWS[level] < min(limit, count):
            level += 1
            self.set_tally(address, token, level)
        return _PEEK_WINDOWS[level]

    def take_waiting(self, address: Address, take: TakeWaiting) -> int:
        if address.kind == "group":
            waiting.take_share(self.session, address, take, self._sender)
        waiting.take_own(self.session, address, take, self._sender)
        return self.session.census(names.queue(address))[1]

    def tally(self, address: Address, token: str) -> int:
        """The count is the length of a queue that removes itself."""
        arguments = topology.CLASSIC | {"x-expires": _TALLY_LIFE_MS}
        answer = self.session.call(
            "queue_declare", names.tally_queue(token), durable=True, arguments=arguments
        )
        return int(answer.message_count)

    def set_tally(self, address: Address, token: str, count: int) -> None:
        if count:
            self._sender.writer().publish("", [(names.tally_queue(token), BasicProperties(), b"")])
        else:
            self.session.call("queue_delete", names.tally_queue(token))

    def note(self, address: Address) -> str:
        return notes.read(self.session, address)

    def update_note(self, address: Address, change: Callable[[str], str]) -> None:
        notes.update(self.session, self._sender.writer(), address, change)

    def subscribe(self, address: Address, prefetch: int) -> None:
        is_broadcast = address.kind == "broadcast"
        queue = broadcasts.declare(self.session, address) if is_broadcast else names.queue(address)
        reader = Reader(self.session, queue)
        reader.widen(ORDERED_WINDOW if address.ordered and not address.dead else prefetch)
        self._subscription = address, reader
        if not address.dead:
            own = [] if address.kind == "broadcast" else [address]
            topic = [] if address.kind == "queue" else [Address("topic", address.name)]
            patience = self.endpoint.patience
            self._keepers = [Keeper(self.session, each, self._aside, patience) for each in own + topic]
            self._keep()

    def _keep(self) -> float:
        """Let the keepers work. Returns for how many seconds they need not."""
        quiet_for, problem = self._aside.tend(), None
        for keeper in self._keepers:
            quiet_for, problem = min(quiet_for, keeper.work()), problem or keeper.problem
        self.problem = problem
        # One may have got something while another waited for the broker.
        return 0 if any(keeper.has_news for keeper in self._keepers) else quiet_for

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        assert self._subscription
        address, reader = self._subscription
        if prefetch > reader.window and (address.dead or not address.ordered):
            reader.widen(min(max(prefetch - reader.window, reader.window), WIDEST))
        if steady_time() - self._bound_at > self.endpoint.patience:
            self._bound_at = steady_time()
            # Deleting an exchange removes its bindings, and no consumer is told.
            if address.kind != "queue" and not address.dead:
                with suppress(Refused), self.session.briefly("bindings"):
                    topology.bind(self.session, address, reader.queue)
        if self._drops:
            self._drops.look()
        timeout = min(timeout, self._keep())
        deliveries = reader.fetch(0 if self._drops and self._drops.found else timeout)
        if reader.taken_by:
            moved = {tag for tag, groups in reader.taken_by.items() if address.group in groups}
            reader.taken_by.clear()
            reader.ack([delivery.receipt for delivery in deliveries if delivery.receipt in moved])
            return [delivery for delivery in deliveries if delivery.receipt not in moved]
        return deliveries

    def losses(self) -> Sequence[Loss]:
        if not self._subscription:
            return ()
        address, _ = self._subscription
        if not self._drops:
            # Only from now on, because to look is to use up what a reader that never asks would not report.
            if address.kind != "broadcast":
                self._drops = dropped.Watch(self.session, address, self.endpoint.patience)
            return ()
        found, self._drops.found = self._drops.found, []
        return found

    def ack(self, receipts: Sequence[Any]) -> None:
        assert self._subscription
        self._subscription[1].ack(receipts)

    def give_back(self, keep: Collection[Any]) -> None:
        assert self._subscription
        self._subscription[1].give_back(keep)

    def wake(self) -> None:
        self.session.wake()

    def finish(self) -> None:
        if self._subscription:
            with suppress(Missing):
                self._subscription[1].close()
        for keeper in self._keepers:
            keeper.resign()
        self._aside.finish()
        self.session.finish()

    def close(self) -> None:
        self._subscription, self._keepers = None, []
        self._aside.close()
        self.session.close()
