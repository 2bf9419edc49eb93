"""Dedup in Redis. A key holds its owner while it is claimed, and its mark once it is done.

A claim's key outlives its lease by a grace. In that time another owner gets it only if the holder's client
has no connection open: a process that holds the GIL cannot renew a lease, but it is not dead.
"""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar
from weakref import WeakSet

from redis.exceptions import OutOfMemoryError

from unimq.dedup import redis_checks
from unimq.dedup.redis_client import Declined, RedisClient
from unimq.dedup.redis_cluster import Cluster
from unimq.dedup.redis_nodes import Nodes, Single, T
from unimq.dedup.redis_sentinel import Sentinel
from unimq.dedup.store import ANY_BODY, WITNESS, ClaimState, Store
from unimq.diagnostics import Finding
from unimq.port import ConfigError, Deadline, Endpoint, Refused, Unavailable, steady_time

_STATES = tuple(ClaimState)
_FORMS: dict[str, type[Nodes]] = {"": Single, "sentinel": Sentinel, "cluster": Cluster}
#: How many of its latest marks a client writes again after a failover.
_REWRITTEN = 10_000
GRACE_MS = 300_000
_CLAIM = """
local function is_abandoned(key, holder)
    if holder:sub(-1) == '!' then return false end
    local left = redis.pcall('PTTL', key)
    if type(left) ~= 'number' or left > tonumber(ARGV[2]) then return false end
    return (redis.pcall('PUBSUB', 'NUMSUB', 'uq:' .. holder:match('^[^-]*'))[2] or 0) == 0
end
local states = {}
for i, key in ipairs(KEYS) do
    states[i] = 0
    -- A full Redis refuses this, but must still renew and tell what is done.
    local taken = redis.pcall('SET', key, ARGV[i + 2], 'NX', 'PX', ARGV[1])
    if not (taken and taken.ok) then
        local holder = redis.call('GET', key)
        if not holder then return taken
        elseif holder == ARGV[i + 2] then redis.call('PEXPIRE', key, ARGV[1])
        elseif holder:find('^%d+$') then states[i] = 2
        elseif is_abandoned(key, holder) then redis.call('SET', key, ARGV[i + 2], 'PX', ARGV[1])
        else states[i] = 1 end
    end
end
return states
"""
_GET_ALL = """
local values = {}
for i, key in ipairs(KEYS) do values[i] = redis.call('GET', key) end
return values
"""
_RELEASE = """
for i, key in ipairs(KEYS) do
    if redis.call('GET', key) == ARGV[i] then redis.call('DEL', key) end
end
return {}
"""


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)


