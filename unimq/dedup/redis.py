"""Dedup in Redis. A key holds its owner while it is claimed, and 1 once it is done."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar

from unimq.dedup import redis_checks
from unimq.dedup.redis_client import RedisClient
from unimq.dedup.store import ClaimState, Store
from unimq.diagnostics import Finding
from unimq.port import Endpoint

_STATES = tuple(ClaimState)
_CLAIM = """
local states = {}
for i, key in ipairs(KEYS) do
    states[i] = 0
    -- A full Redis refuses this, but must still renew and tell what is done.
    local taken = redis.pcall('SET', key, ARGV[i + 1], 'NX', 'PX', ARGV[1])
    if not (taken and taken.ok) then
        local holder = redis.call('GET', key)
        if not holder then return taken
        elseif holder == ARGV[i + 1] then redis.call('PEXPIRE', key, ARGV[1])
        elseif holder == '1' then states[i] = 2
        else states[i] = 1 end
    end
end
return states
"""
_RELEASE = """
for i, key in ipairs(KEYS) do
    if redis.call('GET', key) == ARGV[i] then redis.call('DEL', key) end
end
"""


class RedisStore(Store):
    remedy: ClassVar[str] = (
        "Check the dedup URL. It must name a primary with free memory, "
        "whose user may run PING, EVAL, GET, SET, PEXPIRE and DEL on uq:*"
    )

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        super().__init__(endpoints, timeout)
        [endpoint] = endpoints
        self._client = RedisClient(endpoint, timeout)
        self._call = self._client.call

    def claim(self, claims: Sequence[tuple[bytes, str]], lease: float) -> list[ClaimState]:
        keys, owners = [key for key, _ in claims], [owner for _, owner in claims]
        answers = self._call("EVAL", _CLAIM, len(keys), *keys, math.ceil(lease * 1000), *owners)
        return [_STATES[answer] for answer in answers]

    def finish(self, key: bytes, window: float) -> None:
        self._call(b"SET", key, b"1", b"PX", b"%d" % math.ceil(window * 1000))

    def release(self, claims: Sequence[tuple[bytes, str]]) -> None:
        keys, owners = [key for key, _ in claims], [owner for _, owner in claims]
        self._call("EVAL", _RELEASE, len(keys), *keys, *owners)

    def ping(self) -> None:
        self._call("PING")

    def checks(self) -> Iterable[Finding]:
        return redis_checks.checks(self._call)

    def close(self) -> None:
        self._client.close()
