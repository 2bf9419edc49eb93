"""Reading by offset, which changes nothing on the broker: broadcasts, and looking at dead letters."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from unimq.port import Delivery, Loss
from unimq.record import Record
from unimq_rocketmq import admin, codec, names, retention
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.polling import Poller
from unimq_rocketmq.remoting import Channel, Reply, Request, Status

_WAIT_MS = 15_000


def _read(reply: Reply) -> tuple[list[Record], int]:
    """The records, and the offset to go on from."""
    records = [stored.record for stored in codec.decode(admin.pulled(reply).body)]
    return records, int(reply.fields["nextBeginOffset"])


def browse(cluster: Cluster, group: str, topic: str, limit: int) -> list[Record]:
    found: list[Record] = []
    shares = cluster.route(topic, fresh=True)
    for share in shares:
        channel = cluster.channel(share.address)
        for queue, unread in enumerate(admin.unread(cluster, share, group, topic)):
            offset, enough = unread.start, len(found) + limit
            while offset < unread.stop and len(found) < enough:
                records, following = _read(channel.wait(admin.pull(channel, group, topic, queue, offset)))
                found += records
                offset = max(following, offset + 1)
    if len(shares) > 1:
        found.sort(key=lambda record: record.failed_at)
    return found[:limit]


@dataclass
class _Cursor:
    channel: Channel
    topic: str
    queue: int
    offset: int
    request: Request | None = None


class Broadcast(Poller[list[_Cursor]]):
    _held = 0

    def _new_feed(self, topic: str, share: Share, channel: Channel) -> list[_Cursor]:
        admin.require_group(channel, names.BROADCAST_GROUP, topic)
        ends = admin.max_offsets(self._cluster, channel, topic, share.read_queues)
        # A master whose number of queues has changed comes here again.
        read = sum(len(feed) for (_, known), feed in self._feeds.items() if known.master == share.master)
        return [_Cursor(channel, topic, queue, end) for queue, end in enumerate(ends) if queue >= read]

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
