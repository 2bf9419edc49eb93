"""Keeping a master's term from being empty.

Brokers under a controller compare their logs by the places where terms begin, and record no term that
begins where the last one did. So a master that freezes in an empty term keeps what it takes when it thaws,
in place of its successor's messages, and has lost those if it is promoted again.
"""

from unimq.record import Record, new_id, now_ms
from unimq_rocketmq.batching import batches
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.remoting import Code, Status


def begin(cluster: Cluster, share: Share) -> None:
    """Store one message if this master has stored none since it was elected, and if this user may."""
    if share.master not in cluster.replicated:
        return
    channel = cluster.channel(share.address)
    if (reply := channel.call(Code.EPOCHS)).status != Status.OK:
        return
    log = reply.json()
    if any(term["startOffset"] >= log["maxOffset"] for term in log["epochList"]):
        [batch] = batches([Record(new_id(), b"unimq", published_at=now_ms())], [0])
        # Every broker has a topic of its own name, for probes.
        channel.wait(batch.send(channel, share.master, 0))
