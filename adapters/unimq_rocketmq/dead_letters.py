"""Keeping dead letters from retention, by moving them all to the end of their queue when the oldest is old.

A replay that met such a move could miss letters, so those who take letters share a lock against it.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from unimq.port import Address, Deadline, Error
from unimq.record import new_id, now_ms
from unimq_rocketmq import admin, batching, names
from unimq_rocketmq.chores import Steps
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.leases import Lease, Reader
from unimq_rocketmq.locks import Lock
from unimq_rocketmq.remoting import BATCH, Code, Status

T = TypeVar("T")

#: For a user who cannot read fileReservedTime: a quarter of the shortest that RocketMQ ships with.
_OLD = 12 * 3600
#: For each real queue, the offset at which the last move ends is kept this many queues higher.
_GOAL = 3000
_TO_STALL = 1.0


def readers_lock(reader: Reader) -> Lock:
    return Lock(reader.channel, reader.topic, "letters", "readers")


class Keeper:
    """Of the dead letters on one master."""

    def __init__(self, reader: Reader, queues: int, lease: float, closing: Deadline) -> None:
        self._reader, self._queues, self._lease, self._closing = reader, queues, lease, closing
        self._lock = readers_lock(reader)._replace(owner=new_id())
        self._old: float | None = None

    def keep(self) -> Steps[None]:
        for queue in range(self._queues):
            if (yield from self._due(queue)) and (yield from self._lock.take()):
                try:
                    # Another consumer may have done it meanwhile.
                    yield from self._move(queue, (yield from self._due(queue)))
                except Error:
                    yield from self._lock.release()
                    raise
                yield from self._lock.release()

    def _due(self, queue: int) -> Steps[range]:
        """The offsets to move. A move that was cut short is finished first, which restores the order."""
        channel, group, topic = self._reader.channel, self._reader.group, self._reader.topic
        places = admin.ask_offsets(channel, group, topic, [queue, _GOAL + queue])
        replies = yield places + admin.ask_ends(channel, topic, [queue])
        offset, goal, end = (admin.offset_in(reply) or 0 for reply in replies)
        while offset < end:
            [reply] = yield [admin.pull(channel, group, topic, queue, offset, most=1)]
            if admin.pulled(reply).body:
                if offset < goal <= end:
                    return range(offset, goal)
                return range(offset, end if (yield from self._is_old(reply.body)) else offset)
            offset = max(offset + 1, int(reply.fields["nextBeginOffset"]))
        return range(0)

    def _is_old(self, message: bytes) -> Steps[bool]:
        if self._old is None:
            [reply] = yield [self._reader.channel.request(Code.SETTINGS)]
            hours = admin.settings_in(reply).get("fileReservedTime")
            self._old = max(int(hours) * 3600 / 4, self._lease) if hours else _OLD
        # The time at which it was sent to this queue, which each move renews.
        [born_at] = struct.unpack_from(">q", message, 40)
        return bool(now_ms() - born_at > self._old * 1000)

    def _move(self, queue: int, offsets: range) -> Steps[None]:
        reader = self._reader
        if offsets:
            yield admin.ask_to_set(reader.channel, reader.group, reader.topic, {_GOAL + queue: offsets.stop})
        while offsets and self._closing.left and (yield from self._lock.take()):
            [reply] = yield [reader.pop(min(len(offsets), BATCH), self._lease, 0, ordered=True, queue=queue)]
            if reply.status != Status.OK:
                return
            leases = reader.leases_in(reply)
            for batch in batching.batches([lease.record for lease in leases], range(len(leases))):
                [reply] = yield [batch.send(reader.channel, reader.topic, queue)]
                if reply.status != Status.OK and reply.status not in batching.STORED_WEAKLY:
                    yield [lease.change(0) for lease in leases if not lease.acked]
                    raise reply.error()
                yield from self._acknowledge([leases[index] for index in batch.indexes])
            offsets = range(leases[-1].offset + 1, offsets.stop)

    def _acknowledge(self, leases: list[Lease]) -> Steps[None]:
        body = self._reader.acknowledgement(leases)
        while True:
            [reply] = yield [self._reader.channel.request(Code.BATCH_ACK, body=body)]
            if reply.status != Status.BUSY:
                break
        reply.ok()
        for lease in leases:
            lease.acked = True


def at_rest(cluster: Cluster, address: Address, look: Callable[[], T]) -> T:
    """Look at the dead letters between moves, during which some are there twice and out of order.

    A move that has stalled, or that takes longer than the caller can wait, is not waited for.
    """
    patience, stalled = Deadline(cluster.deadline.left / 2), Deadline(_TO_STALL)
    before = _moves(cluster, address)
    while patience.left and stalled.left:
        if is_at_rest := not any(before):
            seen = look()
        else:
            cluster.pause(0.02, "the dead letters are being moved")
        after = _moves(cluster, address)
        if is_at_rest and [move.stop for move in before] == [move.stop for move in after]:
            return seen
        if before != after or is_at_rest:
            stalled.reset(_TO_STALL)
        before = after
    return look()


def _moves(cluster: Cluster, address: Address) -> list[range]:
    """What is left of the last move in each queue."""
    group, topic = names.consumer_group(address), names.target(address)

    def on(share: Share) -> list[range]:
        channel, queues = cluster.channel(share.address), range(share.read_queues)
        places = [admin.get_offsets(channel, group, topic, [queue, _GOAL + queue]) for queue in queues]
        return [range(offset or 0, goal or 0) for offset, goal in places]

    return [move for moves in cluster.on_each(cluster.route(topic), on).values() for move in moves]


def copy_cursor(cluster: Cluster, reader: Reader, queues: int) -> None:
    """To the replicas, which would get it only seconds later, and bring back what was just taken."""
    with suppress(Error):
        for replica in cluster.replicas(reader.master):
            offsets = admin.group_offsets(reader.channel, reader.group, reader.topic, queues)
            known = {queue: offset for queue, offset in enumerate(offsets) if offset is not None}
            admin.set_offsets(replica, reader.group, reader.topic, known)
