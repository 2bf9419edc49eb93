"""Consuming from a destination, and serving its wait queues.

A stock broker has no scheduler. So a message that is not due lies in a wait queue, where a consumer
holds it unacknowledged for that queue's time and then sends it on. All of a queue's messages wait
equally long, so the oldest is always the next.
"""

import heapq
import itertools
import logging
from collections.abc import Sequence
from functools import partial

from unimq.port import ORDERED_WINDOW, Address, Delivery, steady_time
from unimq.record import now_ms
from unimq_activemq import codec, names
from unimq_activemq.session import Session

#: Marks the message that makes a new group durable. It is for no handler.
SEED = "unimq_seed"
_WAIT_PREFETCH = 200
#: Beyond this, and 1,000 more, a stock broker drops a topic's messages without telling the client.
_BROADCAST_PREFETCH = 32_766
#: The broker loads this many messages each time that something prompts it.
_PAGE = 200


def touch(session: Session, destination: str) -> None:
    """Create a queue if it is missing, and prompt the broker to load its next page."""
    session.unsubscribe(session.subscribe(destination, lambda *_: None, {"activemq.prefetchSize": 0}))


class Subscription:
    def __init__(self, session: Session, address: Address, prefetch: int, check_every: float) -> None:
        self._session = session
        self._address = address
        self._destination = names.destination(address)
        self._exclusive = address.ordered and not address.dead
        self._check_every = check_every
        self._touched_at = steady_time()
        self._window = self._unacked = self._since_prompt = 0
        self._warned = False
        self._arrived: list[Delivery] = []
        self._incomplete: set[str] = set()
        self._waiting: list[tuple[int, int, Delivery]] = []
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
        self._session.subscribe(self._destination, self._on_message, options)
        self._window += by

    def _on_message(self, headers: dict[str, str], body: bytes) -> None:
        self._unacked += 1
        self._since_prompt += 1
        if SEED in headers:
            self.ack([headers["ack"]])
        else:
            if codec.lacks_content(headers, body) and self._address.kind != "broadcast":
                self._incomplete.add(headers["ack"])
            self._arrived.append(
                Delivery(codec.decode(headers, body), headers["ack"], "redelivered" in headers)
            )

    def _on_waiting(self, wait: int, headers: dict[str, str], body: bytes) -> None:
        self._unacked += 1
        record = codec.decode(headers, body)
        release = min(record.due, min(codec.sent_at(headers), now_ms()) + wait * 1000)
        delivery = Delivery(record, headers["ack"], in_transit=True)
        heapq.heappush(self._waiting, (release, next(self._tie_breaker), delivery))

    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        if self._address.kind == "broadcast":
            self._warn_if_dropping()
        else:
            if prefetch > self._window and not self._exclusive:
                self._widen(max(prefetch - self._window, self._window))
            wants_page = self._since_prompt >= _PAGE // 2 and self._window > _PAGE
            # A group's queue that an operator deleted collects nothing until someone names it again.
            if wants_page or steady_time() - self._touched_at > self._check_every:
                self._since_prompt, self._touched_at = 0, steady_time()
                touch(self._session, self._destination)
        if self._waiting:
            timeout = min(timeout, max(0, self._waiting[0][0] - now_ms()) / 1000)
        self._session.idle(0 if self._arrived else timeout)
        while self._waiting and self._waiting[0][0] <= now_ms():
            self._arrived.append(heapq.heappop(self._waiting)[2])
        arrived, self._arrived = self._arrived, []
        return arrived

    def _warn_if_dropping(self) -> None:
        if self._unacked >= _BROADCAST_PREFETCH and not self._warned:
            logging.getLogger("unimq").error(
                "%s is %d messages behind, and ActiveMQ will drop more", self._address, self._unacked
            )
        self._warned = self._unacked >= (1 if self._warned else _BROADCAST_PREFETCH)

    def ack(self, receipts: Sequence[str]) -> None:
        for receipt in receipts:
            # NACK moves the original to ActiveMQ.DLQ, with the content that STOMP left out.
            command = "NACK" if receipt in self._incomplete else "ACK"
            self._incomplete.discard(receipt)
            self._session.write(command, {"id": receipt}, receipt=False)
        self._unacked -= len(receipts)
        # An acknowledgement prompts the broker too.
        self._since_prompt = max(0, self._since_prompt - _PAGE * len(receipts))
