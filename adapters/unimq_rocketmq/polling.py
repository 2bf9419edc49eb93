"""What both ways of reading share: a feed for each master of each topic, kept up to date."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from unimq.port import Delivery, Loss, Unavailable, steady_time
from unimq_rocketmq import terms
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.remoting import Channel

F = TypeVar("F")

log = logging.getLogger("unimq")


class Poller(ABC, Generic[F]):
    def __init__(self, cluster: Cluster, topics: list[str], losses: list[Loss]) -> None:
        self._losses = losses
        self._cluster = cluster
        self._topics = topics
        self._feeds: dict[tuple[str, Share], F] = {}
        self._channels: dict[tuple[str, Share], Channel] = {}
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

    @abstractmethod
    def _drop(self, feed: F) -> None:
        """Its master is away, and the others go on."""

    def taken_back(self) -> Collection[Any]:
        return ()

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _can_go_on(self) -> bool:
        """With the channels that still work."""
        return {topic for (topic, _), it in self._channels.items() if not it.stream.failure} >= {
            *self._topics
        }

    def _drop_failed_feeds(self) -> None:
        failed = {key: it.stream.failure for key, it in self._channels.items() if it.stream.failure}
        if failed and not self._can_go_on():
            raise next(iter(failed.values()))
        for master, error in {share.master: error for (_, share), error in failed.items()}.items():
            log.warning("reading %s goes on without the master %r: %s", self._topics[0], master, error)
        for key in failed:
            del self._channels[key]
            self._drop(self._feeds.pop(key))

    def _add_feeds(self, *, fresh: bool) -> None:
        self._routed_at = steady_time()
        for topic in self._topics:
            problem = ""
            shares = [share for share in self._cluster.route(topic, fresh=fresh) if share.read_queues]
            for share in shares:
                if (topic, share) not in self._feeds:
                    # One master being down must not stop the others. It is tried again later.
                    try:
                        terms.begin(self._cluster, share)
                        channel = self._cluster.channel(share.address)
                        self._feeds[topic, share] = self._new_feed(topic, share, channel)
                        self._channels[topic, share] = channel
                    except Unavailable as error:
                        problem = f": {error}"
            if not any(known == topic for known, _ in self._feeds) and (fresh or not self._can_go_on()):
                raise Unavailable(f"no master of the RocketMQ topic {topic!r} can be read{problem}")

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        heartbeat = self._cluster.endpoint.heartbeat
        self._drop_failed_feeds()
        if steady_time() - self._routed_at > self._cluster.trust:
            self._add_feeds(fresh=False)
            # Replies that came while the name server answered would not end the wait below.
            for channel in self._channels.values():
                channel.read()
        if not (deliveries := self._collect()):
            self._ask(prefetch)
            for channel in self._channels.values():
                if steady_time() - channel.stream.spoke_at > heartbeat / 2:
                    channel.ping()
            self._listen(min(timeout, self._cluster.trust / 4))
            deliveries = self._collect()
        self._ask(prefetch)
        return deliveries

    def _listen(self, timeout: float) -> None:
        self._cluster.network.idle(timeout)
        for channel in self._channels.values():
            # A failure stays with its stream. A frozen master is not given up early: it holds up no other,
            # and when it thaws it would lease messages to polls that nobody hears.
            with suppress(Unavailable):
                channel.read()
                self._cluster.network.check(channel.stream)
