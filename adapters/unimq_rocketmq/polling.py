"""What both ways of reading share: a feed for each master of each topic, kept up to date."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from unimq.port import Delivery, Loss, Unavailable, steady_time
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.remoting import Channel

F = TypeVar("F")


class Poller(ABC, Generic[F]):
    def __init__(self, cluster: Cluster, topics: list[str], losses: list[Loss]) -> None:
        self._losses = losses
        self._cluster = cluster
        self._topics = topics
        self._feeds: dict[tuple[str, Share], F] = {}
        self._channels: set[Channel] = set()
        self._add_feeds(fresh=True)

    @abstractmethod
    def _new_feed(self, topic: str, share: Share, channel: Channel) -> F: ...

    @abstractmethod
    def _ask(self, prefetch: int) -> None:
        """Send whichever requests are called for."""

    @abstractmethod
    def _collect(self) -> list[Delivery]: ...

    @abstractmethod
    def ack(self, receipts: Sequence[Any]) -> None: ...

    def finish(self) -> None:
        pass

    def _add_feeds(self, *, fresh: bool) -> None:
        self._routed_at = steady_time()
        for topic in self._topics:
            problem = ""
            shares = [share for share in self._cluster.route(topic, fresh=fresh) if share.read_queues]
            for share in shares:
                if (topic, share) not in self._feeds:
                    # One master being down must not stop the others. It is tried again later.
                    try:
                        channel = self._cluster.channel(share.address)
                        self._feeds[topic, share] = self._new_feed(topic, share, channel)
                        self._channels.add(channel)
                    except Unavailable as error:
                        problem = f": {error}"
            if not any(known == topic for known, _ in self._feeds):
                raise Unavailable(f"no master of the RocketMQ topic {topic!r} can be read{problem}")

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        heartbeat = self._cluster.endpoint.heartbeat
        if steady_time() - self._routed_at > heartbeat:
            self._add_feeds(fresh=False)
            # Replies that came while the name server answered would not end the wait below.
            for channel in self._channels:
                channel.read()
        if not (deliveries := self._collect()):
            self._ask(prefetch)
            for channel in self._channels:
                if steady_time() - channel.stream.spoke_at > heartbeat / 2:
                    channel.ping()
            self._listen(min(timeout, heartbeat / 4))
            deliveries = self._collect()
        self._ask(prefetch)
        return deliveries

    def _listen(self, timeout: float) -> None:
        self._cluster.network.idle(timeout)
        for channel in self._channels:
            channel.read()
            self._cluster.network.check(channel.stream)
