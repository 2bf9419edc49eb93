"""Finding an address's delayed messages in the broker's own log of timers.

A timer cannot be cancelled safely: the broker would cancel other groups' timers for the same ID too.
So the group's offset in that log marks what has been taken, and the timers still fire.
"""

from unimq.port import Address, TakeWaiting
from unimq.record import now_ms
from unimq_rocketmq import admin, codec, names
from unimq_rocketmq.cluster import Cluster

_BATCH = 500


def take_waiting(cluster: Cluster, address: Address, take: TakeWaiting) -> None:
    group, topics = names.consumer_group(address), names.sources(address)
    marks = [f"REAL_TOPIC\x01{topic}\x02".encode() for topic in topics]
    for master in sorted({share.address for topic in topics for share in cluster.route(topic, fresh=True)}):
        channel = cluster.channel(master)
        offset = admin.get_offset(channel, group, names.TIMERS, 0) or 0
        [end] = admin.max_offsets(cluster, channel, names.TIMERS, 1)
        while offset < end:
            records, size = [], 0
            for _ in range(_BATCH):
                reply = admin.pulled(channel.wait(admin.pull(channel, group, names.TIMERS, 0, offset)))
                offset = max(offset + 1, int(reply.fields["nextBeginOffset"]))
                # Every lease is a timer too, so most of the log is not worth decoding.
                if any(mark in reply.body for mark in marks):
                    size += len(reply.body)
                    records += [
                        stored.record
                        for stored in codec.decode(reply.body)
                        if stored.timer and stored.timer.topic in topics and stored.timer.fires_at > now_ms()
                    ]
                if offset >= end or len(records) >= _BATCH or size > 2_000_000:
                    break
            take(records)
            admin.set_offset(channel, group, names.TIMERS, 0, offset)
