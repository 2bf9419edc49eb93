"""Consuming from a destination, and serving its wait queues.

A stock broker has no scheduler. So a message that is not due lies in a wait queue, where a consumer
holds it unacknowledged for that queue's time and then sends it on. All of a queue's messages wait
equally long, so the oldest is always the next.
"""

import heapq
import itertools
from collections.abc import Collection, Sequence
from functools import partial

from unimq.port import ORDERED_WINDOW, Address, Delivery, Loss, steady_time
from unimq.record import now_ms
from unimq_activemq import codec, names
from unimq_activemq.declaring import touch
from unimq_activemq.keeper import Keeper
from unimq_activemq.probes import SEED
from unimq_activemq.session import Session

_WAIT_PREFETCH = 200
#: Beyond this, and 1,000 more, a stock broker drops a topic's messages without telling the client.
_BROADCAST_PREFETCH = 32_766
#: The broker loads this many messages each time that something prompts it.
_PAGE = 200
#: After so many subscriptions, each further one doubles the window.
_EXACT_STEPS = 8
_OVERFLOW = Loss(
    0,
    f"its handler is {_BROADCAST_PREFETCH:,} messages behind, and ActiveMQ keeps only the newest 1,000 "
    "beyond that. Use a group, or a faster handler",
)


class Subscription:
    def __init__(self, session: Session, address: Address, prefetch: int, check_every: float) -> None:
        self._session = session
        self._address = address
        self._destination = names.destination(address)
        self._exclusive = address.ordered and not address.dead
        self._check_every = check_every
        self._touched_at = steady_time()
        self._window = self._since_prompt = 0
        self._overflowing = False
        self._subscriptions: list[str] = []
        #: The broker's ID of each unacknowledged message of the destination, by receipt.
        self._unacked: dict[str, str] = {}
        self._keeper = Keeper(session, address)
        self._taken_back: list[str] = []
        self._arrived: list[Delivery] = []
        self._incomplete: set[str] = set()
        self._waiting: list[tuple[int, int, Delivery]] = []
        self._in_transit: dict[str, Delivery] = {}
        self._tie_breaker = itertools.count()
        if address.kind == "broadcast":
            prefetch = _BROADCAST_PREFETCH
        self._widen(ORDERED_WINDOW if self._exclusive else prefetch)
        if address.kind != "broadcast" and not address.dead:
            for wait in names.WAITS:
                options = {"ack": "client-individual", "activemq.prefetchSize": _WAIT_PREFETCH}
                session.subscribe(names.wait_queue(address, wait), partial(self._on_waiting, wait), options)
        session.confirm()

    def _widen(self, by: int) -> None:
        """A subscription's prefetch is fixed, so a wider window is one more subscription."""
        options = {"ack": "client-individual", "activemq.prefetchSize": min(by, _BROADCAST_PREFETCH)}
        if self._exclusive:
            options["activemq.exclusive"] = "true"
        self._subscriptions.append(self._session.subscribe(self._destination, self._on_message, options))
        self._window += by

    def _on_message(self, headers: dict[str, str], body: bytes) -> None:
        self._unacked[receipt := headers["ack"]] = headers["message-id"]
        self._since_prompt += 1
        if SEED in headers:
            self.ack([receipt])
        else:
            if codec.lacks_content(headers, body) and self._address.kind != "broadcast":
                self._incomplete.add(receipt)
            self._arrived.append(Delivery(codec.decode(headers, body), receipt, "redelivered" in headers))

    def _on_waiting(self, wait: int, headers: dict[str, str], body: bytes) -> None:
        record = codec.decode(headers, body)
        release = min(record.due, min(codec.sent_at(headers), now_ms()) + wait * 1000)
        delivery = Delivery(record, headers["ack"], in_transit=True)
        heapq.heappush(self._waiting, (release, next(self._tie_breaker), delivery))

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        if self._address.kind != "broadcast":
            if (more := prefetch - self._window) > 0 and not self._exclusive:
                self._widen(more if len(self._subscriptions) < _EXACT_STEPS else max(more, self._window))
            wants_page = self._since_prompt >= _PAGE // 2 and self._window > _PAGE
            # A group's queue that an operator deleted collects nothing until someone names it again.
            if wants_page or steady_time() - self._touched_at > self._check_every:
                self._since_prompt, self._touched_at = 0, steady_time()
                touch(self._session, self._destination)
        if self._waiting:
            timeout = min(timeout, max(0, self._waiting[0][0] - now_ms()) / 1000)
        self._session.idle(0 if self._arrived else timeout)
        while self._waiting and self._waiting[0][0] <= now_ms():
            delivery = heapq.heappop(self._waiting)[2]
            self._in_transit[delivery.receipt] = delivery
            self._arrived.append(delivery)
        arrived, self._arrived = self._arrived, []
        return arrived

    def ack(self, receipts: Sequence[str]) -> None:
        for receipt in receipts:
            # NACK moves the original to ActiveMQ.DLQ, with the content that STOMP left out.
            command = "NACK" if receipt in self._incomplete else "ACK"
            self._incomplete.discard(receipt)
            if self._unacked.pop(receipt, None) or self._in_transit.pop(receipt, None):
                self._session.write(command, {"id": receipt}, receipt=False)
            else:
                self._keeper.settle(command, receipt)
        # An acknowledgement prompts the broker too.
        self._since_prompt = max(0, self._since_prompt - _PAGE * len(receipts))

    def give_back(self, keep: Collection[str]) -> None:
        keep = set(keep)
        self._taken_back += self._keeper.keep(keep, self._unacked, self._unsubscribe)
        self._incomplete &= keep
        # The wait queues stay subscribed, so what came out of them is handed over once more.
        self._arrived = [delivery for receipt, delivery in self._in_transit.items() if receipt not in keep]

    def _unsubscribe(self) -> None:
        while self._subscriptions:
            self._session.unsubscribe(self._subscriptions.pop())
        self._session.forget(self._unacked)
        self._unacked.clear()
        self._window = 0

    def taken_back(self) -> list[str]:
        receipts, self._taken_back = self._taken_back, []
        return receipts

    def losses(self) -> Sequence[Loss]:
        """Once each time that a broadcast falls behind. The broker does not say how many it drops."""
        if self._address.kind != "broadcast":
            return ()
        before = self._overflowing
        self._overflowing = len(self._unacked) >= (1 if before else _BROADCAST_PREFETCH)
        return [_OVERFLOW] if self._overflowing and not before else ()
