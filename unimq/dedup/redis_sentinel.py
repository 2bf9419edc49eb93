"""A primary that Sentinels watch. redis-py's `Sentinel` finds it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

import redis
from redis.sentinel import MasterNotFoundError

from unimq._model.errors import Error
from unimq.dedup.redis_client import FAULTS, Declined, RedisClient, classify
from unimq.dedup.redis_failover import Replicated
from unimq.dedup.redis_nodes import explain
from unimq.port import ConfigError, Endpoint, Refused, Unavailable

_PATH = re.compile(r"([^/\s]+)(?:/([0-9]*))?")
_OWN_LOGIN = "Give the Sentinels' own login in the URL options sentinel_username and sentinel_password"


class _Watcher:
    """One Sentinel, as redis-py's `Sentinel` asks it. That would not say why none of them was of use."""

    def __init__(self, endpoint: Endpoint, service: str, timeout: float) -> None:
        user, password = (endpoint.options.get(f"sentinel_{name}") for name in ("username", "password"))
        if user and not password:
            raise ConfigError("the URL option sentinel_username needs sentinel_password")
        # Sentinels often have the primary's login, and often none.
        logins = [(user, password)] if password else [(endpoint.username, endpoint.password), (None, None)]
        self.clients = [
            RedisClient(replace(endpoint, path="", username=user, password=password), timeout, "Sentinel")
            for user, password in dict.fromkeys(logins)
        ]
        self.problem: Error = Unavailable("no Sentinel has been asked")
        #: What it last said of the primary.
        self.state: dict[str, Any] = {}
        self._service = service
        self._timeout = timeout

    def sentinel_masters(self) -> dict[str, Any]:
        for _ in self.clients:
            try:
                return self._ask(self.clients[0])
            except Declined as error:
                self.problem = explain(self.clients[0].endpoint, self._timeout, error)
                break
            except Refused as error:
                self.problem = Refused(f"{str(error).rstrip('.')}. {_OWN_LOGIN}")
                self.clients = self.clients[::-1]
            except Error as error:
                self.problem = error
                break
        return {}

    def _ask(self, client: RedisClient) -> dict[str, Any]:
        try:
            services: Any = client.as_redis().sentinel_masters()
        except FAULTS as error:
            raise classify(client.name, error) from None
        if not (state := services.get(self._service)):
            known = ", ".join(services) or "none"
            raise ConfigError(
                f"{client.name} does not watch the service in the URL's path. It watches: {known}"
            )
        if "failover_in_progress" in state["flags"]:
            # Its list has the old primary until every replica follows the new one.
            host, port = client.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)
            state |= {"ip": host.decode(), "port": int(port)}
        self.state = state
        self.problem = Unavailable(f"{client.name} says that the primary is down")
        return {self._service: state}


class Sentinel(Replicated):
    # A deposed primary goes on taking writes for ten seconds, and only the Sentinels know better.
    looks_every: ClassVar[float] = 0.1

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        if not (path := _PATH.fullmatch(self.endpoint.path)):
            raise ConfigError(
                "the path of a Sentinel URL must be the service's name, and then any database number: "
                f"{self.endpoint.scheme}://host1,host2/service/0"
            )
        self.service = path[1]
        self.endpoint = replace(self.endpoint, path=path[2] or "")
        self._watchers = [_Watcher(each, self.service, self.patience) for each in endpoints]
        self._finder = redis.Sentinel([])
        self._finder.sentinels = cast("Any", list(self._watchers))

    def look(self) -> list[RedisClient]:
        try:
            return [self.client_at(self._finder.discover_master(self.service))]
        except MasterNotFoundError:
            problems = [watcher.problem for watcher in self._watchers]
        raise min(problems, key=lambda problem: isinstance(problem, Unavailable))

    def obstacle_to_failover(self) -> str:
        # The first is the one that last named the primary.
        watcher = cast("_Watcher", self._finder.sentinels[0])
        try:
            verdict = watcher.clients[0].call("SENTINEL", "CKQUORUM", self.service).decode()
        except Declined as error:
            verdict = str(error.answer)
        usable = int(found[1]) if (found := re.search(r"(\d+) usable", verdict)) else 0
        # A Sentinel often shares the machine that is lost.
        majority = (watcher.state["num-other-sentinels"] + 1) // 2 + 1
        needed = max(majority, watcher.state["quorum"])
        if usable > needed:
            return ""
        return f"a failover needs {needed} of the Sentinels, and {usable} can be reached, so none may be lost"

    def call(self, *command: object) -> Any:
        return self.masters[0].call(*command)

    def close(self) -> None:
        super().close()
        for watcher in self._watchers:
            for client in watcher.clients:
                client.close()
