"""Redis Cluster, through redis-py's `RedisCluster`, which finds the masters and follows keys that move."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from redis import exceptions
from redis.cluster import ClusterNode, RedisCluster

from unimq._model.errors import Error
from unimq.dedup.redis_client import FAULTS, Command, Declined, RedisClient, classify, settings_for
from unimq.dedup.redis_failover import Replicated
from unimq.dedup.redis_nodes import explain, raise_first_error
from unimq.port import ConfigError, Endpoint, Unavailable

#: Enough to reach a master that has a few slots.
_SPREAD_TRIES = 20_000


class Cluster(Replicated):
    # The client can learn of a new master in any call. A routine look only reads its map.
    looks_every: ClassVar[float] = 0

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        if self.endpoint.path not in ("", "0"):
            raise ConfigError("a Redis Cluster has only database 0, so its URL takes no other path")
        self._name = f"the Redis Cluster at {self.endpoint}"
        self._client: Any = None

    def look(self) -> list[RedisClient]:
        if not self._client:
            self._client = self._ask(self._connect)
        elif self.is_in_doubt:
            self._ask(self._client.nodes_manager.initialize)
        return [self.client_at((node.host, node.port)) for node in self._client.get_primaries()]

    def _connect(self) -> Any:
        nodes = [ClusterNode(*address) for address in self.endpoint.hosts]  # type: ignore[no-untyped-call]
        settings = settings_for(self.endpoint, self.timeout)
        # Only with a URL does every release of it take a connection class.
        url = f"redis://{self.endpoint.host}:{self.endpoint.port}"
        return RedisCluster(url=url, startup_nodes=nodes, max_connections=sys.maxsize, **settings)

    def _ask(self, talk: Callable[[], Any]) -> Any:
        try:
            return talk()
        except (exceptions.RedisClusterException, *FAULTS) as error:
            raise self._why(error) from None

    def _why(self, error: BaseException) -> Error:
        while isinstance(error, exceptions.RedisClusterException):
            if not (cause := error.__cause__ or error.__context__):
                return Unavailable(f"{self._name} does not have a master for every slot")
            error = cause
        problem = classify(self._name, error)
        if isinstance(problem, Declined) and not self._client:
            return explain(self.endpoint, self.patience, problem)
        return problem

    def call(self, *command: Any) -> Any:
        return self._ask(lambda: self._client.execute_command(*command))

    def call_each(self, commands: Sequence[Command]) -> None:
        self._scatter([(command[1], command) for command in commands])

    def run(
        self, script: str, keys: Sequence[bytes], shared: Command = (), own: Sequence[str] = ()
    ) -> list[Any]:
        """A script may touch only one slot, so each key gets a run of its own."""

        def run_as(*head: str) -> list[Any]:
            commands = [(key, (*head, 1, key, *shared, *own[n : n + 1])) for n, key in enumerate(keys)]
            return [value for answer in self._scatter(commands) for value in answer]

        try:
            return run_as("EVALSHA", hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest())
        except Declined as error:
            if not isinstance(error.answer, exceptions.NoScriptError):
                raise
        return run_as("EVAL", script)

    def _scatter(self, commands: Sequence[tuple[bytes, Command]]) -> list[Any]:
        """One round trip to each master. `RedisCluster.pipeline` waits for a frozen one once a key."""
        shares: dict[RedisClient, dict[int, Command]] = {}
        for index, (key, command) in enumerate(commands):
            shares.setdefault(self._master_of(key), {})[index] = command
        answers: list[Any] = [None] * len(commands)
        for master, share in shares.items():
            for index, answer in zip(share, master.call_many(list(share.values())), strict=True):
                is_moving = type(answer) is exceptions.AskError
                answers[index] = self.call(*share[index]) if is_moving else answer
            raise_first_error(master, answers)
        return answers

    def _master_of(self, key: bytes) -> RedisClient:
        node = self._ask(lambda: self._client.get_node_from_key(key))
        return self.client_at((node.host, node.port))

    def obstacle_to_failover(self) -> str:
        few = len(self.masters) < 3
        return "of fewer than three masters, too few would be left to promote a replica" if few else ""

    def spread(self, key: bytes) -> list[bytes]:
        keys: dict[RedisClient, bytes] = {}
        for each in (b"%s:%d" % (key, n) for n in range(_SPREAD_TRIES)):
            keys.setdefault(self._master_of(each), each)
            if len(keys) == len(self.masters):
                break
        return list(keys.values())

    def close(self) -> None:
        super().close()
        if self._client:
            self._client.disconnect_connection_pools()
