"""One channel that consumes from one queue."""

from collections.abc import Iterator, Sequence
from typing import Any

from unimq.port import Delivery, Error, Unavailable, steady_time
from unimq_rabbitmq import codec
from unimq_rabbitmq.session import Channel, Session

WIDEST = 65_535


class Reader:
    def __init__(self, session: Session, queue: str) -> None:
        self.queue = queue
        self.window = 0
        self.arrived: list[Delivery] = []
        self._session = session
        self._cancelled = False
        self._acked_through = 0
        self._acked_beyond: set[int] = set()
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
        record = codec.decode(method, properties, body)
        self.arrived.append(Delivery(record, method.delivery_tag, method.redelivered))

    def _on_frames(self, frame: Any, header: Any, body: bytes) -> None:
        self._on_message(frame.method, header.properties, body)
        if error := header.decode_error:
            self.arrived[-1].record.unreadable = f"its properties are left out, as {error}"

    def fetch(self, timeout: float) -> list[Delivery]:
        self._session.turn(0 if self.arrived else timeout)
        self._check()
        arrived, self.arrived = self.arrived, []
        return arrived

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
            raise Unavailable(f"the queue {self.queue!r} was deleted")

    def ack(self, tags: Sequence[int]) -> None:
        """One frame covers every tag that has no unacknowledged one before it."""
        self._check()
        self._acked_beyond.update(tags)
        while self._acked_through + 1 in self._acked_beyond:
            self._acked_through += 1
            self._acked_beyond.remove(self._acked_through)
        if covered := [tag for tag in tags if tag <= self._acked_through]:
            self._channel.pika.basic_ack(max(covered), multiple=True)
        for tag in tags:
            if tag > self._acked_through:
                self._channel.pika.basic_ack(tag)

    def leave(self) -> None:
        if self._channel.pika.is_open:
            self._channel.close()
        del self._session.connection.readers[self._channel.pika.channel_number]

    def close(self) -> None:
        """Return once the queue has the unacknowledged messages back."""
        consumers = self._channel.call("queue_declare", self.queue, passive=True).consumer_count
        self.leave()
        end = steady_time() + 0.5
        while self._session.call("queue_declare", self.queue, passive=True).consumer_count >= consumers:
            if steady_time() > end:
                return
            self._session.turn(0.002)
