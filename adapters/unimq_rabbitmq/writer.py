"""Publishing with confirms, and telling a queue that is full from one that has lost its leader.

RabbitMQ answers both with the same nack. The second comes only to a channel that is new to the queue, and on
3.x that channel goes on asking the dead node. So a message is sent again, on another channel.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from pika.spec import Basic, BasicProperties

from unimq.port import Deadline, Missing, Refused, Unavailable
from unimq_rabbitmq import peers
from unimq_rabbitmq.session import Channel, Session

#: A routing key, properties and a body.
Outgoing = tuple[str, BasicProperties, bytes]
#: A message, with its place in the batch.
_Numbered = tuple[int, Outgoing]
#: So that the broker works on the start of a batch while the rest is encoded.
_FLUSH_EVERY = 50
#: An election takes about 0.2 s. They are few, since each attempt gives a topic's other groups a copy.
_PAUSES = (0.25, 0.75)
_PAUSES_IN_A_CLUSTER = (*_PAUSES, 2.0)
#: Elections take longer on a busy machine, or with many queues.
_MORE_WITH_A_NODE_DOWN = (4.0, 8.0)
#: For this long after an exchange has been found to lead to a full queue, its nacks are believed at once.
_STILL_FULL = 10.0
_SUSPICIOUS_SILENCE = 0.5
_FULL = "RabbitMQ refused the message. A queue may be at its length limit, or a classic queue's node be down"


class Writer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._full: dict[str, Deadline] = {}
        self._open()

    def _open(self) -> None:
        self._sent = 0
        self._unconfirmed: set[int] = set()
        self._nacked: list[int] = []
        self._returned_from = ""
        #: The exchanges and queues that have confirmed the start of a batch on this channel.
        self._proven: set[str] = set()
        self.channel = Channel(self._session)
        self.channel.pika.add_on_return_callback(self._on_return)
        self.channel.call("confirm_delivery", self._on_confirm)
        self._session.connection.writers[self.channel.pika.channel_number] = self._on_confirm

    def _renew(self) -> None:
        self.channel.close()
        self._open()

    def _on_return(self, _: object, method: Any, *__: object) -> None:
        self._returned_from = f"behind {method.exchange!r}" if method.exchange else repr(method.routing_key)

    def _on_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        tags = [tag for tag in self._unconfirmed if tag <= last] if frame.method.multiple else [last]
        self._unconfirmed.difference_update(tags)
        if isinstance(frame.method, Basic.Nack):
            self._nacked += tags

    def publish(
        self, exchange: str, messages: Iterable[Outgoing], mandatory: bool = True
    ) -> dict[int, Refused]:
        unstored: Iterable[_Numbered] = enumerate(messages)
        is_full = exchange in self._full and self._full[exchange].left
        for pause in () if is_full else self._pauses():
            if not (unstored := self._send_warily(exchange, iter(unstored), mandatory)):
                return {}
            self._renew()
            # Only a queue that has a leader shows its messages. Behind an exchange, we know no queue to ask.
            if not exchange and all(map(self._session.ready, {key for _, (key, _, _) in unstored})):
                break
            self._rest(pause)
        if refused := self._send(exchange, iter(unstored), mandatory):
            self._renew()
            if exchange:
                if not is_full and peers.most_are_down(self._session):
                    raise Unavailable("most of RabbitMQ's nodes are down, so its queues have no leader")
                self._full[exchange] = Deadline(_STILL_FULL)
        return {index: Refused(_FULL) for index, _ in refused}

    def _pauses(self) -> Iterator[float]:
        yield from _PAUSES_IN_A_CLUSTER if self._session.is_cluster else _PAUSES
        if peers.count_down(self._session):
            yield from _MORE_WITH_A_NODE_DOWN

    def _send_warily(self, exchange: str, unsent: Iterator[_Numbered], mandatory: bool) -> list[_Numbered]:
        """Returns what is not stored. At first one goes alone, or an election's end could reorder a batch."""
        if len(start := list(islice(unsent, 2))) < 2:
            return self._send(exchange, iter(start), mandatory)
        if (destination := exchange or start[0][1][0]) not in self._proven:
            if self._send(exchange, iter(start[:1]), mandatory):
                return [*start, *unsent]
            self._proven.add(destination)
            del start[0]
        return self._send(exchange, chain(start, unsent), mandatory)

    def _send(self, exchange: str, unsent: Iterator[_Numbered], mandatory: bool) -> list[_Numbered]:
        """Returns those that got a nack."""
        self.channel.check()
        first, self._nacked, self._returned_from = self._sent + 1, [], ""
        sent: list[_Numbered] = []
        marshal = self.channel.pika._marshal_publish
        while some := list(islice(unsent, _FLUSH_EVERY)):
            if sent:
                self._session.turn(0)
                self.channel.check()
            frames = [marshal(exchange, key, body, about, mandatory) for _, (key, about, body) in some]
            self._session.connection.write(b"".join(chain.from_iterable(frames)))
            self._unconfirmed.update(range(self._sent + 1, self._sent + 1 + len(some)))
            self._sent += len(some)
            sent += some
        if self._session.is_cluster:
            self._check_not_stuck()
        self.channel.wait(lambda: not self._unconfirmed)
        if self._returned_from:
            raise Missing(f"the queue {self._returned_from} does not exist")
        return [sent[tag - first] for tag in sorted(self._nacked)] if self._nacked else []

    def _check_not_stuck(self) -> None:
        """A channel that a queue knows follows its new leader. A new one waits for the frozen one instead."""
        silence = Deadline(_SUSPICIOUS_SILENCE)
        self.channel.wait(lambda: not (self._unconfirmed and silence.left))
        if self._unconfirmed:
            self.channel.ask("basic_qos")
            # Once another channel has answered, it is not the network that is slow.
            self._session.call("basic_qos")
            self.channel.answer(briefly=True)

    def _rest(self, seconds: float) -> None:
        rest = Deadline(min(seconds, self._session.deadline.left / 2))
        self._session.wait(lambda: not rest.left)
