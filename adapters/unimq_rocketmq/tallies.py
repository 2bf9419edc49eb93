"""Counts of crashes, kept as a group's offsets in queues that its dead letters' topic does not have.

An offset cannot be deleted, so tokens share a fixed set of slots. Each token may use either of two.
"""

from typing import NamedTuple

from unimq.port import Address
from unimq_rocketmq import admin, names
from unimq_rocketmq.cluster import Cluster

_FIRST_QUEUE = 1000
_SLOTS = 256
_COUNTS = 256


class _Slot(NamedTuple):
    queue: int
    owner: int
    tally: int


class Tally:
    """One token's count, as it was read from the broker or last set."""

    def __init__(self, cluster: Cluster, address: Address, token: str) -> None:
        self.name = address, token
        self._group, self._topic = names.consumer_group(address), names.target(address.dead_letters)
        # While the first master is away, counts start again on the next.
        masters = [share.address for share in cluster.route(self._topic)]
        self._cluster, self._master = cluster, min(masters, key=cluster.links.is_silent)
        self._owner = int(token[:12], 16)
        first = int(token[-8:], 16)
        second = first + 1 + int(token[-16:-8], 16) % (_SLOTS - 1)
        queues = [_FIRST_QUEUE + number % _SLOTS for number in (first, second)]
        offsets = admin.get_offsets(cluster.channel(self._master), self._group, self._topic, queues)
        slots = [_Slot(q, *divmod(offset or 0, _COUNTS)) for q, offset in zip(queues, offsets, strict=True)]
        own = [slot for slot in slots if slot.owner == self._owner and slot.tally]
        # If others use both, the message that has killed fewer consumers gives way.
        slot = min(own or slots, key=lambda slot: slot.tally)
        self._queue, self.count = slot.queue, slot.tally if own else 0

    def set(self, count: int) -> None:
        if count != self.count:
            channel, offset = self._cluster.channel(self._master), self._owner * _COUNTS + count
            admin.set_offset(channel, self._group, self._topic, self._queue, offset)
            self.count = count
