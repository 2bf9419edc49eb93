"""The queues over which a topic's order keys are spread.

A key that moved would overtake its earlier messages, and the name server forgets a master that is down.
So the list is fixed when it is first needed, and each of the topic's masters keeps it.
"""

import json
import zlib
from contextlib import suppress
from typing import NamedTuple

from unimq.port import Error, Refused, Unavailable, steady_time
from unimq_rocketmq import admin, names
from unimq_rocketmq.cluster import Cluster
from unimq_rocketmq.shelf import Shelf

_SHELF = 1000
#: In heartbeats.
_READ_AGAIN = 6


class Slot(NamedTuple):
    master: str
    queue: int


def slots(cluster: Cluster, topic: str) -> list[Slot]:
    memory = cluster.endpoint.memory
    read_at, queues = memory.get(("queues", topic), (0, {}))
    if not queues:
        queues = fix(cluster, topic)
    elif steady_time() - read_at > _READ_AGAIN * cluster.endpoint.heartbeat:
        with suppress(Unavailable):
            queues = fix(cluster, topic)
    return [Slot(master, queue) for master, count in sorted(queues.items()) for queue in range(count)]


def fix(cluster: Cluster, topic: str, *, is_new: bool = False) -> dict[str, int]:
    """Each master's number of queues. Whoever made the topic knows best, as others may have seen half."""
    shares = cluster.route(topic)
    found: dict[Shelf, bytes] = {}
    problem = None
    for share in shares:
        try:
            shelf = Shelf(cluster.channel(share.address), names.ORDER_GROUP, topic, _SHELF)
            found[shelf] = shelf.load()
        except Refused:
            pass
        except Unavailable as error:
            problem = error
    if problem and not found:
        raise problem

    queues = {share.master: share.write_queues for share in shares if share.write_queues}
    if any(found.values()) and not is_new:
        queues = json.loads(max(found.values(), key=lambda data: (len(data), data)))
    data = json.dumps(queues, sort_keys=True).encode()
    is_kept = data in found.values()
    for shelf in [shelf for shelf in found if queues and found[shelf] != data]:
        with suppress(Error):
            admin.require_group(shelf.channel, shelf.group, topic)
            shelf.store(data, zlib.crc32(data))
            is_kept = True
    memory = cluster.endpoint.memory
    if not is_kept:
        # A user who may not keep the list can at least remember the masters that it has seen.
        queues = memory.get(("queues", topic), (0, {}))[1] | queues
    memory["queues", topic] = steady_time(), queues
    return queues
