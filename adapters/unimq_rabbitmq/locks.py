"""Taking turns at looking through a queue, as two who look at once would each see only a part."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from unimq.port import Address, Deadline, Refused
from unimq_rabbitmq import names, topology
from unimq_rabbitmq.session import Locked, Session

#: A client that looks through dead letters is their consumer for all but a moment of its turn.
_ABANDONED_AFTER = 2.0


@contextmanager
def turn_at(session: Session, address: Address, meanwhile: Callable[[], object] = bool) -> Iterator[None]:
    """The lock is an exclusive queue, so it ends with its connection."""
    name, held, successors, unused = names.lock(address), False, 0, Deadline(_ABANDONED_AFTER)
    while not held:
        try:
            session.call("queue_declare", name, exclusive=True, arguments=topology.CLASSIC)
            held = True
        except Locked:
            meanwhile()
            if not (session.is_cluster and address.dead) or session.census(names.queue(address))[1]:
                unused.reset(_ABANDONED_AFTER)
            elif not unused.left:
                # 4.x keeps the exclusive queues of a dead node until that is back.
                successors += 1
                name = names.lock(address).replace(":", f".{successors}:", 1)
                unused.reset(_ABANDONED_AFTER)
            time.sleep(min(0.05, session.deadline.slice(f"another client is looking through {address}")))
        except Refused:
            # A user who may not configure can still look.
            break
    try:
        yield
    finally:
        if held:
            session.call("queue_delete", name)
