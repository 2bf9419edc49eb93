"""One channel that publishes with confirms."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from pika.spec import Basic, BasicProperties

from unimq.port import Missing, Refused
from unimq_rabbitmq.session import Channel, Session

#: A routing key, properties and a body.
Outgoing = tuple[str, BasicProperties, bytes]
#: So that the broker works on the start of a batch while the rest is encoded.
_FLUSH_EVERY = 50


class Writer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sent = 0
        self._unconfirmed: set[int] = set()
        self._refused: list[int] = []
        self._returned_from = ""
        self.channel = Channel(session)
        self.channel.pika.add_on_return_callback(self._on_return)
        self.channel.call("confirm_delivery", self._on_confirm)
        session.connection.writers[self.channel.pika.channel_number] = self._on_confirm

    def _on_return(self, _: object, method: Any, *__: object) -> None:
        self._returned_from = f"behind {method.exchange!r}" if method.exchange else repr(method.routing_key)

    def _on_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        tags = [tag for tag in self._unconfirmed if tag <= last] if frame.method.multiple else [last]
        self._unconfirmed.difference_update(tags)
        if isinstance(frame.method, Basic.Nack):
            self._refused += tags

    def publish(
        self, exchange: str, messages: Iterable[Outgoing], mandatory: bool = True
    ) -> dict[int, Refused]:
        self.channel.check()
        first, self._refused, self._returned_from = self._sent + 1, [], ""
        unsent, marshal = iter(messages), self.channel.pika._marshal_publish
        while some := list(islice(unsent, _FLUSH_EVERY)):
            if self._sent >= first:
                self._session.turn(0)
                self.channel.check()
            frames = [marshal(exchange, key, body, about, mandatory) for key, about, body in some]
            self._session.connection.write(b"".join(chain.from_iterable(frames)))
            self._unconfirmed.update(range(self._sent + 1, self._sent + 1 + len(some)))
            self._sent += len(some)
        self.channel.wait(lambda: not self._unconfirmed)
        if self._returned_from:
            raise Missing(f"the queue {self._returned_from} does not exist")
        return {
            tag - first: Refused("RabbitMQ refused the message. A queue may be at its length limit")
            for tag in self._refused
        }
