"""A source's note, in a quorum queue with a single active consumer.

Being that consumer is the lock. Nobody publishes while holding it, because an alarm would freeze the
connection, lock and all. So an update proposes the next version first, and then looks whether it has won:
the first message of a version counts. It ends once all older ones are gone, so a reader needs only the head.
"""

import random
import time
from collections.abc import Callable
from typing import NamedTuple

from pika.spec import BasicProperties

from unimq.port import Address, Deadline, Missing, steady_time
from unimq.record import new_id
from unimq_rabbitmq import names, topology
from unimq_rabbitmq.reader import WIDEST, Reader
from unimq_rabbitmq.session import Session
from unimq_rabbitmq.writer import Writer

_PERSISTENT = BasicProperties(delivery_mode=2)
#: An update that is overtaken by more than these before it can look is applied again.
_WRITERS_KEPT = 32
_SILENCE = 0.25
_MOST_IN_LINE = 3.0
_LONGEST_PAUSE = 3.0


class _Note(NamedTuple):
    version: int = 0
    #: A token of each of the last updates, newest first.
    writers: tuple[str, ...] = ()
    text: str = ""

    def encode(self) -> bytes:
        return f"{self.version} {' '.join(self.writers)}\n{self.text}".encode()


def _decode(body: bytes) -> _Note:
    try:
        head, text = body.decode().split("\n", 1)
        version, *writers = head.split()
        return _Note(int(version), tuple(writers), text)
    except ValueError:
        return _Note()


def read(session: Session, address: Address) -> str:
    return _newest(session, address).text


def update(session: Session, writer: Writer, address: Address, change: Callable[[str], str]) -> None:
    note, losses = _newest(session, address), 0
    while (text := change(note.text)) != note.text:
        token, began = new_id()[:12], steady_time()
        proposal = _Note(note.version + 1, (token, *note.writers)[:_WRITERS_KEPT], text)
        _propose(session, writer, address, proposal)
        if token in _newest(session, address, proposal.version).writers:
            return
        # The more clients compete, the longer an attempt takes.
        losses += 1
        pause = 4 * losses * (steady_time() - began)
        _back_off(session, pause, f"other clients keep changing the note of {address}")
        note = _newest(session, address)


def _propose(session: Session, writer: Writer, address: Address, note: _Note) -> None:
    queue = names.note_queue(address)
    while True:
        try:
            if not writer.publish("", [(queue, _PERSISTENT, note.encode())]):
                return
            # Another client may still be creating the queue.
            _back_off(session, 0.05, f"{queue!r} takes no message")
        except Missing:
            # Only now, so that an alarm leaves no empty queue, which is slow to read.
            topology.declare_note(session, address)


def _newest(session: Session, address: Address, version: int = 1) -> _Note:
    """The note, after the proposals up to that version have been decided."""
    problem, was_silent = f"another client holds the note of {address}", False
    while True:
        reader = Reader(session, names.note_queue(address))
        try:
            if was_silent:
                # A queue that was emptied shows that only while nobody is in line for it.
                while (census := reader.census())[1] and not census[0]:
                    _back_off(session, 0.1, problem)
                if census == (0, 0) and session.census(reader.queue) == (0, 0):
                    return _Note()
            else:
                # A queue also looks unused while it starts, and consuming then would end the connection.
                starting = Deadline(topology.TO_START)
                while (census := reader.census()) == (0, 0) and starting.left:
                    _back_off(session, 0.05, problem)
            # Returned messages keep their order only if each reader takes them all.
            reader.widen(WIDEST)
            patience = min(_MOST_IN_LINE if any(census) else _SILENCE, session.deadline.left)
            if note := _sift(reader, version, patience):
                return note
        except Missing:
            return _Note()
        finally:
            reader.leave()
        was_silent = True


def _sift(reader: Reader, version: int, patience: float) -> _Note | None:
    """Leave only the newest note in the queue. None if our turn does not come."""
    newest, receipt, seen = _Note(), 0, []
    silence = Deadline(patience)
    while newest.version < version and silence.left:
        for delivery in reader.fetch(0.05):
            silence.reset(patience)
            seen.append(delivery.receipt)
            if (note := _decode(delivery.record.body)).version > newest.version:
                newest, receipt = note, delivery.receipt
    if outdated := [each for each in seen if each != receipt]:
        reader.ack(outdated)
        # The queue answers a new consumer once it has stored that, and so the acknowledgements before it.
        reader.widen(WIDEST)
    return newest if seen else None


def _back_off(session: Session, pause: float, problem: str) -> None:
    rest = Deadline(random.uniform(0, min(pause, _LONGEST_PAUSE)))
    while seconds := min(rest.left, session.deadline.slice(problem)):
        time.sleep(seconds)
