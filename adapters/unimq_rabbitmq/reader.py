"""One channel that consumes from one queue."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from unimq.port import Delivery, Error, Missing, Unavailable, steady_time
from unimq_rabbitmq import codec, names
from unimq_rabbitmq.session import HELD_TOO_LONG, Channel, Session

WIDEST = 65_535


class Reader:
    def __init__(self, session: Session, queue: str) -> None:
        self.queue = queue
        self.window = 0
        self.arrived: list[Delivery] = []
        #: By receipt, for the few messages that `unimq move` has taken for some groups.
        self.taken_by: dict[int, set[str]] = {}
        self._session = session
        self._cancelled = False
        self._fetched_through = self._settled_through = 0
        self._settled_beyond: set[int] = set()
        self._channel = Channel(session)
        self._channel.pika.add_on_cancel_callback(lambda _: setattr(self, "_cancelled", True))
        # pika's own would discard, for good, a message whose headers it cannot decode.
        self._channel.pika._on_deliver = self._on_frames
        session.connection.readers[self._channel.pika.channel_number] = self._on_message

    def widen(self, by: int) -> None:
        """A consumer's prefetch is fixed, so a wider window is one more consumer."""
        self._channel.call("basic_qos", prefetch_count=by)
        self._channel.call("basic_consume", self.queue, lambda *_: None)
        if self._session.version.startswith("3."):
            # If a deleted queue is back within a moment, 3.x moves the consumer there and then drops its
            # deliveries. A quorum queue refuses a channel with a shared limit, so we are cancelled instead.
            self._channel.call("basic_qos", prefetch_count=WIDEST, global_qos=True)
        self.window += by

    def _on_message(self, method: Any, properties: Any, body: bytes) -> None:
        if properties.headers and "unimq_due" in properties.headers:
            self._remove_route(method, properties.headers)
        record = codec.decode(method, properties, body)
        self.arrived.append(Delivery(record, method.delivery_tag, method.redelivered))

    def _remove_route(self, method: Any, headers: dict[Any, Any]) -> None:
        for name in [name for name in headers if str(name).startswith(names.AFTER)]:
            del headers[name]
        # Only the exchanges that delay a topic's messages have a slash. From any other, it is a stray copy.
        if (groups := headers.pop(names.TAKEN_BY, None)) and "/" in str(method.exchange):
            self.taken_by[method.delivery_tag] = set(str(groups).split())

    def _on_frames(self, frame: Any, header: Any, body: bytes) -> None:
        self._on_message(frame.method, header.properties, body)
        if error := header.decode_error:
            self.arrived[-1].record.unreadable = f"its properties are left out, as {error}"

    def fetch(self, timeout: float) -> list[Delivery]:
        self._session.idle(0 if self.arrived else timeout)
        return self.take()

    def take(self) -> list[Delivery]:
        """What has arrived so far."""
        self._check()
        if not self.arrived:
            return []
        if not self.window:
            # They were on their way from the queue to the channel when we cancelled.
            self._return(self._unsettled(after=self._fetched_through))
            return []
        arrived, self.arrived = self.arrived, []
        self._fetched_through = arrived[-1].receipt
        return arrived

    @property
    def has_news(self) -> bool:
        """Whether `take` would return something, or raise."""
        return bool(self.arrived) or self._cancelled or not self._channel.pika.is_open

    @property
    def is_stuck(self) -> bool:
        """Its channel waits for a silent node, and would not even close."""
        return self._channel.is_unanswered

    @property
    def held(self) -> int:
        return self._fetched_through - self._settled_through - len(self._settled_beyond)

    def give_back(self, keep: Collection[int]) -> None:
        """A delivery outlives its consumer, so what is kept can still be acknowledged."""
        self._stop()
        self._return(sorted(set(self._unsettled()).difference(keep)))
        self._session.turn(0)

    def cancel(self) -> list[int]:
        """Take no more. Returns the tags of all that is held."""
        self._stop()
        # What was on its way from the queue to the channel comes before this answer.
        self.census()
        return self._unsettled()

    def _stop(self) -> None:
        self._check()
        for consumer in self._channel.pika.consumer_tags:
            self._channel.call("basic_cancel", consumer)
        self.window = 0

    def _unsettled(self, after: int = 0) -> list[int]:
        last = self.arrived[-1].receipt if self.arrived else self._fetched_through
        tags = range(max(after, self._settled_through) + 1, last + 1)
        return [tag for tag in tags if tag not in self._settled_beyond]

    def _return(self, tags: Sequence[int]) -> None:
        if self.arrived:
            self._fetched_through, self.arrived = self.arrived[-1].receipt, []
        self._mark_settled(tags)
        for tag in tags:
            self._channel.pika.basic_nack(tag)

    def until_silence(self) -> Iterator[list[Delivery]]:
        heard_at = steady_time()
        while steady_time() - heard_at < 0.3:
            if deliveries := self.fetch(0.05):
                yield deliveries
                heard_at = steady_time()

    def _check(self) -> None:
        try:
            self._channel.check()
        except Error as error:
            raise Unavailable(str(error)) from None
        if self._cancelled:
            raise Unavailable(self._why_cancelled())

    def _why_cancelled(self) -> str:
        """The cancel gives no cause. Before 4.3, `consumer_timeout` closes the channel instead."""
        try:
            self.census()
        except Missing:
            return f"the queue {self.queue!r} was deleted"
        if self._session.is_at_least(4, 3) and self._unsettled():
            return HELD_TOO_LONG
        return f"the queue {self.queue!r} was deleted and declared again, or its node was lost"

    def ack(self, tags: Sequence[int]) -> None:
        """One frame covers every tag that has no unacknowledged one before it."""
        self._check()
        self._mark_settled(tags)
        if covered := [tag for tag in tags if tag <= self._settled_through]:
            self._channel.pika.basic_ack(max(covered), multiple=True)
        for tag in tags:
            if tag > self._settled_through:
                self._channel.pika.basic_ack(tag)

    def _mark_settled(self, tags: Sequence[int]) -> None:
        self._settled_beyond.update(tags)
        while self._settled_through + 1 in self._settled_beyond:
            self._settled_through += 1
            self._settled_beyond.remove(self._settled_through)

    def census(self) -> tuple[int, int]:
        """The queue's ready messages, and its consumers."""
        answer = self._channel.call("queue_declare", self.queue, passive=True)
        return answer.message_count, answer.consumer_count

    def leave(self) -> None:
        if self._channel.pika.is_open:
            self._channel.close()
        readers, number = self._session.connection.readers, self._channel.pika.channel_number
        # If the broker closed the channel, its number may be another's by now.
        if readers.get(number) == self._on_message:
            del readers[number]

    def close(self) -> None:
        """Return once the queue has the unacknowledged messages back."""
        if not (self.window or self._unsettled()):
            self.leave()
            return
        _, consumers = self.census()
        self.leave()
        end = steady_time() + 0.5
        while self._session.call("queue_declare", self.queue, passive=True).consumer_count >= consumers:
            if steady_time() > end:
                return
            self._session.turn(0.002)
