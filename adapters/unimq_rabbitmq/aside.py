"""A consumer's second connection, for its keeper to publish on.

Under an alarm RabbitMQ stops reading from a connection that publishes, and so would get no acknowledgements.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pika.spec import BasicProperties

from unimq.port import Deadline, Endpoint, Error, Unavailable
from unimq_rabbitmq import names
from unimq_rabbitmq.sender import Sender
from unimq_rabbitmq.session import Session

_WHILE_BLOCKED = 0.5
#: The broker stops reading just before a body, so it would confirm a message that has none.
_PROBE = names.NOWHERE, BasicProperties(), b"?"


class Blocked(Unavailable):
    """An alarm, which holds for every node."""


class _Borrowed(Deadline):
    """The consumer's deadline. Whoever waits by it keeps the consumer's connection alive."""

    def __init__(self, consumer: Session) -> None:
        self._consumer = consumer
        self.session: Session | None = None

    @property
    def left(self) -> float:
        return self._consumer.deadline.left

    def slice(self, problem: str) -> float:
        if self.session and self.session.blocked_by:
            raise Blocked(problem)
        self._consumer.turn(0)
        self._consumer.check()
        return super().slice(problem)


class Aside:
    """Opened when it is needed, and closed before it would need a heartbeat."""

    def __init__(self, endpoint: Endpoint, consumer: Session) -> None:
        self._endpoint = endpoint
        self._deadline = _Borrowed(consumer)
        self._sender: Sender | None = None
        self._in_use = Deadline(0)

    @contextmanager
    def __call__(self) -> Iterator[Sender]:
        self.tend()
        if (session := self._deadline.session) and session.blocked_by:
            raise Blocked(f"{self._endpoint} blocks publishers: {session.blocked_by}")
        try:
            if not self._sender:
                self._deadline.session = session = Session(self._endpoint, self._deadline)
                session.open()
                self._sender = Sender(session)
                # Only a publish shows an alarm, and what it leaves in the socket is stored afterwards.
                self._sender.writer().publish("", [_PROBE], mandatory=False)
            yield self._sender
        except Error:
            # Each new connection would leave the same messages in its socket, for when the alarm is over.
            if not (session and session.blocked_by):
                self.close()
            raise
        finally:
            self._in_use.reset(self._endpoint.heartbeat)

    def tend(self) -> float:
        """Returns the seconds until it should be called again."""
        if not (session := self._deadline.session):
            return math.inf
        if session.blocked_by:
            try:
                session.turn(0)
                session.check()
            except Error:
                self.close()
        elif not self._in_use.left:
            self.finish()
        return self._in_use.left or _WHILE_BLOCKED

    def finish(self) -> None:
        if (session := self._deadline.session) and not session.blocked_by:
            with suppress(Error):
                session.finish()
        self.close()

    def close(self) -> None:
        if self._deadline.session:
            self._deadline.session.close()
        self._deadline.session = self._sender = None
