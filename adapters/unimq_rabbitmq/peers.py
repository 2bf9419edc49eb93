"""What a client can find out about the nodes behind its URL's hosts."""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

from unimq.port import Deadline, Error
from unimq_rabbitmq.session import Session

_MOST_FOR_EACH = 3.0


def visit(session: Session) -> Iterator[Session]:
    """A new session with each host that takes one, in turn."""
    hosts = session.endpoint.hosts
    seconds = min(_MOST_FOR_EACH, session.deadline.left / 2 / len(hosts))
    for host, port in hosts:
        with closing(Session(replace(session.endpoint, host=host, port=port), Deadline(seconds))) as peer:
            try:
                peer.open()
            except Error:
                continue
            yield peer
            with suppress(Error):
                peer.finish()


def count_down(session: Session) -> int:
    return len(session.endpoint.hosts) - sum(1 for _ in visit(session)) if session.is_cluster else 0


def most_are_down(session: Session) -> bool:
    return 2 * count_down(session) > len(session.endpoint.hosts)
