"""What queues and topics have in common: being published to."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from itertools import takewhile
from typing import Unpack

from unimq._api.engines import Engines
from unimq._api.outgoing import Outgoing, PublishOptions, to_record
from unimq._engine.engine import Engine
from unimq._engine.send_queue import BATCH_BYTES, BATCH_MESSAGES, PendingSend
from unimq._model.address import Address
from unimq._model.clock import Clock
from unimq._model.errors import Error, InvalidMessage
from unimq.record import Record


class Handle:
    """An address on a client."""

    def __init__(self, engines: Engines, address: Address) -> None:
        self._engines = engines
        self._address = address

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._address.path!r}>"


class Publishing(Handle):
    def publish(self, body: object, **options: Unpack[PublishOptions]) -> str:
        """Send a message and wait until the broker has stored it. Returns its ID.

        The options are `key`, `headers`, `content_type`, `id`, `order_key`, `delay` and `ttl`.
        A received `Message` is sent as it came, but for the options given.
        """
        engine = self._engines.current
        records = [one_record(body, options, engine.clock)]
        if not engine.telemetry.on:
            engine.mark_echoes(self._address, records)
            return engine.send_queue.publish(self._address, records)
        engine.send_queue.refuse_own_thread()
        return engine.send_queue.wait(submit_records(engine, self._address, records))

    def submit(self, body: object, **options: Unpack[PublishOptions]) -> Future[str]:
        """Like `publish`, but it blocks only while too many messages are unconfirmed."""
        engine = self._engines.current
        return submit_records(engine, self._address, [one_record(body, options, engine.clock)])

    def publish_many(self, items: Iterable[object]) -> list[str]:
        """Publish bodies or `Outgoing`s in batches. A collection is checked whole before any is sent."""
        return publish_many(self._engines.current, self._address, items, bool)


def submit_records(
    engine: Engine, address: Address, records: list[Record], *, wait_for_room: bool = True
) -> PendingSend:
    engine.mark_echoes(address, records)
    if not engine.telemetry.on:
        return engine.send_queue.submit(address, records, wait_for_room=wait_for_room)
    end_span = engine.telemetry.sending(address, records)
    try:
        pending = engine.send_queue.submit(address, records, wait_for_room=wait_for_room)
    except BaseException as error:
        end_span(error)
        raise
    pending.add_done_callback(lambda done: end_span(done.exception()))
    return pending


def publish_many(
    engine: Engine, address: Address, items: Iterable[object], cancelled: Callable[[], bool]
) -> list[str]:
    if isinstance(items, str | bytes | bytearray | Mapping) or not isinstance(items, Iterable):
        raise InvalidMessage(f"publish_many takes an iterable of messages, not one {type(items).__name__}")
    engine.send_queue.refuse_own_thread()
    batches: Iterable[list[Record]] = _batches(items, engine.clock)
    if isinstance(items, Collection):
        batches = list(batches)
    confirmed: list[str] = []
    pending: deque[tuple[PendingSend, list[str]]] = deque()

    def confirm(everything: bool) -> None:
        while pending and (everything or pending[0][0].done()):
            engine.send_queue.wait(pending[0][0])
            confirmed.extend(pending.popleft()[1])

    try:
        try:
            for batch in takewhile(lambda _: not cancelled(), batches):
                pending.append((submit_records(engine, address, batch), [record.id for record in batch]))
                confirm(everything=False)
        finally:
            confirm(everything=True)
    except Error as error:
        raise type(error)(f"{error} (the first {len(confirmed)} messages were confirmed)") from None
    return confirmed


def one_record(body: object, options: PublishOptions, clock: Clock) -> Record:
    if not isinstance(body, Outgoing):
        return to_record(Outgoing(body, **options), clock)
    if options:
        raise InvalidMessage("an Outgoing carries its own options")
    return to_record(body, clock)


def _batches(items: Iterable[object], clock: Clock) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for index, item in enumerate(items):
        try:
            record = one_record(item, {}, clock)
        except InvalidMessage as error:
            if batch:
                yield batch
            raise InvalidMessage(f"item {index}: {error}") from None
        if batch and (len(batch) == BATCH_MESSAGES or size + len(record.body) > BATCH_BYTES):
            yield batch
            batch, size = [], 0
        batch.append(record)
        size += len(record.body)
    if batch:
        yield batch
