"""The name server, the masters that it lists, and which of them hold a topic."""

import json
import re
import time
from typing import Any, NamedTuple

from unimq.net import Network
from unimq.port import ConfigError, Deadline, Endpoint, Missing, Refused, Unavailable, steady_time
from unimq_rocketmq.remoting import Channel, Code, Reply, Request, Status

_MASTER_ID = "0"
_WRITABLE, _READABLE = 2, 4
_TO_CONNECT = 2.0


class Share(NamedTuple):
    """The part of a topic that one master holds."""

    master: str
    address: str
    read_queues: int
    write_queues: int


def _parse(reply: Reply) -> Any:
    # Broker IDs come as bare keys, which JSON does not allow.
    return json.loads(re.sub(rb'([{,])(\d+):"', rb'\1"\2":"', reply.ok().body))


class Cluster:
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        self.endpoint = endpoint
        self.deadline = deadline
        self.network = Network(endpoint, deadline, quick_acks=False)
        self._channels: dict[str, Channel] = {}
        self._routes: dict[str, tuple[float, list[Share]]] = {}
        self._masters: tuple[float, dict[str, str]] = 0, {}
        self._failed: dict[str, tuple[float, Unavailable]] = {}
        self._name_server_address = f"{endpoint.host}:{endpoint.port}"

    def channel(self, address: str) -> Channel:
        channel = self._channels.get(address)
        if channel and not channel.stream.failure:
            return channel
        # A host that is down must not cost every call a timeout.
        failed_at, error = self._failed.get(address, (0, None))
        if error and steady_time() - failed_at < 3:
            raise Unavailable(str(error))
        host, _, port = address.rpartition(":")
        try:
            channel = Channel(self.network, self.endpoint, host.strip("[]"), int(port), _TO_CONNECT)
        except Unavailable as error:
            self._failed[address] = steady_time(), error
            raise
        self._channels[address] = channel
        return channel

    def ask_name_server(self, code: Code, **fields: object) -> Reply:
        known = self._channels.get(self._name_server_address)
        try:
            return self.channel(self._name_server_address).call(code, fields)
        except Unavailable:
            # It closes a connection that has been idle for two minutes.
            if not known or not self.deadline.left:
                raise
            return self.channel(self._name_server_address).call(code, fields)

    def masters(self, *, fresh: bool = True) -> dict[str, str]:
        listed_at, masters = self._masters
        if fresh or not masters or steady_time() - listed_at > self.endpoint.heartbeat:
            try:
                masters = self._fetch_masters()
            except Unavailable:
                # As with a route, the last good list outlives a name server's restart.
                if fresh or not masters:
                    raise
            self._masters = steady_time(), masters
        return masters

    def _fetch_masters(self) -> dict[str, str]:
        reply = self.ask_name_server(Code.CLUSTER)
        if reply.status == Status.UNKNOWN_REQUEST:
            raise ConfigError(
                f"{self.endpoint} is a broker. Give the name server's address, usually port 9876"
            )
        brokers = _parse(reply)["brokerAddrTable"].values()
        masters = {
            b["brokerName"]: b["brokerAddrs"][_MASTER_ID] for b in brokers if _MASTER_ID in b["brokerAddrs"]
        }
        if not masters:
            raise Unavailable(f"the name server {self.endpoint} lists no master broker")
        return masters

    def ping(self) -> None:
        """Succeeds as soon as one master answers, so one that is frozen holds nothing up."""
        problems: list[Unavailable] = []
        asked: dict[Channel, Request] = {}
        in_use = [address for address in self._channels if address != self._name_server_address]
        for address in in_use or self.masters().values():
            try:
                channel = self.channel(address)
                asked[channel] = channel.ping()
            except Unavailable as error:
                problems.append(error)

        def read() -> None:
            for channel in asked:
                channel.read()

        for channel in asked:
            try:
                self.network.wait(channel.stream, read, lambda: any(each.reply for each in asked.values()))
            except Unavailable as error:
                problems.append(error)
                continue
            for master, request in asked.items():
                if request.reply and request.reply.status == Status.DENIED:
                    raise Refused(f"RocketMQ at {master.stream.peer} refused the user name or password")
            return
        raise problems[0]

    def route(self, topic: str, *, fresh: bool = False) -> list[Share]:
        fetched_at, shares = self._routes.get(topic, (0, []))
        if shares and not fresh and steady_time() - fetched_at < self.endpoint.heartbeat:
            return shares
        try:
            shares = self._fetch_route(topic)
        except (Unavailable, Missing):
            # The last good route outlives a name server's restart. A master says if the topic is gone.
            if fresh or not shares:
                self.forget(topic)
                raise
        self._routes[topic] = steady_time(), shares
        return shares

    def forget(self, topic: str) -> None:
        self._routes.pop(topic, None)

    def _fetch_route(self, topic: str) -> list[Share]:
        reply = self.ask_name_server(Code.ROUTE, topic=topic)
        if reply.status == Status.NO_TOPIC:
            # With no master listed, it is the master that is missing rather than the topic.
            self.masters()
            raise Missing(f"the RocketMQ topic {topic!r} does not exist")
        route = _parse(reply)
        addresses = {
            broker["brokerName"]: broker["brokerAddrs"].get(_MASTER_ID) for broker in route["brokerDatas"]
        }
        shares = sorted(
            Share(
                queues["brokerName"],
                address,
                queues["readQueueNums"] if queues["perm"] & _READABLE else 0,
                queues["writeQueueNums"] if queues["perm"] & _WRITABLE else 0,
            )
            for queues in route["queueDatas"]
            if (address := addresses.get(queues["brokerName"]))
        )
        if not shares:
            raise Unavailable(f"no master of the RocketMQ topic {topic!r} is up")
        return shares

    def pause(self, seconds: float, problem: str) -> None:
        time.sleep(min(seconds, self.deadline.slice(problem)))