class RedisStore(Store):
    remedy: ClassVar[str] = (
        "Check the dedup URL. It must name a primary with free memory, "
        "whose user may run PING, INFO, EVAL, GET, SET, PEXPIRE, PTTL, DEL, SUBSCRIBE and PUBSUB on uq:*, "
        "and on a Cluster also EVALSHA, ASKING, COMMAND and CLUSTER SLOTS"
    )

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        form = _FORMS[endpoints[0].scheme.partition("+")[2]]
        if form is not Sentinel and any(name.startswith("sentinel_") for name in endpoints[0].options):
            raise ConfigError("sentinel_username and sentinel_password need a redis+sentinel:// URL")
        self._nodes = form(endpoints, timeout)
        #: For each master, the connection that shows that this client is there.
        self._presence: dict[RedisClient, RedisClient] = {}
        #: Its user may not show that it is there, so its claims have no grace. Their owners end in "!".
        self._unseen = False
        self._evictions: dict[RedisClient, int] = {}
        #: Each key with its mark, and until when it counts.
        self._latest: deque[tuple[bytes, int, float]] = deque(maxlen=_REWRITTEN)
        self._failovers_mended = 0
        self._mending = threading.Lock()
        #: After a failover, the holders of claims need a while to show the new master that they are there.
        self._truce = Deadline(0)

    def claim(self, claims: Sequence[tuple[bytes, str]], lease: float) -> list[ClaimState]:
        keys, owners = self._split(claims)
        life = _ms(lease) + (0 if self._unseen else GRACE_MS)
        answers = self._attempt(
            lambda: self._nodes.run(_CLAIM, keys, (life, 0 if self._truce.left else GRACE_MS), owners)
        )
        return [_STATES[answer] for answer in answers]

    def _attempt(self, work: Callable[[], T]) -> T:
        def after_mending() -> T:
            if self._nodes.failovers != self._failovers_mended:
                self._mend()
            return work()

        return self._nodes.attempt(after_mending) if self._nodes.fails_over else work()

    def _mend(self) -> None:
        """Redis copies a write after it has confirmed it, so a new master may lack the latest marks."""
        if not self._mending.acquire(timeout=self.timeout):
            raise Unavailable("the latest marks are still being written to the new Redis master")
        try:
            if (failovers := self._nodes.failovers) == self._failovers_mended:
                return
            self._truce.reset(self.endpoints[0].options["lease"])
            now = steady_time()
            lasting = [(key, mark, until) for key, mark, until in self._latest.copy() if until > now]
            commands = [("SET", key, mark, "PX", _ms(until - now)) for key, mark, until in lasting]
            try:
                self._nodes.call_each(commands)
            except Declined as error:
                # A full Redis refuses them, but must still tell what is done.
                if not isinstance(error.answer, OutOfMemoryError):
                    raise
            self._failovers_mended = failovers
        finally:
            self._mending.release()

    def _split(self, claims: Sequence[tuple[bytes, str]]) -> tuple[list[bytes], list[str]]:
        suffix = "!" if self._unseen else ""
        return [key for key, _ in claims], [owner + suffix for _, owner in claims]

    def finish(self, key: bytes, window: float) -> None:
        self.remember(key, ANY_BODY, window)

    def remember(self, key: bytes, mark: int, window: float) -> None:
        command = "SET", key, b"%d" % mark, b"PX", b"%d" % _ms(window)
        if not self._nodes.fails_over:
            self._nodes.call(*command)
            return
        # A witness that was written again would hide the loss of older marks.
        if not key.startswith(WITNESS):
            self._latest.append((key, mark, steady_time() + window))
        self._attempt(lambda: self._nodes.call(*command))

    def marks(self, keys: Sequence[bytes]) -> list[int | None]:
        values = self._attempt(lambda: self._nodes.run(_GET_ALL, keys))
        return [int(value) if value and value.isdigit() else None for value in values]

    def attend(self, client: str) -> None:
        if self._unseen:
            return
        try:
            if self not in _attending:
                self._attempt(lambda: self._nodes.call("PTTL", b"uq:probe"))
            self._attempt(lambda: self._subscribe(f"uq:{client}"))
        except Refused:
            # Only at first, as its claims would otherwise get another owner's name.
            self._unseen = self not in _attending
            raise
        _attending.add(self)

    def _subscribe(self, channel: str) -> None:
        """Redis counts only its own node's subscribers."""
        for master in self._nodes.masters:
            if master not in self._presence:
                self._presence[master] = RedisClient(master.endpoint, self.timeout)
            # Subscribing again is a ping too, and a connection that was lost is opened anew.
            self._presence[master].call("SUBSCRIBE", channel)

    def witnesses(self, client: str) -> list[bytes]:
        [key] = super().witnesses(client)
        return self._attempt(lambda: self._nodes.spread(key))

    def evicted(self) -> int:
        answers = self._attempt(lambda: {each: each.call("INFO", "stats") for each in self._nodes.masters})
        for master, stats in answers.items():
            self._evictions[master] = int(redis_checks.info(stats).get("evicted_keys", 0))
        return sum(self._evictions.values())

    def release(self, claims: Sequence[tuple[bytes, str]]) -> None:
        keys, owners = self._split(claims)
        self._attempt(lambda: self._nodes.run(_RELEASE, keys, (), owners))

    def ping(self) -> None:
        self._attempt(self._nodes.ping)

    def checks(self) -> Iterable[Finding]:
        return redis_checks.checks(self._nodes)

    def close(self) -> None:
        self._nodes.close()
        self._leave()

    def _leave(self) -> None:
        for presence in self._presence.copy().values():
            presence.close()


_attending: WeakSet[RedisStore] = WeakSet()


def _leave_to_the_parent() -> None:
    """A child's copy of the socket would keep a dead parent's claims."""
    for store in _attending:
        store._leave()  # noqa: SLF001
    _attending.clear()


os.register_at_fork(after_in_child=_leave_to_the_parent)
