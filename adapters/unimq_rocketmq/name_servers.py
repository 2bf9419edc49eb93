"""Asking the URL's name servers. Brokers register with each of them, so any one will do."""

from contextlib import suppress
from typing import NamedTuple

from unimq.port import ConfigError, Deadline, Endpoint, Unavailable
from unimq_rocketmq.links import Links
from unimq_rocketmq.remoting import Code, Reply, Status

MASTER_ID = "0"


class Brokers(NamedTuple):
    """The addresses of those that share a `brokerName`, and so hold the same messages."""

    #: Empty while the name server lists only replicas.
    master: str
    replicas: tuple[str, ...]


class NameServers:
    def __init__(self, endpoint: Endpoint, deadline: Deadline, links: Links) -> None:
        self._endpoint, self._deadline, self._links = endpoint, deadline, links
        hosts = dict.fromkeys([(endpoint.host, endpoint.port), *endpoint.hosts])
        #: The one that last answered comes first.
        self.addresses = [f"{host}:{port}" for host, port in hosts]

    def ask(
        self, code: Code, *, can_spare: bool = False, only_first: bool = False, **fields: object
    ) -> Reply:
        """`can_spare` is for a caller that has an earlier answer to go on with."""
        addresses = self.addresses[:1] if only_first else self.addresses
        *others, last = sorted(addresses, key=self._links.is_silent)
        for address in others:
            with suppress(Unavailable):
                return self._ask(address, code, fields, can_spare=True)
        return self._ask(last, code, fields, can_spare=can_spare)

    def tell_all(self, code: Code, **fields: object) -> None:
        """One that is down has forgotten everything anyway."""
        self.ask(code, can_spare=False, only_first=False, **fields).ok()
        for address in self.addresses[1:]:
            with suppress(Unavailable):
                self._ask(address, code, fields, can_spare=True).ok()

    def _ask(self, address: str, code: Code, fields: dict[str, object], *, can_spare: bool) -> Reply:
        def call() -> Reply:
            channel = self._links.channel(address, can_spare=can_spare)
            channel.when_quiet = self._links.watch if can_spare else None
            return channel.call(code, fields)

        known = address in self._links.channels
        try:
            reply = call()
        except Unavailable:
            # It closes a connection that has been idle for two minutes.
            if not known or not self._deadline.left:
                raise
            reply = call()
        if reply.status == Status.UNKNOWN_REQUEST:
            raise ConfigError(f"{address} is a broker. Give the name server's address, usually port 9876")
        if address != self.addresses[0]:
            self.addresses = [address, *(other for other in self.addresses if other != address)]
        return reply

    def brokers(self, *, can_spare: bool, only_first: bool) -> dict[str, Brokers]:
        """Those of this client's cluster, by name."""
        for _ in self.addresses[:1] if only_first else self.addresses:
            table = self.ask(Code.CLUSTER, can_spare=can_spare, only_first=only_first).json()
            if listed := table["brokerAddrTable"].values():
                cluster = self._choose({brokers["cluster"] for brokers in listed})
                if ours := [brokers for brokers in listed if brokers["cluster"] == cluster]:
                    return {brokers["brokerName"]: _by_role(brokers["brokerAddrs"]) for brokers in ours}
            # It may have just been restarted.
            self.addresses = [*self.addresses[1:], self.addresses[0]]
        raise Unavailable(f"the name server {self._endpoint} lists no master broker")

    @property
    def cluster(self) -> str:
        """Known once `brokers` has returned."""
        name: str = self._endpoint.memory["cluster"]
        return name

    def _choose(self, clusters: set[str]) -> str:
        """A running client keeps to its cluster, whichever others come and go."""
        if "cluster" not in self._endpoint.memory:
            named, known = self._endpoint.options.get("cluster"), ", ".join(sorted(clusters))
            if named is None and len(clusters) > 1:
                raise ConfigError(
                    f"the name server {self._endpoint} knows several clusters: {known}. "
                    "Name one with the URL option cluster=NAME"
                )
            if named is not None and named not in clusters:
                raise ConfigError(
                    f"the name server {self._endpoint} lists no broker of the cluster {named!r}. "
                    f"Start one, or set the URL option cluster to one of: {known}"
                )
            self._endpoint.memory["cluster"] = named or min(clusters)
        return self.cluster


def _by_role(addresses: dict[str, str]) -> Brokers:
    replicas = sorted(address for number, address in addresses.items() if number != MASTER_ID)
    return Brokers(addresses.get(MASTER_ID, ""), tuple(replicas))
