"""The masters of one cluster, which of them hold a topic, and noticing that one has been replaced."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, TypeVar

from unimq.net import Network
from unimq.port import Deadline, Endpoint, Missing, Refused, Unavailable, steady_time
from unimq_rocketmq.links import Links
from unimq_rocketmq.name_servers import MASTER_ID, Brokers, NameServers
from unimq_rocketmq.remoting import QUIET, Channel, Code, Request, Status

K = TypeVar("K")
T = TypeVar("T")

_WRITABLE, _READABLE = 2, 4
#: How old a list of masters may be where one can be replaced or spared. No controller acts sooner.
_FRESH = 1.0


class Share(NamedTuple):
    """The part of a topic that one master holds."""

    master: str
    address: str
    read_queues: int
    write_queues: int


class Cluster:
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        self.endpoint = endpoint
        self.deadline = deadline
        self.network = Network(endpoint, deadline, quick_acks=False)
        self.links = Links(endpoint, self.network)
        self.name_servers = NameServers(endpoint, deadline, self.links)
        #: The last good list, by name. It outlives a name server's restart.
        self.brokers: dict[str, Brokers] = {}
        self._masters: dict[str, str] = {}
        self._listed_at = -math.inf
        #: The name of every master that this client has met, and of those among them that had a replica.
        self._met: set[str] = endpoint.memory.setdefault("masters", set())
        self.replicated: set[str] = endpoint.memory.setdefault("replicated", set())
        self._routes: dict[str, tuple[float, list[Share]]] = {}
        self._vouched: dict[str, Deadline] = {}

    @property
    def is_redundant(self) -> bool:
        """Whether work can go on without some broker."""
        return bool(self.replicated) or len(self._met) > 1

    @property
    def trust(self) -> float:
        """For how many seconds the list of masters is used."""
        return _FRESH if self.is_redundant else self.endpoint.heartbeat

    @property
    def is_whole(self) -> bool:
        """Whether every master that this client has met is listed."""
        return len(self._masters) == len(self._met)

    def channel(self, address: str) -> Channel:
        """To a master."""
        channel = self.links.channel(address, can_spare=self._can_spare(address))
        channel.when_quiet = self.watch
        return channel

    def _can_spare(self, address: str) -> bool:
        return len(self._masters) > 1 and any(
            other != address and not self.links.is_silent(other) for other in self._masters.values()
        )

    def watch(self, channel: Channel) -> None:
        """For a master that keeps a caller waiting. Raises if it has been replaced, or is given up."""
        if steady_time() - self._listed_at > QUIET:
            self._try_to_list()
        if channel.stream.failure:
            raise channel.stream.failure
        if self._can_spare(channel.address):
            self.links.watch(channel)

    def vouch_for(self, master: str, channel: Channel) -> None:
        """After a confirmation. Raises if that came from a master that has been replaced.

        One that thaws confirms by itself until it hears of its successor, and then discards those messages.
        It was frozen for longer than `_FRESH`, so its first confirmation is always checked.
        """
        if master in self.replicated and not self._vouched.setdefault(master, Deadline(0)).left:
            self._try_to_list()
            if self._masters.get(master, channel.address) != channel.address:
                raise Unavailable(_replaced(master, channel.address))
            self._vouched[master].reset(_FRESH)

    def on_each(self, masters: Iterable[K], action: Callable[[K], T]) -> dict[K, T]:
        """The results of those that answer. Raises if none does."""
        results, problem = {}, None
        for master in masters:
            try:
                results[master] = action(master)
            except Unavailable as error:
                problem = problem or error
        if problem and not (results and self.deadline.left):
            raise problem
        return results

    def masters(self, *, fresh: bool = True) -> dict[str, str]:
        """Their addresses, by name."""
        if fresh or not self._masters:
            self._list(can_spare=False, only_first=not self.brokers)
        elif steady_time() - self._listed_at > self.trust:
            self._try_to_list()
        if not self._masters:
            raise Unavailable(f"the name server {self.endpoint} lists no master broker")
        return self._masters

    def _try_to_list(self) -> None:
        with suppress(Unavailable):
            self._list(can_spare=True, only_first=not self.is_redundant)
        self._listed_at = steady_time()

    def _list(self, *, can_spare: bool, only_first: bool) -> None:
        self.brokers = self.name_servers.brokers(can_spare=can_spare, only_first=only_first)
        self._listed_at = steady_time()
        self._met.update(self.brokers)
        self.replicated.update(name for name, brokers in self.brokers.items() if brokers.replicas)
        masters = {name: brokers.master for name, brokers in self.brokers.items() if brokers.master}
        if not (masters or any(address in self._replicas(name) for name, address in self._masters.items())):
            # After its restart, a name server may hear from a replica first.
            raise Unavailable(f"the name server {self.endpoint} lists no master broker")
        if masters != self._masters:
            for name, address in self._masters.items():
                # As a replica it would go on answering, from its own offsets.
                if masters.get(name, address) != address or address in self._replicas(name):
                    self.replicated.add(name)
                    self.links.close(address, _replaced(name, address))
            self._masters = masters
            self._routes = {topic: (-math.inf, shares) for topic, (_, shares) in self._routes.items()}

    def _replicas(self, master: str) -> tuple[str, ...]:
        return self.brokers[master].replicas if master in self.brokers else ()

    def replicas(self, master: str) -> Iterable[Channel]:
        """Raises at one that is listed and does not answer."""
        for address in self._replicas(master):
            channel = self.links.channel(address, can_spare=True)
            channel.when_quiet = self.links.watch
            yield channel

    def ping(self) -> None:
        """Succeeds as soon as one master answers, so one that is frozen holds nothing up."""
        problems: list[Unavailable] = []
        asked: dict[Channel, Request] = {}
        if self.is_redundant or not self._masters:
            self.masters(fresh=False)
        for address in self._masters.values():
            try:
                channel = self.channel(address)
                asked[channel] = channel.ping()
            except Unavailable as error:
                problems.append(error)

        def is_answered() -> bool:
            for channel in asked:
                channel.read()
            return any(request.reply for request in asked.values())

        for channel in asked:
            try:
                channel.wait_until(is_answered)
            except Unavailable as error:
                problems.append(error)
                continue
            for master, request in asked.items():
                if request.reply and request.reply.status == Status.DENIED:
                    raise Refused(f"RocketMQ at {master.stream.peer} refused the user name or password")
            return
        raise problems[0]

    def route(self, topic: str, *, fresh: bool = False) -> list[Share]:
        if self.is_redundant and steady_time() - self._listed_at > _FRESH:
            self._try_to_list()
        fetched_at, shares = self._routes.get(topic, (0, []))
        if shares and not fresh and steady_time() - fetched_at < self.endpoint.heartbeat:
            return shares
        try:
            shares = self._fetch_route(topic, can_spare=bool(shares) and not fresh)
        except (Unavailable, Missing):
            # The last good route outlives a name server's restart. A master says if the topic is gone.
            shares = [
                share._replace(address=self._masters.get(share.master, share.address)) for share in shares
            ]
            if fresh or not shares:
                self.forget(topic)
                raise
        self._routes[topic] = steady_time(), shares
        return shares

    def forget(self, topic: str) -> None:
        self._routes.pop(topic, None)

    def _fetch_route(self, topic: str, *, can_spare: bool) -> list[Share]:
        reply = self.name_servers.ask(Code.ROUTE, can_spare=can_spare, topic=topic)
        route = {"brokerDatas": []} if reply.status == Status.NO_TOPIC else reply.json()
        addresses = {
            brokers["brokerName"]: brokers["brokerAddrs"]
            for brokers in route["brokerDatas"]
            if brokers["cluster"] == self.name_servers.cluster
        }
        if not addresses:
            # With no master listed, it is the master that is missing rather than the topic.
            self.masters()
            raise Missing(f"the RocketMQ topic {topic!r} does not exist")
        shares = sorted(
            Share(
                queues["brokerName"],
                address,
                queues["readQueueNums"] if queues["perm"] & _READABLE else 0,
                queues["writeQueueNums"] if queues["perm"] & _WRITABLE else 0,
            )
            for queues in route["queueDatas"]
            if (address := addresses.get(queues["brokerName"], {}).get(MASTER_ID))
        )
        if any(self._masters.get(share.master) != share.address for share in shares) or any(
            len(brokers) > 1 and name not in self.replicated for name, brokers in addresses.items()
        ):
            self._try_to_list()
        if not shares:
            raise Unavailable(f"no master of the RocketMQ topic {topic!r} is up")
        return shares

    def pause(self, seconds: float, problem: str) -> None:
        time.sleep(min(seconds, self.deadline.slice(problem)))


def _replaced(master: str, address: str) -> str:
    return f"{address} is no longer the master of {master!r}"
