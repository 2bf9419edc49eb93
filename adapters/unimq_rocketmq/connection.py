"""The port, on RocketMQ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from unimq.port import (
    Address,
    Connection,
    Deadline,
    Delivery,
    Depth,
    Endpoint,
    Error,
    Loss,
    TakeWaiting,
    Wanted,
)
from unimq.record import Record
from unimq_rocketmq import admin, dead_letters, names, notes, pull, sending, timers, topology
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.polling import Poller
from unimq_rocketmq.pop import Pop
from unimq_rocketmq.tallies import Tally

#: An idle broker needs up to 4 s, and a busy one longer.
_TO_NOTICE_A_LAPSE = 15
_CONFIRMS = {
    "SYNC_FLUSH": "once it is flushed to disk (SYNC_FLUSH)",
    "ASYNC_FLUSH": "BEFORE it is flushed to disk (ASYNC_FLUSH), which is not like for like",
}


class RocketMQConnection(Connection):
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        super().__init__(endpoint, deadline)
        self.cluster = Cluster(endpoint, deadline)
        self._poller: Poller[Any] | None = None
        self._losses: list[Loss] = []
        self._last_tally: Tally | None = None

    def open(self) -> None:
        self.cluster.ping()

    def ping(self) -> None:
        self.cluster.ping()

    def describe(self) -> tuple[str, str]:
        channels = [self.cluster.channel(address) for address in self.cluster.masters().values()]
        version = admin.statistics(channels[0]).get("brokerVersionDesc", "unknown")
        flushing = {admin.settings(channel).get("flushDiskType", "") for channel in channels}
        return version.removeprefix("V").replace("_", "."), _CONFIRMS.get(min(flushing), "unknown")

    def declare(self, address: Address) -> None:
        topology.declare(self.cluster, address)

    def delete(self, address: Address) -> None:
        topology.delete(self.cluster, address)

    def send(self, address: Address, records: Sequence[Record]) -> Mapping[int, Error]:
        return sending.send(self.cluster, address, records)

    def count(self, address: Address, wanted: Wanted | None) -> Depth:
        if address.dead:
            return dead_letters.at_rest(self.cluster, address, lambda: self._count(address, None))
        return self._count(address, wanted)

    def _count(self, address: Address, wanted: Wanted | None) -> Depth:
        cluster, group = self.cluster, names.consumer_group(address)

        def count_in(place: tuple[str, Share]) -> int:
            topic, share = place
            unread = admin.unread(cluster, share, group, topic)
            if not address.dead:
                unread.append(admin.lapsed(cluster.channel(share.address), group, topic))
            return sum(map(len, unread))

        places = [(topic, it) for topic in names.sources(address) for it in cluster.route(topic, fresh=True)]
        if wanted:
            return Depth(sum(map(count_in, places)), "at most")
        counts = cluster.on_each(places, count_in)
        return Depth(
            sum(counts.values()), "exactly" if len(counts) == len(places) and cluster.is_whole else "at least"
        )

    def browse(self, address: Address, limit: int) -> list[Record]:
        cluster, group, topic = self.cluster, names.consumer_group(address), names.target(address)
        return dead_letters.at_rest(cluster, address, lambda: pull.browse(cluster, group, topic, limit))

    def take_waiting(self, address: Address, take: TakeWaiting) -> int:
        timers.take_waiting(self.cluster, address, take)
        return 0

    def time_to_return(self, address: Address) -> float:
        return 0 if address.ordered else self.endpoint.patience + _TO_NOTICE_A_LAPSE

    def tally(self, address: Address, token: str) -> int:
        self._last_tally = Tally(self.cluster, address, token)
        return self._last_tally.count

    def set_tally(self, address: Address, token: str, count: int) -> None:
        # If another token came in between, it may have taken the slot that was free.
        if not (self._last_tally and self._last_tally.name == (address, token)):
            self._last_tally = Tally(self.cluster, address, token)
        self._last_tally.set(count)

    def note(self, address: Address) -> str:
        return notes.read(self.cluster, address)

    def update_note(self, address: Address, change: Callable[[str], str]) -> None:
        notes.update(self.cluster, address, change)

    def subscribe(self, address: Address, prefetch: int) -> None:
        if address.kind == "broadcast":
            topology.ensure_topic(self.cluster, topic := names.target(address))
            self._poller = pull.Broadcast(self.cluster, [topic], self._losses)
        else:
            self._poller = Pop(self.cluster, address, self._losses)

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        assert self._poller
        return self._poller.fetch(prefetch, timeout)

    def ack(self, receipts: Sequence[Any]) -> None:
        assert self._poller
        self._poller.ack(receipts)

    def taken_back(self) -> Collection[Any]:
        return self._poller.taken_back() if self._poller else ()

    def give_back(self, keep: Collection[Any]) -> None:
        assert isinstance(self._poller, Pop)
        self._poller.give_back(keep)

    def losses(self) -> Sequence[Loss]:
        losses = self._losses.copy()
        self._losses.clear()
        return losses

    def wake(self) -> None:
        self.cluster.network.wake()

    def finish(self) -> None:
        if self._poller:
            self._poller.finish()

    def close(self) -> None:
        if self._poller:
            self._poller.close()
        self.cluster.network.close()
