"""Holding on to some messages while the rest go back to the queue.

Only UNSUBSCRIBE returns messages, and it returns all. But the broker hands them out again in the same step,
by consumer priority. So a subscription of the highest priority that selects the kept ones gets them back.
"""

from collections.abc import Callable, Collection, Mapping

from unimq.port import Address
from unimq_activemq import names
from unimq_activemq.session import Session

#: A header line holds 10 KiB.
_IDS_IN_A_SELECTOR = 30
_OPTIONS = {"ack": "client-individual", "activemq.priority": 127}


class Keeper:
    def __init__(self, session: Session, address: Address) -> None:
        self._session = session
        self._address = address
        self._subscriptions: list[str] = []
        #: By the receipt that the core has: the message's ID, and the `ack` that it came back with.
        self._kept: dict[str, tuple[str, str]] = {}

    def keep(
        self, receipts: Collection[str], unacked: Mapping[str, str], unsubscribe: Callable[[], None]
    ) -> list[str]:
        """Returns the receipts that did not come back, as when their sender's JMS expiry has passed."""
        held = {receipt: id for receipt, (id, _) in self._kept.items()} | dict(unacked)
        ids = {receipt: id for receipt, id in held.items() if receipt in receipts}
        acks: dict[str, str] = {}
        subscriptions = self._select(list(ids.values()), acks)
        self._session.confirm()
        unsubscribe()
        self._unsubscribe()
        self._subscriptions = subscriptions
        self._session.catch_up()
        self._kept = {receipt: (id, acks[id]) for receipt, id in ids.items() if id in acks}
        if not self._kept:
            self._unsubscribe()
        return [receipt for receipt in ids if receipt not in self._kept]

    def _select(self, ids: list[str], acks: dict[str, str]) -> list[str]:
        def on_message(headers: dict[str, str], _: bytes) -> None:
            acks[headers["message-id"]] = headers["ack"]

        subscriptions = []
        for start in range(0, len(ids), _IDS_IN_A_SELECTOR):
            listed = "','".join(id.replace("'", "''") for id in ids[start : start + _IDS_IN_A_SELECTOR])
            options = _OPTIONS | {"selector": f"JMSMessageID IN ('{listed}')"}
            subscriptions.append(
                self._session.subscribe(names.destination(self._address), on_message, options)
            )
        return subscriptions

    def settle(self, command: str, receipt: str) -> None:
        if kept := self._kept.pop(receipt, None):
            self._session.write(command, {"id": kept[1]}, receipt=False)
            if not self._kept:
                self._unsubscribe()

    def _unsubscribe(self) -> None:
        while self._subscriptions:
            self._session.unsubscribe(self._subscriptions.pop())
        self._session.forget(ack for _, ack in self._kept.values())
