"""Sending a command to the Redis that holds its key: what all forms offer, and the form with one server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from redis import exceptions

from unimq._model.errors import Error
from unimq.dedup.redis_client import Command, Declined, RedisClient, classify
from unimq.port import ConfigError, Endpoint, Refused

T = TypeVar("T")

#: No key has this name. A replica answers PING, but it refuses to delete.
NOTHING = b"uq:nothing"


def url_as(form: str, endpoint: Endpoint, path: str = "") -> str:
    """For advice: the same host under another scheme, with no login."""
    scheme = endpoint.scheme.partition("+")[0] + (form and f"+{form}")
    return f"{replace(endpoint, scheme=scheme)}{path}"


def raise_first_error(node: RedisClient, answers: Sequence[Any]) -> None:
    for answer in answers:
        if isinstance(answer, Exception):
            raise classify(node.name, answer)


class Nodes(ABC):
    """Many threads call it at once. What uses the masters belongs inside `attempt`."""

    fails_over: ClassVar[bool] = False

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        self.endpoint = endpoints[0]
        self.timeout = timeout
        self.masters: list[RedisClient] = []
        #: How often a master has been replaced.
        self.failovers = 0

    def attempt(self, work: Callable[[], T]) -> T:
        """Do it once the masters are known. It may be done twice."""
        return work()

    @abstractmethod
    def call(self, *command: object) -> Any:
        """The command's second word is its key."""

    @abstractmethod
    def close(self) -> None: ...

    def call_each(self, commands: Sequence[Command]) -> None:
        """With one round trip to each master."""
        [master] = self.masters
        raise_first_error(master, master.call_many(commands))

    def run(
        self, script: str, keys: Sequence[bytes], shared: Command = (), own: Sequence[str] = ()
    ) -> list[Any]:
        """The script's arguments are `shared`, then each key's `own`. It returns a list in that order."""
        answers: list[Any] = self.call("EVAL", script, len(keys), *keys, *shared, *own)
        return answers

    def spread(self, key: bytes) -> list[bytes]:
        """For each master, a key that it holds and that begins like this one."""
        return [key]

    def obstacle_to_failover(self) -> str:
        """Why a replica would not be promoted after the loss of a node, if anything stands in the way."""
        return ""

    def ping(self) -> None:
        self.call_each([("DEL", key) for key in self.spread(NOTHING)])


class Single(Nodes):
    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        if len(endpoints) > 1:
            raise ConfigError(
                "dedup takes one host: two stores would not know each other's IDs. "
                "For a replicated Redis, write redis+sentinel://host1,host2/service or redis+cluster://host1,host2"
            )
        if self.endpoint.path and not self.endpoint.path.isdecimal():
            raise ConfigError("the path of a Redis URL must be a database number")
        self.masters = [RedisClient(self.endpoint, timeout)]

    def call(self, *command: object) -> Any:
        try:
            return self.masters[0].call(*command)
        except Declined as error:
            raise explain(self.endpoint, self.timeout, error) from None

    def ping(self) -> None:
        # Every node of a Cluster refuses two keys of different slots.
        self.call("DEL", NOTHING, NOTHING + b"2")

    def close(self) -> None:
        self.masters[0].close()


def explain(endpoint: Endpoint, timeout: float, error: Declined) -> Error:
    """A better error, if the server is of another kind than its URL says."""
    name, answer, text = f"Redis at {endpoint}", error.answer, str(error).lower()
    if isinstance(answer, exceptions.ReadOnlyError):
        return Refused(
            f"{name} is a read-only replica. Name its primary, or its Sentinels in a redis+sentinel:// URL"
        )
    redirected = exceptions.AskError | exceptions.ClusterCrossSlotError | exceptions.ClusterDownError
    is_in_cluster = isinstance(answer, redirected) and not isinstance(answer, exceptions.MasterDownError)
    if is_in_cluster or "in cluster mode" in text:
        return ConfigError(f"{name} is a node of a Cluster. Write {url_as('cluster', endpoint)}")
    if "unknown command" not in text and "cluster support disabled" not in text:
        return error
    with closing(RedisClient(replace(endpoint, path=""), timeout)) as client, suppress(Error):
        about = client.call("INFO")
        if b"_mode:sentinel" in about:
            services = [part.partition(b",")[0].decode() for part in about.split(b":name=")[1:]]
            database = endpoint.path if endpoint.path.isdecimal() else 0
            urls = [url_as("sentinel", endpoint, f"/{each}/{database}") for each in services or ["service"]]
            return ConfigError(f"{name} is a Sentinel. Write {' or '.join(urls)}")
        if b"cluster_enabled:1" in about:
            return ConfigError(f"{name} is a node of a Cluster. Write {url_as('cluster', endpoint)}")
        if "+" in endpoint.scheme:
            return ConfigError(
                f"{name} is neither a Sentinel nor a node of a Cluster. Write {url_as('', endpoint)}"
            )
    return error
