"""The port, on the in-process broker. It is also the shortest example of an adapter."""

import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from unimq.port import (
    Address,
    ConfigError,
    Connection,
    Deadline,
    Delivery,
    Depth,
    Endpoint,
    Missing,
    Refused,
    TakeWaiting,
    Unavailable,
    Wanted,
)
from unimq.record import Record
from unimq_memory.broker import MemoryBroker, MemoryQueue, brokers


class MemoryConnection(Connection):
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        super().__init__(endpoint, deadline)
        self._broker = brokers.setdefault(endpoint.host, MemoryBroker())
        self._life = self._broker.life
        self._bell = threading.Event()
        self._subscription: tuple[Address, MemoryQueue] | None = None
        self._held: dict[int, Record] = {}
        self._receipts = itertools.count()

    @contextmanager
    def _live(self) -> Iterator[MemoryBroker]:
        if self._broker.pid != os.getpid():
            raise ConfigError(f"{self.endpoint} lives in the process that this one was forked from")
        with self._broker.lock:
            if not self._broker.up or self._broker.life != self._life:
                raise Unavailable(f"{self.endpoint} is down")
            yield self._broker

    def _queue(self, address: Address) -> MemoryQueue:
        if queue := self._broker.queues.get((address.path, address.dead)):
            queue.release_due(self.endpoint.clock.now_ms())
            return queue
        raise Missing(f"{address.source} does not exist")

    def open(self) -> None:
        self.ping()

    def ping(self) -> None:
        with self._live():
            pass

    def describe(self) -> tuple[str, str]:
        return "in this process", "at once, and never writes it to disk"

    def declare(self, address: Address) -> None:
        with self._live() as broker:
            if address.kind == "topic":
                broker.topics.setdefault(address.name, [])
                return
            queue = broker.queues.setdefault((address.path, False), MemoryQueue(address.ordered))
            if queue.ordered != address.ordered:
                raise ConfigError(
                    f"{address} exists with ordered={queue.ordered}. Use that, or delete it first"
                )
            broker.queues.setdefault((address.path, True), MemoryQueue())
            if address.kind == "group" and queue not in broker.topics.setdefault(address.name, []):
                broker.topics[address.name].append(queue)

    def delete(self, address: Address) -> None:
        with self._live() as broker:
            if address.kind == "topic":
                return
            broker.notes.pop(address.path, None)
            for dead in (False, True):
                if queue := broker.queues.pop((address.path, dead), None):
                    queue.deleted = True
                    queue.ring()
                    if queue in broker.topics.get(address.name, []):
                        broker.topics[address.name].remove(queue)

    def send(self, address: Address, records: Sequence[Record]) -> Mapping[int, Refused]:
        now = self.endpoint.clock.now_ms()
        with self._live() as broker:
            if address.kind == "topic" and address.name not in broker.topics:
                raise Missing(f"{address} does not exist")
            for queue in broker.topics[address.name] if address.kind == "topic" else [self._queue(address)]:
                for record in records:
                    queue.put(record, now)
                queue.ring()
        return {}

    def count(self, address: Address, wanted: Wanted | None) -> Depth:
        with self._live():
            ready = self._queue(address).ready
            return Depth(sum(wanted(record) for record, _ in ready) if wanted else len(ready))

    def browse(self, address: Address, limit: int) -> list[Record]:
        with self._live():
            return [record for record, _ in itertools.islice(self._queue(address).ready, limit)]

    def take_waiting(self, address: Address, take: TakeWaiting) -> int:
        with self._live():
            queue = self._queue(address)
            take([record for _, _, record in queue.delayed])
            queue.delayed.clear()
            return len(queue.bells)

    def tally(self, address: Address, token: str) -> int:
        with self._live() as broker:
            return broker.tallies.get(token, 0)

    def set_tally(self, address: Address, token: str, count: int) -> None:
        with self._live() as broker:
            broker.tallies[token] = count
            if not count:
                del broker.tallies[token]

    def note(self, address: Address) -> str:
        with self._live() as broker:
            return broker.notes.get(address.path, "")

    def update_note(self, address: Address, change: Callable[[str], str]) -> None:
        with self._live() as broker:
            broker.notes[address.path] = change(self.note(address))

    def subscribe(self, address: Address, prefetch: int) -> None:
        with self._live() as broker:
            if address.kind == "broadcast":
                queue = MemoryQueue()
                broker.topics.setdefault(address.name, []).append(queue)
            else:
                queue = self._queue(address)
            queue.bells.append(self._bell)
            self._subscription = address, queue

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        assert self._subscription
        address, queue = self._subscription
        deliveries = []
        with self._live():
            if queue.deleted:
                raise Unavailable(f"{address} was deleted")
            queue.release_due(self.endpoint.clock.now_ms())
            if not queue.ordered or queue.bells[0] is self._bell:
                while queue.ready and len(self._held) < prefetch:
                    record, redelivered = queue.ready.popleft()
                    self._held[receipt := next(self._receipts)] = record
                    deliveries.append(Delivery(replace(record), receipt, redelivered))
            if queue.delayed:
                timeout = min(timeout, (queue.delayed[0][0] - self.endpoint.clock.now_ms()) / 1000)
        if not deliveries:
            self._bell.wait(timeout)
            self._bell.clear()
        return deliveries

    def ack(self, receipts: Sequence[Any]) -> None:
        with self._live():
            for receipt in receipts:
                del self._held[receipt]

    def give_back(self, keep: Collection[Any]) -> None:
        assert self._subscription
        with self._live():
            self._return(self._subscription[1], sorted(self._held.keys() - set(keep)))

    def _return(self, queue: MemoryQueue, receipts: list[int]) -> None:
        queue.ready.extendleft((self._held.pop(receipt), True) for receipt in reversed(receipts))
        queue.ring()

    def wake(self) -> None:
        self._bell.set()

    def close(self) -> None:
        if not self._subscription:
            return
        (address, queue), self._subscription = self._subscription, None
        with self._broker.lock:
            queue.bells.remove(self._bell)
            self._return(queue, list(self._held))
            if address.kind == "broadcast":
                self._broker.topics[address.name].remove(queue)
