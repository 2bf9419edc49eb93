"""Where each record is published: to its queue or topic, or to wait."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from unimq.port import Address, Missing, Refused, steady_time
from unimq.record import Record, new_id, now_ms
from unimq_rabbitmq import codec, names, topology
from unimq_rabbitmq.delays import Routes
from unimq_rabbitmq.parking import Parking, Waiting
from unimq_rabbitmq.session import Session
from unimq_rabbitmq.writer import Outgoing, Writer


class Sender:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._writer: Writer | None = None
        self._routes = Routes(session)
        self.parking = Parking(session, self._store)

    def send(self, address: Address, records: Sequence[Record]) -> Mapping[int, Refused]:
        now = now_ms()
        if not (later := [index for index, record in enumerate(records) if record.due > now]):
            return self._send_now(address, records)
        refused: dict[int, Refused] = {}
        # These go first, since a queue that is missing makes the core send the whole batch again.
        if some := [index for index in later if not _is_only_for_unimq(address, records[index])]:
            errors = self._delay(address, [Waiting(records[index], new_id()) for index in some])
            refused |= {some[index]: error for index, error in errors.items()}
        if some := [index for index in later if _is_only_for_unimq(address, records[index])]:
            errors = self.parking.park(address, [Waiting(records[index]) for index in some])
            refused |= {some[index]: error for index, error in errors.items()}
        if some := [index for index, record in enumerate(records) if record.due <= now]:
            errors = self._send_now(address, [records[index] for index in some])
            refused |= {some[index]: error for index, error in errors.items()}
        return refused

    def _send_now(self, address: Address, records: Sequence[Record]) -> dict[int, Refused]:
        if address.kind == "topic":
            keyed = ((record.key, *codec.encode(record, routed_by_key=True)) for record in records)
            # A topic may drop what nobody wants, but a queue that is gone must be noticed.
            return self.writer().publish(names.exchange(address), keyed, mandatory=False)
        queue = names.queue(address)
        return self._store(
            "", queue, len(records), lambda: ((queue, *codec.encode(r, routed_by_key=False)) for r in records)
        )

    def _delay(self, address: Address, messages: Sequence[Waiting]) -> dict[int, Refused]:
        """Have the broker hold each, and park its spare."""
        is_topic = address.kind == "topic"

        def encode() -> Iterator[Outgoing]:
            for each, route in zip(messages, routes, strict=True):
                key = each.record.key if is_topic else names.queue(address)
                yield key, *each.encode(route.headers, routed_by_key=is_topic)

        try:
            routes = self._routes.plan(address, [each.record.due for each in messages])
            refused = self._store(names.hop(address, 0), routes[0].first_queue, len(messages), encode)
        except Missing:
            self._routes.forget()
            self.parking.forget()
            raise
        if stored := [each for index, each in enumerate(messages) if index not in refused]:
            # The message itself is stored, so a refusal of its spare must not be reported as its own.
            with suppress(Refused):
                self.parking.park(address, stored)
        return refused

    def put_back(self, topic: Address, messages: Sequence[Waiting]) -> None:
        """Have the topic hold each again, for all but the groups that it has been taken for."""
        for refusal in self._delay(topic, messages).values():
            raise refusal

    def release(self, address: Address, messages: Sequence[Waiting]) -> dict[int, Refused]:
        """Send each to its address now, as the broker would have done."""
        if address.kind != "topic":
            return self._send_now(address, [each.record for each in messages])
        keyed = ((each.record.key, *each.encode({}, routed_by_key=True)) for each in messages)
        return self.writer().publish(names.way_out(address).forward, keyed, mandatory=False)

    def _store(
        self, exchange: str, first_queue: str, count: int, messages: Callable[[], Iterable[Outgoing]]
    ) -> dict[int, Refused]:
        end = steady_time() + min(topology.TO_START, self._session.deadline.left / 2)
        while True:
            refused = self.writer().publish(exchange, messages())
            # An empty queue that takes nothing may be one that another client is still creating.
            if len(refused) < count or self._session.ready(first_queue) or steady_time() > end:
                return refused
            time.sleep(0.05)

    def writer(self) -> Writer:
        self._session.check()
        if not self._writer or not self._writer.channel.pika.is_open:
            self._writer = Writer(self._session)
        return self._writer


def _is_only_for_unimq(address: Address, record: Record) -> bool:
    """Only unimq reads a group or causes a retry, so these can count on a keeper."""
    return address.kind == "group" or (address.kind == "queue" and record.attempt > 1)
