"""Packing records into requests."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from unimq.record import Record, now_ms
from unimq_rocketmq import codec
from unimq_rocketmq.remoting import Channel, Code, Request, Status

_BATCH_BYTES = 4_000_000
#: The broker refuses a timer of over three days. The core sends a message back for what remains.
_LONGEST_TIMER_MS = 24 * 3600 * 1000
STORED_WEAKLY: dict[int, str] = {
    Status.NOT_FLUSHED: "did not flush it to disk within syncFlushTimeout",
    Status.NO_REPLICA: "has no replica to copy it to",
    Status.NOT_COPIED: "could not copy it to a replica within slaveTimeout",
}


class Batch(NamedTuple):
    """What one request stores."""

    indexes: list[int]
    properties: str
    body: bytes
    is_timer: bool = False

    def send(self, channel: Channel, topic: str, queue: int, producer: str = "unimq") -> Request:
        many = len(self.indexes) > 1
        # With its own name as the template (c), a missing topic is an error and is not made with 4 queues.
        fields = {"a": producer, "b": topic, "c": topic, "d": 4, "e": queue, "f": 0, "g": now_ms(), "h": 0}
        fields |= {"i": self.properties, "j": 0, "m": "true" if many else "false"}
        return channel.request(Code.SEND_BATCH if many else Code.SEND, fields, self.body)


def batches(records: Sequence[Record], indexes: Iterable[int]) -> Iterator[Batch]:
    """A timer inside a batch is ignored, so delayed messages go singly."""
    batch: list[tuple[int, str, bytes]] = []
    size = 0
    for index in indexes:
        record = records[index]
        delay = record.due and min(max(0, record.due - now_ms()), _LONGEST_TIMER_MS)
        properties, body = codec.encode(record, delay)
        if delay:
            yield Batch([index], properties, body, is_timer=True)
            continue
        entry_size = 22 + len(body) + 4 * len(properties)
        if batch and size + entry_size > _BATCH_BYTES:
            yield _join(batch)
            batch, size = [], 0
        batch.append((index, properties, body))
        size += entry_size
    if batch:
        yield _join(batch)


def _join(batch: list[tuple[int, str, bytes]]) -> Batch:
    indexes = [index for index, _, _ in batch]
    if len(batch) == 1:
        return Batch(indexes, *batch[0][1:])
    return Batch(
        indexes, "", b"".join([codec.batch_entry(properties, body) for _, properties, body in batch])
    )
