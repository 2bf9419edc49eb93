"""A message as the core and the adapters hand it to each other."""

import os
from dataclasses import dataclass, field, replace

from unimq._model.clock import REAL_TIME

_YEAR_9999 = 253_370_764_800_000


@dataclass(slots=True)
class Record:
    """Times are milliseconds since the epoch, and 0 means none."""

    id: str
    body: bytes
    key: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    content_type: str = ""
    published_at: int = 0
    order_key: str = ""
    attempt: int = 1
    due: int = 0
    expires: int = 0
    reason: str = ""
    error: str = ""
    failed_at: int = 0
    #: The replay or purge that last moved it, which must not move it again.
    sweep: str = ""
    #: How often a consumer has passed it on, because only another consumer's filter matches it.
    passes: int = 0
    #: 1 if it had come back from a consumer before it was passed on, which the broker then forgets.
    returned: int = 0
    #: Set if a handler published it under the ID that it was handling: its source's path, and a token.
    echo: str = ""
    #: Why it could not be decoded. Never stored.
    unreadable: str = ""
    #: The path of the queue or group that it was read from. Never stored.
    source: str = ""

    def as_dead(self, reason: str, error: str, now: int) -> "Record":
        return replace(self, reason=reason, error=error, failed_at=now, due=0, passes=0, returned=0)


def now_ms() -> int:
    return REAL_TIME.now_ms()


def time_or_zero(milliseconds: int) -> int:
    """0 for a time that a `datetime` cannot hold."""
    return milliseconds if 0 < milliseconds < _YEAR_9999 else 0


def new_id() -> str:
    return os.urandom(16).hex()
