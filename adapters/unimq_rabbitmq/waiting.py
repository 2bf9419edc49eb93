"""Reaching the messages that wait, for `unimq move` and for a count."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress

from unimq.port import Address, Deadline, Error, Missing, TakeWaiting
from unimq.record import new_id, now_ms
from unimq_rabbitmq import names, topology
from unimq_rabbitmq.keeper import Aside, Keeper
from unimq_rabbitmq.locks import turn_at
from unimq_rabbitmq.parking import Waiting, WaitingReader
from unimq_rabbitmq.reader import WIDEST
from unimq_rabbitmq.sender import Sender
from unimq_rabbitmq.session import Session

_AT_ONCE = 500
#: A keeper that has had nothing to do for this long has sent all that is overdue.
_TO_SETTLE = 0.7
#: While others publish, it may never have nothing to do.
_MOST_TO_SETTLE = 30.0


def take_own(session: Session, address: Address, take: TakeWaiting, sender: Sender) -> None:
    _take_all(session, address, sender, lambda messages: take([each.record for each in messages]))


def take_share(session: Session, group: Address, take: TakeWaiting, sender: Sender) -> None:
    """A topic's delayed message is one for all groups, so it goes back, marked as taken by this one."""
    topic = Address("topic", group.name)
    try:
        session.call("exchange_declare", names.hop(topic, 0), passive=True)
    except Missing:
        return

    def share(messages: Sequence[Waiting]) -> None:
        take([each.record for each in messages if group.group not in each.taken_by])
        if messages:
            marked = [Waiting(each.record, new_id(), each.taken_by | {group.group}) for each in messages]
            sender.put_back(topic, marked)

    with turn_at(session, topic, lambda: take([])):
        _take_all(session, topic, sender, share)


def send_due_retries(session: Session, address: Address, aside: Aside) -> bool:
    """With no consumer there is no keeper, and a count would leave these out. Returns whether any was due."""
    found = False
    for queue in names.park_queues(address, names.RETRY).values():
        if not topology.exists(session, queue):
            break
        for reader, batch in _batches(session, address, queue, most_held=_AT_ONCE):
            if due := {tag: each for tag, each in batch.items() if each.wanted_at <= now_ms()}:
                found = True
                with aside() as sender:
                    refused = sender.release(address, list(due.values()))
                reader.ack([tag for index, tag in enumerate(due) if index not in refused])
    return found


def _take_all(
    session: Session, address: Address, sender: Sender, take: Callable[[Sequence[Waiting]], None]
) -> None:
    """Take each message once: a delayed one from its hop, after which its spare is removed."""
    taken: set[str] = set()
    for queue in names.timed_queues(address):
        for reader, batch in _batches(session, address, queue):
            take(list(batch.values()))
            reader.ack(list(batch))
            taken.update(each.token for each in batch.values() if each.token)
    for queue in reversed(names.park_queues(address, names.RETRY).values()):
        for reader, batch in _batches(session, address, queue):
            take(list(batch.values()))
            reader.ack(list(batch))
    is_any_overdue = False
    for queue in reversed(names.park_queues(address, names.SPARE).values()):
        for reader, batch in _batches(session, address, queue):
            take([])
            others = {tag: each for tag, each in batch.items() if each.token not in taken}
            reader.ack([tag for tag in batch if tag not in others])
            taken.difference_update(each.token for each in batch.values())
            is_any_overdue |= any(each.wanted_at <= now_ms() for each in others.values())
    # A keeper has these spares in hand.
    sender.parking.write_receipts(address, list(taken))
    if is_any_overdue:
        _send_overdue(session, address, sender, lambda: take([]))


def _batches(
    session: Session, address: Address, queue: str, most_held: float = math.inf
) -> Iterator[tuple[WaitingReader, dict[int, Waiting]]]:
    """What is not acknowledged goes back at the end. What arrives meanwhile may be left."""
    try:
        left = session.ready(queue)
    except Missing:
        return
    if left:
        reader = WaitingReader(session, address, queue)
        reader.widen(_AT_ONCE)
        try:
            for deliveries in reader.until_silence():
                yield reader, reader.waiting(deliveries)
                if (left := left - len(deliveries)) <= 0 or reader.held >= most_held:
                    break
                if reader.window - reader.held < _AT_ONCE // 2:
                    reader.widen(min(reader.window, WIDEST))
        finally:
            with suppress(Error):
                reader.close()


def _send_overdue(session: Session, address: Address, sender: Sender, meanwhile: Callable[[], None]) -> None:
    """The broker may have stalled on their messages. As the keeper, put those where `move` finds them."""
    keeper = Keeper(session, address, lambda: nullcontext(sender), _TO_SETTLE)
    busy, enough, settled = Deadline(_TO_SETTLE), Deadline(_MOST_TO_SETTLE), 0
    while busy.left and enough.left:
        meanwhile()
        session.idle(min(keeper.work(), 0.05))
        if keeper.settled > settled:
            settled = keeper.settled
            busy.reset(_TO_SETTLE)
    keeper.resign()
