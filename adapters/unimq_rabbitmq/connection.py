"""The port, on RabbitMQ."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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
    Missing,
    Refused,
    TakeWaiting,
    Wanted,
    steady_time,
)
from unimq.record import Record, now_ms
from unimq_rabbitmq import codec, names, notes, topology
from unimq_rabbitmq.reader import WIDEST, Reader
from unimq_rabbitmq.session import Session
from unimq_rabbitmq.writer import Writer

#: Fixed for the same reason as ORDERED_WINDOW.
_PEEK_WINDOWS = (100, 1000, 10_000, WIDEST)
_WAITING_AT_ONCE = 500
_TALLY_LIFE_MS = 24 * 3600 * 1000


class RabbitMQConnection(Connection):
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        super().__init__(endpoint, deadline)
        self.session = Session(endpoint, deadline)
        self._writer: Writer | None = None
        self._wait_queues: set[str] = set()
        self._subscription: tuple[Address, Reader] | None = None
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
        # A topic's delayed message goes out at once, and waits in each group's own wait queues.
        if address.kind == "topic":
            return self._publish(
                names.exchange(address), ((r.key, *codec.encode(r, routed_by_key=True)) for r in records)
            )
        queue = names.queue(address)
        places = [self._wait_queue(address, r.due) or queue if r.due else queue for r in records]
        end = steady_time() + min(topology.TO_START, self.deadline.left / 2)
        try:
            while True:
                encoded = (codec.encode(r, routed_by_key=False) for r in records)
                refused = self._publish("", ((p, *e) for p, e in zip(places, encoded, strict=True)))
                # An empty queue that takes nothing may be one that another client is still creating.
                if len(refused) < len(records) or self._ready(places[0]) or steady_time() > end:
                    return refused
                time.sleep(0.05)
        except Missing:
            self._wait_queues.clear()
            raise

    def _ready(self, queue: str) -> int:
        return int(self.session.call("queue_declare", queue, passive=True).message_count)

    def _wait_queue(self, address: Address, due: int) -> str | None:
        if (remaining := due - now_ms()) <= 0:
            return None
        wait = names.wait_for(remaining)
        name = names.wait_queue(address, wait)
        if name not in self._wait_queues:
            topology.declare_wait(self.session, address, wait)
            self._wait_queues.add(name)
        return name

    def _publish(
        self, exchange: str, messages: Iterable[tuple[str, BasicProperties, bytes]]
    ) -> dict[int, Refused]:
        return self._open_writer().publish(exchange, messages)

    def _open_writer(self) -> Writer:
        self.session.check()
        if not self._writer or not self._writer.channel.pika.is_open:
            self._writer = Writer(self.session)
        return self._writer

    def count(self, address: Address, wanted: Wanted | None) -> Depth:
        return Depth(self._ready(names.queue(address)), "at most" if wanted else "exactly")

    def browse(self, address: Address, limit: int) -> list[Record]:
        if not (count := self.count(address, None)):
            return []
        reader = Reader(self.session, names.queue(address))
        reader.widen(self._peek_window(address, limit, count))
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
        token = names.peek_token(address)
        level = min(self.tally(address, token), len(_PEEK_WINDOWS) - 1)
        while _PEEK_WINDOWS[level] < min(limit, count):
            level += 1
            self.set_tally(address, token, level)
        return _PEEK_WINDOWS[level]

    def take_waiting(self, address: Address, take: TakeWaiting) -> int:
        for wait in names.WAITS:
            queue = names.wait_queue(address, wait)
            with suppress(Missing):
                if self._ready(queue):
                    reader = Reader(self.session, queue)
                    reader.widen(_WAITING_AT_ONCE)
                    for deliveries in reader.until_silence():
                        take([delivery.record for delivery in deliveries])
                        reader.ack([delivery.receipt for delivery in deliveries])
                    reader.close()
        return int(self.session.call("queue_declare", names.queue(address), passive=True).consumer_count)

    def tally(self, address: Address, token: str) -> int:
        """The count is the length of a queue that removes itself."""
        arguments = {"x-queue-type": "classic", "x-expires": _TALLY_LIFE_MS}
        answer = self.session.call(
            "queue_declare", names.tally_queue(token), durable=True, arguments=arguments
        )
        return int(answer.message_count)

    def set_tally(self, address: Address, token: str, count: int) -> None:
        if count:
            self._publish("", [(names.tally_queue(token), BasicProperties(), b"")])
        else:
            self.session.call("queue_delete", names.tally_queue(token))

    def note(self, address: Address) -> str:
        return notes.read(self.session, address)

    def update_note(self, address: Address, change: Callable[[str], str]) -> None:
        notes.update(self.session, self._open_writer(), address, change)

    def subscribe(self, address: Address, prefetch: int) -> None:
        if address.kind == "broadcast":
            queue = self.session.call("queue_declare", "", exclusive=True, auto_delete=True).queue
            topology.bind(self.session, address, queue)
        else:
            queue = names.queue(address)
        reader = Reader(self.session, queue)
        reader.widen(ORDERED_WINDOW if address.ordered and not address.dead else prefetch)
        self._subscription = address, reader

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        assert self._subscription
        address, reader = self._subscription
        if prefetch > reader.window and (address.dead or not address.ordered):
            reader.widen(min(max(prefetch - reader.window, reader.window), WIDEST))
        if steady_time() - self._bound_at > self.endpoint.patience:
            self._bound_at = steady_time()
            # Deleting an exchange removes its bindings, and no consumer is told.
            if address.kind != "queue" and not address.dead:
                with suppress(Refused):
                    topology.bind(self.session, address, reader.queue)
        return reader.fetch(timeout)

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
        self.session.finish()

    def close(self) -> None:
        self.session.close()
