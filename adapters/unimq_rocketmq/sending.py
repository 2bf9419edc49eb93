"""Choosing a queue for each message, and sending in batches."""

import random
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from unimq.port import Error, Missing, Refused, StoredWeakly, Unavailable
from unimq.record import Record, now_ms
from unimq_rocketmq import codec, order_keys
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.order_keys import Slot
from unimq_rocketmq.remoting import Channel, Code, Reply, Request, Status

#: A publisher stays on one queue this long, so that a small flow arrives in the order it was sent.
_MESSAGES_PER_TURN = 1000
_BATCH_BYTES = 4_000_000
#: The broker refuses a timer of over three days. The core sends a message back for what remains.
_LONGEST_TIMER_MS = 24 * 3600 * 1000
#: The broker gives up on a send that has been queued for 200 ms.
_TIMERS_AT_ONCE = 64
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


_Line = deque[tuple[Slot, Batch]]


def send(cluster: Cluster, topic: str, records: Sequence[Record]) -> dict[int, Error]:
    """After an error the core sends the same records again, so those that were stored are remembered."""
    shares = {share.master: share for share in cluster.route(topic) if share.write_queues}
    if not shares:
        raise Refused(f"the RocketMQ topic {topic!r} is not writable")
    memory = cluster.endpoint.memory
    outcomes: dict[int, Error | None] = {}
    if earlier := memory.pop(("stored", topic), None):
        outcomes = {i: earlier[id(record)][1] for i, record in enumerate(records) if id(record) in earlier}
    try:
        _send_lines(cluster, topic, shares, _lines(cluster, topic, shares, records, outcomes), outcomes)
    except Error as error:
        # Each record is held too, so that no other takes its id().
        memory["stored", topic] = {
            id(records[index]): (records[index], outcome)
            for index, outcome in outcomes.items()
            if not outcome or isinstance(outcome, StoredWeakly)
        }
        if len(shares) > 1:
            # Another master may take what this one does not.
            memory["sent", topic] = memory.get(("sent", topic), 0) + _MESSAGES_PER_TURN
        if isinstance(error, Missing):
            cluster.forget(topic)
        raise
    return {index: error for index, error in outcomes.items() if error}


def _lines(
    cluster: Cluster,
    topic: str,
    shares: dict[str, Share],
    records: Sequence[Record],
    outcomes: dict[int, Error | None],
) -> list[_Line]:
    """The broker reorders requests that are in flight together, so each line has one at a time."""
    by_slot: dict[Slot, list[int]] = {}
    keyed = order_keys.slots(cluster, topic) if any(record.order_key for record in records) else []
    free = _free_slot(cluster, topic, list(shares.values()), len(records))
    for index, record in enumerate(records):
        if index in outcomes:
            continue
        slot = keyed[zlib.crc32(record.order_key.encode()) % len(keyed)] if record.order_key else free
        if slot.master in shares:
            by_slot.setdefault(slot, []).append(index)
        else:
            # Raised, it would hold up everything else that this client publishes.
            outcomes[index] = Unavailable(f"the master {slot.master!r} is down, and an order key cannot move")
    lines: list[_Line] = []
    timers = []
    for slot, indexes in by_slot.items():
        lines.append(line := _Line())
        for batch in batches(records, indexes):
            if batch.is_timer:
                timers.append((slot, batch))
            else:
                line.append((slot, batch))
    return lines + [deque(timers[at::_TIMERS_AT_ONCE]) for at in range(min(len(timers), _TIMERS_AT_ONCE))]


def _send_lines(
    cluster: Cluster,
    topic: str,
    shares: dict[str, Share],
    lines: list[_Line],
    outcomes: dict[int, Error | None],
) -> None:
    while lines := [line for line in lines if line]:
        channels = [cluster.channel(shares[line[0][0].master].address) for line in lines]
        requests = [
            # An operator may have taken queues away since the order keys were fixed.
            batch.send(channel, topic, slot.queue % shares[slot.master].write_queues)
            for (slot, batch), channel in zip([line[0] for line in lines], channels, strict=True)
        ]
        problem, busy = None, ""
        # Every answer is heard before anything is raised, because each may say that its batch is stored.
        for line, channel, request in zip(lines, channels, requests, strict=True):
            try:
                if (reply := request.reply or channel.wait(request)).status == Status.BUSY:
                    busy = f"RocketMQ is too busy: {reply.remark}"
                else:
                    outcomes.update(dict.fromkeys(line[0][1].indexes, _outcome(reply)))
                    line.popleft()
            except (Unavailable, Missing) as error:
                problem = problem or error
        if problem:
            raise problem
        if busy:
            cluster.pause(0.005, busy)


def _outcome(reply: Reply) -> Error | None:
    """Raises what may pass, so that the batch is sent again."""
    if reply.status == Status.OK:
        return None
    if cause := STORED_WEAKLY.get(reply.status):
        return StoredWeakly(
            f"RocketMQ stored the message but {cause} (code {reply.status}). "
            "It will be delivered unless that master fails; with dedup it is safe to send again under its id"
        )
    if isinstance(error := reply.error(), Refused):
        return error
    if "timerWheelEnable" in reply.remark:
        return Refused(f"{error}. Delays and retries need timerWheelEnable=true")
    raise error


def _free_slot(cluster: Cluster, topic: str, shares: list[Share], count: int) -> Slot:
    memory = cluster.endpoint.memory
    sent = memory.get(("sent", topic)) or random.randrange(1, 1000) * _MESSAGES_PER_TURN
    memory["sent", topic] = sent + count
    turn = sent // _MESSAGES_PER_TURN
    for skipped in range(len(shares)):
        share = shares[(turn + skipped) % len(shares)]
        try:
            cluster.channel(share.address)
        except Unavailable:
            if skipped == len(shares) - 1:
                raise
        else:
            break
    return Slot(share.master, turn // len(shares) % share.write_queues)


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
