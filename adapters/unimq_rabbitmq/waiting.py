"""For `unimq move`: taking the messages that are not due yet."""

from collections.abc import Iterator

from unimq.port import Address, Delivery, Missing, TakeWaiting
from unimq_rabbitmq import names
from unimq_rabbitmq.locks import turn_at
from unimq_rabbitmq.reader import Reader
from unimq_rabbitmq.sender import Sender
from unimq_rabbitmq.session import Session

_AT_ONCE = 500


def take_own(session: Session, address: Address, take: TakeWaiting) -> None:
    for _, deliveries in _batches(session, address):
        take([delivery.record for delivery in deliveries])


def take_share(session: Session, group: Address, take: TakeWaiting, sender: Sender) -> None:
    """A topic's delayed message is one for all groups, so it goes back, marked as taken by this one."""
    topic = Address("topic", group.name)
    try:
        session.call("exchange_declare", names.hop(topic, 0), passive=True)
    except Missing:
        return
    with turn_at(session, topic, lambda: take([])):
        for reader, deliveries in _batches(session, topic):
            records = [delivery.record for delivery in deliveries]
            marks = [reader.taken_by.pop(delivery.receipt, set()) for delivery in deliveries]
            take([record for record, mark in zip(records, marks, strict=True) if group.group not in mark])
            sender.put_back(topic, records, [mark | {group.group} for mark in marks])


def _batches(session: Session, address: Address) -> Iterator[tuple[Reader, list[Delivery]]]:
    """Each is acknowledged when the next is asked for. What arrives meanwhile may be left."""
    for queue in names.holding_queues(address):
        try:
            left = session.ready(queue)
        except Missing:
            continue
        if left:
            reader = Reader(session, queue)
            reader.widen(_AT_ONCE)
            for deliveries in reader.until_silence():
                yield reader, deliveries
                reader.ack([delivery.receipt for delivery in deliveries])
                if (left := left - len(deliveries)) <= 0:
                    break
            reader.close()
