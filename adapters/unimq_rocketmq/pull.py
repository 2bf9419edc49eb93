"""Reading by offset, which changes nothing on the broker: broadcasts, and looking at dead letters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unimq.port import Deadline, Delivery, Loss
from unimq.record import Record, now_ms
from unimq_rocketmq import admin, codec, names, retention, topology
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.polling import Poller
from unimq_rocketmq.remoting import Channel, Reply, Request, Status

_WAIT_MS = 15_000


def _read(reply: Reply) -> tuple[list[Record], int]:
    """The records, and the offset to go on from."""
    records = [stored.record for stored in codec.decode(admin.pulled(reply).body)]
    return records, int(reply.fields["nextBeginOffset"])


def browse(cluster: Cluster, group: str, topic: str, limit: int) -> list[Record]:
    def oldest(share: Share) -> list[Record]:
        channel, found = cluster.channel(share.address), list[Record]()
        for queue, unread in enumerate(admin.unread(cluster, share, group, topic)):
            offset, enough = unread.start, len(found) + limit
            while offset < unread.stop and len(found) < enough:
                records, following = _read(channel.wait(admin.pull(channel, group, topic, queue, offset)))
                found += records
                offset = max(following, offset + 1)
        return found

    shares = cluster.route(topic, fresh=True)
    found = [record for records in cluster.on_each(shares, oldest).values() for record in records]
    if len(shares) > 1:
        found.sort(key=lambda record: record.failed_at)
    return found[:limit]


@dataclass
class _Cursor:
    channel: Channel
    master: str
    topic: str
    queue: int
    offset: int
    request: Request | None = None


class Broadcast(Poller[list[_Cursor]]):
    def __init__(self, cluster: Cluster, topics: list[str], losses: list[Loss]) -> None:
        self._held = 0
        #: By master and queue. A replica has its master's offsets, so it goes on from there.
        self._left_at: dict[tuple[str, int], int] = {}
        self._to_fail_over = Deadline(0)
        self._began_ms, began_ms = 0, now_ms()
        super().__init__(cluster, topics, losses)
        self._began_ms = began_ms

    def _new_feed(self, topic: str, share: Share, channel: Channel) -> list[_Cursor]:
        if self._began_ms:
            topology.ensure_topic(self._cluster, topic)
        admin.require_group(channel, names.BROADCAST_GROUP, topic)
        if self._began_ms:
            # Publishers may have found this master first.
            starts = admin.offsets_at(channel, topic, share.read_queues, self._began_ms)
        else:
            starts = admin.max_offsets(self._cluster, channel, topic, share.read_queues)
        # A master whose number of queues has changed comes here again.
        read = {it.queue for feed in self._feeds.values() for it in feed if it.channel is channel}
        return [
            _Cursor(channel, share.master, topic, queue, self._left_at.get((share.master, queue), start))
            for queue, start in enumerate(starts)
            if queue not in read
        ]

    def _can_go_on(self) -> bool:
        """To subscribe again would miss what is published meanwhile, so it waits for a replica here."""
        if self._feeds and self._cluster.replicated:
            self._to_fail_over.reset(self._cluster.endpoint.patience)
        return super()._can_go_on() or bool(self._to_fail_over.left)

    def _drop(self, feed: list[_Cursor]) -> None:
        self._left_at |= {(cursor.master, cursor.queue): cursor.offset for cursor in feed}

    def _ask(self, prefetch: int) -> None:
        for feed in self._feeds.values():
            for cursor in feed:
                if not cursor.request and self._held < prefetch:
                    cursor.request = admin.pull(
                        cursor.channel,
                        names.BROADCAST_GROUP,
                        cursor.topic,
                        cursor.queue,
                        cursor.offset,
                        _WAIT_MS,
                    )

    def _collect(self) -> list[Delivery]:
        deliveries = []
        for feed in self._feeds.values():
            for cursor in feed:
                if cursor.request and (reply := cursor.request.reply):
                    cursor.request = None
                    if reply.status != Status.BUSY:
                        if (
                            gap := int(reply.fields.get("minOffset", 0)) - cursor.offset
                        ) > 0 and not reply.body:
                            self._losses.append(Loss(gap, retention.CAUSE))
                        records, cursor.offset = _read(reply)
                        deliveries += [Delivery(record, None) for record in records]
        self._held += len(deliveries)
        return deliveries

    def ack(self, receipts: Sequence[Any]) -> None:
        self._held -= len(receipts)
