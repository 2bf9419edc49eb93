"""Holding the head of one park queue until it is time for it.

No message is due before it has had its stay, and all stay equally long, so the oldest are always the next.
"""

import math
from collections.abc import Callable, Collection

from unimq.port import Address
from unimq.record import now_ms
from unimq_rabbitmq.parking import Waiting, WaitingReader
from unimq_rabbitmq.session import Session

_FIRST_WINDOW, _WIDEST_WINDOW = 16, 256
#: A window is widened only as far as its bodies fit in this many bytes.
_ROOM = 16_000_000
#: What is further away is left to the broker, so that `unimq move` finds it and no memory is spent on it.
_NEAR_MS = 30_000
#: Holding on for this long is cheaper than parking again. Those behind a full window can be that late.
_OVERSTAY_MS = 1000
#: For a message that is ripe, and has been kept back.
_AGAIN = 0.1


class ParkReader:
    def __init__(self, session: Session, address: Address, queue: str, park_ms: int) -> None:
        self.reader: WaitingReader | None = None
        self.settled = 0
        self._session = session
        self._address = address
        self._queue = queue
        self._park_ms = park_ms
        self._held: dict[int, Waiting] = {}
        self._resting_until = 0

    def read(self) -> None:
        now = now_ms()
        if not self.reader:
            if now < self._resting_until:
                return
            self.reader = WaitingReader(self._session, self._address, self._queue)
            self.reader.widen(_FIRST_WINDOW)
        for tag, each in self.reader.waiting(self.reader.take()).items():
            # Its sender's clock may be ahead.
            self._held[tag] = each if each.parked_at <= now else each._replace(parked_at=now)
        if len(self._held) >= (window := self.reader.window) and window < _WIDEST_WINDOW:
            largest = max(len(each.record.body) for each in self._held.values())
            if (fitting := min(_ROOM // (largest or 1), _WIDEST_WINDOW)) > window:
                self.reader.widen(fitting - window)

    def drop(self, is_unwanted: Callable[[str], bool]) -> set[str]:
        """Remove the spares whose tokens are unwanted, and return those tokens."""
        unwanted = {
            tag: each.token for tag, each in self._held.items() if each.token and is_unwanted(each.token)
        }
        self.ack(unwanted)
        return set(unwanted.values())

    def ripe(self) -> tuple[dict[int, Waiting], dict[int, Waiting]]:
        """By delivery tag: those that are wanted now, and those to park again for what remains."""
        now = now_ms()
        ripe = {tag: each for tag, each in self._held.items() if self._ripe_at(each) <= now}
        due = {tag: each for tag, each in ripe.items() if each.wanted_at <= now}
        return due, {tag: each for tag, each in ripe.items() if tag not in due}

    def _ripe_at(self, message: Waiting) -> int:
        stay_ends = message.parked_at + self._park_ms
        is_full = self.reader and len(self._held) >= self.reader.window
        if message.wanted_at - stay_ends < (_OVERSTAY_MS if is_full else _NEAR_MS):
            return message.wanted_at
        return min(stay_ends, message.wanted_at)

    def ack(self, tags: Collection[int]) -> None:
        if self.reader and tags:
            self.reader.ack(list(tags))
            self.settled += len(tags)
            for tag in tags:
                del self._held[tag]

    def quiet_for(self) -> float:
        """Seconds until a message is ripe. If that is long, it lets go of the queue until then."""
        now = now_ms()
        if not self.reader:
            return max(self._resting_until - now, 0) / 1000
        if not self._held:
            return math.inf
        first = min(min(each.parked_at + self._park_ms, each.wanted_at) for each in self._held.values())
        if first - now > _NEAR_MS:
            self.reader.leave()
            self.reader, self._held, self._resting_until = None, {}, first - _NEAR_MS // 2
            return self.quiet_for()
        left = min(map(self._ripe_at, self._held.values())) - now
        return left / 1000 if left > 0 else _AGAIN if left < -_AGAIN * 1000 else 0
