"""What Sentinel and Cluster share: masters that must be looked up, and that can be replaced."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

from redis import exceptions

from unimq._model.errors import Error
from unimq.dedup.redis_client import Declined, RedisClient
from unimq.dedup.redis_nodes import Nodes, T
from unimq.port import Endpoint, Unavailable, steady_time

Address = tuple[str, int]

#: The answers of a node that has lost a key to another, or that waits for a failover.
_PASSING = (
    exceptions.ReadOnlyError,
    exceptions.AskError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    exceptions.NoScriptError,
)


class Replicated(Nodes):
    fails_over: ClassVar[bool] = True
    #: In seconds: how often to look, even though the masters answer.
    looks_every: ClassVar[float] = math.inf

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        #: How long to wait for one who could say where the masters are, since there are others to ask.
        self.patience = timeout / 4
        self._clients: dict[Address, RedisClient] = {}
        self._look_at = -math.inf
        self._looking = threading.Lock()

    @abstractmethod
    def look(self) -> list[RedisClient]:
        """Ask who the masters are now."""

    def client_at(self, address: Address) -> RedisClient:
        if address not in self._clients:
            endpoint = replace(self.endpoint, host=address[0], port=address[1])
            self._clients.setdefault(address, RedisClient(endpoint, self.timeout))
        return self._clients[address]

    @property
    def is_in_doubt(self) -> bool:
        """Whether the masters are unknown, or a call has failed since the last look."""
        return self._look_at == -math.inf

    def _follow(self) -> None:
        if steady_time() >= self._look_at:
            # While one thread takes a routine look, the others go on.
            if self._looking.acquire(timeout=self.timeout if self.is_in_doubt else 0):
                try:
                    if steady_time() >= self._look_at:
                        self._take_a_look()
                finally:
                    self._looking.release()
            elif not self.masters:
                raise Unavailable(f"no answer from Redis at {self.endpoint}")

    def _take_a_look(self) -> None:
        began = steady_time()
        try:
            masters = self.look()
        except Error:
            # The masters may be well although nobody can say so. If they are not, the call will tell.
            if not self.masters:
                raise
            self._look_at = steady_time() + min(self.looks_every, 1) + 10 * (steady_time() - began)
            return
        deposed, self.masters = set(self.masters).difference(masters), masters
        self._look_at = began + self.looks_every
        self.failovers += bool(deposed)
        for client in deposed:
            client.close()

    def attempt(self, work: Callable[[], T]) -> T:
        """After a failure it looks for the masters again, and tries once more unless the time is up."""
        began = steady_time()
        try:
            return self._try(work)
        except Unavailable:
            if not self.masters or steady_time() - began > self.timeout / 2:
                raise
        return self._try(work)

    def _try(self, work: Callable[[], T]) -> T:
        self._follow()
        try:
            return work()
        except Declined as error:
            if not isinstance(error.answer, _PASSING):
                raise
            self._look_at = -math.inf
            raise Unavailable(str(error)) from None
        except Unavailable:
            self._look_at = -math.inf
            raise

    def close(self) -> None:
        for client in self._clients.copy().values():
            client.close()
