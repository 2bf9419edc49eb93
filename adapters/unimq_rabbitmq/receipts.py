"""Which delayed messages have gone to their address, so that their other copies are not wanted."""

from collections.abc import Iterable

from unimq.port import Address, Deadline
from unimq.record import new_id, now_ms
from unimq_rabbitmq import names
from unimq_rabbitmq.parking import Parking, WaitingReader
from unimq_rabbitmq.reader import WIDEST
from unimq_rabbitmq.session import Session

#: How long the exit queue may have been without a keeper, when one is cut off and another takes over.
_GAP_MS = 10_000
#: A stock cluster lets the keeper of a frozen node keep its place for up to 75 s.
_CLUSTER_GAP_MS = 90_000
#: How long the next one may need to get to the exit queue.
_SLACK_MS = 500
_BETWEEN_MARKERS = 0.2


class Receipts:
    """Holds each receipt, without its body, until its spare is found."""

    def __init__(self, session: Session, address: Address, fault_at: int) -> None:
        self.reader = WaitingReader(session, address, names.receipt_queue(address))
        self.reader.widen(WIDEST)
        #: Every receipt that was written before this time has been read.
        self.read_up_to = 0
        self._address = address
        #: By token. 0 stands for one that is on its way here.
        self._tags: dict[str, int] = {}
        self._marker, self._next_marker = new_id(), Deadline(0)
        gap = _CLUSTER_GAP_MS if session.is_cluster else _GAP_MS
        # The broker writes a receipt and its message separately, and at a failover one can get through alone.
        self._doubtful = range(fault_at - gap, fault_at + _SLACK_MS) if fault_at else range(0)

    def read(self) -> None:
        useless = []
        for tag, receipt in self.reader.waiting(self.reader.take()).items():
            if receipt.token.startswith(self._marker):
                self.read_up_to = int(receipt.token.removeprefix(self._marker))
                useless.append(tag)
            elif not receipt.token or self._tags.get(receipt.token) or receipt.record.due in self._doubtful:
                useless.append(tag)
            else:
                self._tags[receipt.token] = tag
        self.reader.ack(useless)
        if self.reader.held >= self.reader.window:
            self.reader.widen(WIDEST)

    def has(self, token: str) -> bool:
        return token in self._tags

    def use(self, tokens: Iterable[str]) -> None:
        self.reader.ack([tag for token in tokens if (tag := self._tags.pop(token))])

    def write(self, parking: Parking, tokens: Iterable[str]) -> None:
        self._tags |= (new := {token: 0 for token in tokens if token not in self._tags})
        parking.write_receipts(self._address, list(new))

    def catch_up(self, parking: Parking) -> None:
        """Raise `read_up_to` soon, with a marker that comes after all that is in the queue now."""
        if not self._next_marker.left:
            self._next_marker.reset(_BETWEEN_MARKERS)
            parking.write_receipts(self._address, [f"{self._marker}{now_ms()}"])
