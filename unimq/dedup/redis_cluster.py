"""Redis Cluster. redis-py's cluster client reads which master holds which slot."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from redis import exceptions
from redis.cluster import ClusterNode, NodesManager
from redis.crc import key_slot

from unimq._model.errors import Error
from unimq.dedup.redis_client import Command, Declined, RedisClient, classify
from unimq.dedup.redis_failover import Address, Replicated
from unimq.dedup.redis_nodes import explain, raise_first_error
from unimq.port import ConfigError, Endpoint, Unavailable

#: Enough to reach a master that has a few slots.
_SPREAD_TRIES = 20_000


class Cluster(Replicated):
    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        if self.endpoint.path not in ("", "0"):
            raise ConfigError("a Redis Cluster has only database 0, so its URL takes no other path")
        self._known: list[Address] = []
        self._slots: dict[int, RedisClient] = {}

    def look(self) -> list[RedisClient]:
        with ExitStack() as stack:
            guides = []
            for host, port in dict.fromkeys([*self._known, *self.endpoint.hosts]):
                client = RedisClient(replace(self.endpoint, host=host, port=port), self.patience)
                guide = stack.enter_context(closing(client)).as_redis()
                guides.append(ClusterNode(host, port, redis_connection=guide))  # type: ignore[no-untyped-call]
            try:
                found: Any = stack.enter_context(closing(NodesManager(guides, require_full_coverage=True)))
            except exceptions.RedisClusterException as error:
                raise self._why(error) from None
            self._known = [(node.host, node.port) for node in found.nodes_cache.values()]
            self._slots = {
                slot: self.client_at((master.host, master.port))
                for slot, (master, *_) in found.slots_cache.items()
            }
        return list(dict.fromkeys(self._slots.values()))

    def _why(self, error: BaseException) -> Error:
        name = f"the Redis Cluster at {self.endpoint}"
        while isinstance(error, exceptions.RedisClusterException):
            if not (cause := error.__cause__ or error.__context__):
                return Unavailable(f"{name} does not have a master for every slot")
            error = cause
        problem = classify(name, error)
        return explain(self.endpoint, self.patience, problem) if isinstance(problem, Declined) else problem

    def call(self, *command: Any) -> Any:
        return self._scatter([command[1]], [command])[0]

    def call_each(self, commands: Sequence[Command]) -> None:
        self._scatter([command[1] for command in commands], commands)

    def run(self, script: str, keys: Sequence[bytes], shared: Command = (), own: Sequence[str] = ()) -> Any:
        """A script may touch only one slot, so each key gets a run of its own."""
        digest = hashlib.sha1(script.encode(), usedforsecurity=False).hexdigest()
        commands = [("EVALSHA", digest, 1, key, *shared, *own[n : n + 1]) for n, key in enumerate(keys)]
        answers = self._scatter(keys, commands, script)
        return [value for answer in answers for value in answer]

    def _scatter(self, keys: Sequence[bytes], commands: Sequence[Command], script: str = "") -> list[Any]:
        def in_full(command: Command) -> Command:
            return ("EVAL", script, *command[2:]) if script else command

        shares: dict[RedisClient, list[int]] = {}
        for index, key in enumerate(keys):
            shares.setdefault(self._slots[key_slot(key)], []).append(index)
        answers: list[Any] = [None] * len(keys)
        for master, share in shares.items():
            # The first run teaches a node the script, which a restart or a failover would have lost.
            some = master.call_many([in_full(commands[share[0]]), *(commands[index] for index in share[1:])])
            for index, answer in zip(share, some, strict=True):
                is_error = isinstance(answer, Exception)
                answers[index] = (
                    self._pursue(master, answer, in_full(commands[index])) if is_error else answer
                )
        return answers

    def _pursue(self, node: RedisClient, answer: Any, command: Command) -> Any:
        """Follow a key whose slot is being moved to another master."""
        if isinstance(answer, exceptions.NoScriptError):
            [answer] = node.call_many([command])
        if type(answer) is exceptions.AskError:
            node = self.client_at((answer.host or node.endpoint.host, answer.port))
            _, answer = node.call_many([("ASKING",), command])
        raise_first_error(node, [answer])
        return answer

    def obstacle_to_failover(self) -> str:
        few = len(self.masters) < 3
        return "of fewer than three masters, too few would be left to promote a replica" if few else ""

    def spread(self, key: bytes) -> list[bytes]:
        keys: dict[RedisClient, bytes] = {}
        for each in (b"%s:%d" % (key, n) for n in range(_SPREAD_TRIES)):
            keys.setdefault(self._slots[key_slot(each)], each)
            if len(keys) == len(self.masters):
                break
        return list(keys.values())
