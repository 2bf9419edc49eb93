"""Where each record is published: to its queue or topic, or to wait."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from unimq.port import Address, Missing, Refused, steady_time
from unimq.record import Record, now_ms
from unimq_rabbitmq import codec, names, topology
from unimq_rabbitmq.delays import Routes
from unimq_rabbitmq.session import Session
from unimq_rabbitmq.writer import Outgoing, Writer


class Sender:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._writer: Writer | None = None
        self._routes = Routes(session)

    def send(self, address: Address, records: Sequence[Record]) -> Mapping[int, Refused]:
        now = now_ms()
        if not (later := [index for index, record in enumerate(records) if record.due > now]):
            return self._send_now(address, records)
        # These go first, since a queue that is missing makes the core send the whole batch again.
        refused = self._send_later(address, [records[index] for index in later], [set()] * len(later))
        refused = {later[index]: error for index, error in refused.items()}
        if rest := [index for index, record in enumerate(records) if record.due <= now]:
            others = self._send_now(address, [records[index] for index in rest])
            refused |= {rest[index]: error for index, error in others.items()}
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

    def _send_later(
        self, address: Address, records: Sequence[Record], taken_by: Sequence[set[str]]
    ) -> dict[int, Refused]:
        is_topic = address.kind == "topic"

        def encode(indexes: list[int]) -> Iterator[Outgoing]:
            for index in indexes:
                record, route = records[index], routes[index]
                properties, body = codec.encode(record, routed_by_key=is_topic)
                mark = {names.TAKEN_BY: " ".join(taken_by[index])} if taken_by[index] else {}
                properties.headers = {**(properties.headers or {}), **route.headers, **mark}
                key = record.key if is_topic else "" if route.exchange else route.first_queue
                yield key, properties, body

        refused: dict[int, Refused] = {}
        try:
            routes = self._routes.plan(address, [record.due for record in records])
            for exchange in {route.exchange for route in routes}:
                some = [index for index, route in enumerate(routes) if route.exchange == exchange]
                errors = self._store(exchange, routes[some[0]].first_queue, len(some), partial(encode, some))
                refused |= {some[index]: error for index, error in errors.items()}
        except Missing:
            self._routes.forget()
            raise
        return refused

    def put_back(self, topic: Address, records: Sequence[Record], taken_by: Sequence[set[str]]) -> None:
        """Have the topic hold each record again, for all but the groups that it has been taken for."""
        for refusal in self._send_later(topic, records, taken_by).values():
            raise refusal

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
