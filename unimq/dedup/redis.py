"""Dedup in Redis. A key holds its owner while it is claimed, and its mark once it is done.

A claim's key outlives its lease by a grace. In that time another owner gets it only if the holder's client
has no connection open: a process that holds the GIL cannot renew a lease, but it is not dead.
"""

import math
import os
from collections.abc import Iterable, Sequence
from typing import ClassVar
from weakref import WeakSet

from unimq.dedup import redis_checks
from unimq.dedup.redis_client import RedisClient
from unimq.dedup.store import ANY_BODY, ClaimState, Store
from unimq.diagnostics import Finding
from unimq.port import Endpoint, Refused

_STATES = tuple(ClaimState)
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
"""


class RedisStore(Store):
    remedy: ClassVar[str] = (
        "Check the dedup URL. It must name a primary with free memory, "
        "whose user may run PING, INFO, EVAL, GET, SET, PEXPIRE, PTTL, DEL, SUBSCRIBE and PUBSUB on uq:*"
    )

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        [endpoint] = endpoints
        self._client = RedisClient(endpoint, timeout)
        self._call = self._client.call
        self._presence = RedisClient(endpoint, timeout)
        #: Its user may not show that it is there, so its claims have no grace. Their owners end in "!".
        self._unseen = False

    def claim(self, claims: Sequence[tuple[bytes, str]], lease: float) -> list[ClaimState]:
        keys, owners = self._split(claims)
        life = math.ceil(lease * 1000) + (0 if self._unseen else GRACE_MS)
        answers = self._call("EVAL", _CLAIM, len(keys), *keys, life, GRACE_MS, *owners)
        return [_STATES[answer] for answer in answers]

    def _split(self, claims: Sequence[tuple[bytes, str]]) -> tuple[list[bytes], list[str]]:
        suffix = "!" if self._unseen else ""
        return [key for key, _ in claims], [owner + suffix for _, owner in claims]

    def finish(self, key: bytes, window: float) -> None:
        self.remember(key, ANY_BODY, window)

    def remember(self, key: bytes, mark: int, window: float) -> None:
        self._call(b"SET", key, b"%d" % mark, b"PX", b"%d" % math.ceil(window * 1000))

    def marks(self, keys: Sequence[bytes]) -> list[int | None]:
        values = self._call("EVAL", _GET_ALL, len(keys), *keys)
        return [int(value) if value and value.isdigit() else None for value in values]

    def attend(self, client: str) -> None:
        if self._unseen:
            return
        try:
            if self not in _attending:
                self._call("PTTL", "uq:probe")
            # Subscribing again is a ping too, and a connection that was lost is opened anew.
            self._presence.call("SUBSCRIBE", f"uq:{client}")
        except Refused:
            # Only at first, as its claims would otherwise get another owner's name.
            self._unseen = self not in _attending
            raise
        _attending.add(self)

    def evicted(self) -> int:
        return int(redis_checks.info(self._call("INFO", "stats")).get("evicted_keys", 0))

    def release(self, claims: Sequence[tuple[bytes, str]]) -> None:
        keys, owners = self._split(claims)
        self._call("EVAL", _RELEASE, len(keys), *keys, *owners)

    def ping(self) -> None:
        self._call("PING")

    def checks(self) -> Iterable[Finding]:
        return redis_checks.checks(self._call)

    def close(self) -> None:
        self._client.close()
        self._presence.close()


_attending: WeakSet[RedisStore] = WeakSet()


def _leave_to_the_parent() -> None:
    """A child's copy of the socket would keep a dead parent's claims."""
    for store in _attending:
        store._presence.close()  # noqa: SLF001
    _attending.clear()


os.register_at_fork(after_in_child=_leave_to_the_parent)
