"""A source's note: the message with the highest version in its note queue. The first of a version counts.

A reader only browses, so neither a full store nor a writer holds it up. A writer is the queue's exclusive
consumer, and removes all but the newest note, so that no old message pins the broker's journal.
"""

from collections.abc import Callable

from unimq.port import Deadline
from unimq.record import new_id, now_ms
from unimq_activemq import names
from unimq_activemq.session import Session

#: In seconds: how often a writer looks for other sources' idle notes, and the age at which it renews them.
IDLE = 600
_OPTIONS = {"ack": "client-individual", "activemq.exclusive": "true", "activemq.prefetchSize": 100}


def _version(body: bytes) -> int:
    """0 for a marker."""
    number, is_note, _ = body.partition(b"\n")
    return int(number) if is_note else 0


def _newest(session: Session, queue: str) -> tuple[int, str]:
    bodies = [b""]
    session.browse(queue, lambda _, body: bodies.append(body))
    newest = max(bodies, key=_version)
    return _version(newest), newest.partition(b"\n")[2].decode()


def read(session: Session, queue: str) -> str:
    return _newest(session, queue)[1]


def renew_idle(session: Session) -> bool:
    """Write again the notes that nobody updates. Returns whether there was time for all.

    KahaDB keeps the file of an old message, and without ack compaction every later file that acknowledges
    a message in a kept one. Regular updates make that all of them.
    """
    idle: set[str] = set()
    selector = f"JMSTimestamp < {now_ms() - IDLE * 1000}"
    session.browse(names.ALL_NOTES, lambda headers, _: idle.add(headers["destination"]), selector=selector)
    enough = Deadline(0.5)
    while idle and enough.left:
        Writer(session, Deadline(1), idle.pop()).update(str)
    return not idle


class Writer:
    def __init__(self, session: Session, deadline: Deadline, queue: str) -> None:
        self._session = session
        self._deadline = deadline
        self._queue = queue
        self._arrived: set[str] = set()
        self._version = 0
        #: The headers of the newest note, which alone stays unacknowledged.
        self._held: dict[str, str] = {}

    def update(self, change: Callable[[str], str]) -> None:
        session = self._session
        subscription = session.subscribe(self._queue, self._sift, _OPTIONS)
        session.confirm()
        try:
            self._await_turn()
            # A writer that was cut off can still have a note on its way, which then takes the version.
            while not self._write(change):
                pass
        finally:
            session.unsubscribe(subscription)
            session.forget([self._held["ack"]] if self._held else [])
            session.confirm()

    def _await_turn(self) -> None:
        knock = Deadline(0.05)
        while not self._arrived:
            if not knock.left:
                # An empty queue would not show that our turn has come.
                self._send(b"knock")
                knock.reset(1)
            self._session.idle(min(knock.left, self._deadline.slice("another client holds the note")))

    def _write(self, change: Callable[[str], str]) -> bool:
        version, text = _newest(self._session, self._queue)
        token = self._send(b"%d\n%s" % (version + 1, change(text).encode()))
        while token not in self._arrived:
            self._session.idle(self._deadline.slice("the note's queue has stopped"))
        return self._held.get("correlation-id") == token

    def _send(self, body: bytes) -> str:
        headers = {"destination": self._queue, "persistent": "true", "content-length": len(body)}
        self._session.write("SEND", headers | {"correlation-id": (token := new_id())}, body)
        self._session.confirm()
        return token

    def _sift(self, headers: dict[str, str], body: bytes) -> None:
        self._arrived.add(headers.get("correlation-id", ""))
        if (version := _version(body)) > self._version:
            self._version, self._held, headers = version, headers, self._held
        if headers:
            self._session.write("ACK", {"id": headers["ack"]}, receipt=False)
