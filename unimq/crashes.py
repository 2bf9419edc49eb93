"""Telling a message that kills its process from the ones prefetched beside it.

Brokers mark every returned message alike. So a returned message is counted on the broker just before
its handler starts, and the count is cleared when the handler ends. A count that is still there means
that the process died during that very handler.
"""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from unimq.address import Address
from unimq.broker import Link, log
from unimq.errors import Error
from unimq.port import Connection
from unimq.record import Record
from unimq.retry import GiveUp

T = TypeVar("T")

_MOST_COUNTED = 3
#: The first crash goes uncounted, because a first delivery is not watched.
CRASHED = GiveUp("crashed", f"Crashed: its consumer died {_MOST_COUNTED + 1} times while handling it")
_TIMEOUT = 3.0
_REST_AFTER_FAILURE = 10.0


def crash_token(address: Address, record: Record) -> str:
    name = f"{address.path}\n{record.id}\n{record.published_at}\n{record.attempt}\n".encode()
    return hashlib.blake2b(name if record.id else name + record.body, digest_size=16).hexdigest()


class CrashWatch:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._alone = threading.Lock()
        self._resting_until = 0.0

    @contextmanager
    def watch(self, address: Address, token: str) -> Iterator[bool]:
        """Wrap a handler's run. Gives False if the message has crashed too often to be run."""
        count = self._ask(lambda connection: connection.tally(address, token)) or 0
        with ExitStack() as stack:
            if count < _MOST_COUNTED:
                if count:
                    # It may only have been running beside the killer. One at a time, they part ways.
                    stack.enter_context(self._alone)
                self._ask(lambda connection: connection.set_tally(address, token, count + 1))
            yield count < _MOST_COUNTED
            self._ask(lambda connection: connection.set_tally(address, token, 0))

    def _ask(self, action: Callable[[Connection], T]) -> T | None:
        """Best effort: a broker that blocks writes needs its consumers to go on."""
        if time.monotonic() < self._resting_until:
            return None
        try:
            with self._link.use(_TIMEOUT) as connection:
                return action(connection)
        except Error as error:
            log.info("crashes go uncounted for a while: %s", error)
            self._resting_until = time.monotonic() + _REST_AFTER_FAILURE
            return None
