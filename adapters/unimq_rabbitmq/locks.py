"""Taking turns at looking through a queue, as two who look at once would each see only a part."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from unimq.port import Address, Refused
from unimq_rabbitmq import names, topology
from unimq_rabbitmq.session import Locked, Session


@contextmanager
def turn_at(session: Session, address: Address, meanwhile: Callable[[], object] = bool) -> Iterator[None]:
    """The lock is an exclusive queue, so it ends with its connection."""
    name, held = names.lock(address), False
    while not held:
        try:
            session.call("queue_declare", name, exclusive=True, arguments=topology.CLASSIC)
            held = True
        except Locked:
            meanwhile()
            time.sleep(min(0.05, session.deadline.slice(f"another client is looking through {address}")))
        except Refused:
            # A user who may not configure can still look.
            break
    try:
        yield
    finally:
        if held:
            session.call("queue_delete", name)
