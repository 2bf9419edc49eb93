"""Finding out what STOMP does not say about a broker.

A probe runs on a connection of its own, since a broker may block or drop the connection instead of answering.
"""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from unimq.port import Deadline, Endpoint, Refused, Unavailable
from unimq.record import new_id, now_ms
from unimq_activemq import names
from unimq_activemq.session import Session

#: Marks a message that is for no handler.
SEED = "unimq_seed"
_ADVISORY = "/topic/ActiveMQ.Advisory"
#: XStream has a cheaper path for a subscriber that names a format.
_AS_XML = {"transformation": "jms-advisory-xml"}
_NAME = re.compile(rb"<string>(.*?)</string>")


@dataclass
class Findings:
    destinations: set[str] = field(default_factory=set)
    feeding_topics: set[str] = field(default_factory=set)
    has_scheduler: bool | None = None


@functools.lru_cache(maxsize=16)
def findings(run: str) -> Findings:
    """Settings change only with a restart, so all of this process's connections to one run share them."""
    return Findings()


class _Share(Deadline):
    def __init__(self, seconds: float, whole: Deadline) -> None:
        super().__init__(seconds)
        self._whole = whole

    @property
    def left(self) -> float:
        return min(super().left, self._whole.left)


@contextmanager
def aside(endpoint: Endpoint, deadline: Deadline, seconds: float) -> Iterator[Session]:
    session = Session(endpoint, _Share(seconds, deadline))
    try:
        session.open()
        yield session
        # The broker logs a warning for a client that just hangs up.
        with suppress(Unavailable):
            session.disconnect()
    finally:
        session.network.close()


def destinations(session: Session, *, with_topics: bool) -> set[str] | None:
    """A new subscriber to these advisories is told of all that exist. None if advisories are off."""
    found: set[str] = set()
    alive: list[bool] = []

    def note(kind: str, _: dict[str, str], body: bytes) -> None:
        if (name := _NAME.search(body)) and b"<operationType>0<" in body:
            found.add(f"/{kind.lower()}/{name[1].decode(errors='replace')}")

    # With a receipt the broker would hold the list back at first, and keep only 1,000 entries of it.
    for kind in ("Queue", "Topic") if with_topics else ("Queue",):
        session.subscribe(f"{_ADVISORY}.{kind}", functools.partial(note, kind), _AS_XML, receipt=False)
    # An empty list shows nothing, but the advisory about the first `catch_up` does.
    about_us = f"{_ADVISORY}.Consumer.Queue.{names.NOWHERE}.>"
    session.subscribe(about_us, lambda *_: alive.append(True), _AS_XML, receipt=False)
    session.catch_up()
    session.catch_up()
    return found if alive else None


def feeds(session: Session, topic: str, queue: str, token: str) -> bool:
    """Whether the topic's messages reach the queue, on which the caller subscribes to the seed `token`."""
    with suppress(Refused):
        if (answer := _expires_in_both(session, topic, queue, token)) is not None:
            return answer
    return _arrives(session, names.PROBE_GROUP, {"destination": names.PROBE_TOPIC})


def _expires_in_both(session: Session, topic: str, queue: str, token: str) -> bool | None:
    """A message that has expired is routed, but stored and delivered nowhere. Advisories show its way."""
    reached: set[str] = set()
    for kind, destination in (("Topic", topic), ("Queue", queue)):
        advisory = f"{_ADVISORY}.Expired.{kind}.{names.bare(destination)}"
        session.subscribe(advisory, lambda *_, kind=kind: reached.add(kind), _AS_XML)
    session.confirm()
    session.write("SEND", {"destination": topic, "expires": 1, SEED: token})
    session.confirm()
    session.catch_up()
    return "Queue" in reached if reached else None


def has_scheduler(session: Session) -> bool:
    """Without one, the broker delivers a delayed message at once."""
    return not _arrives(session, names.PROBE_QUEUE, {"AMQ_SCHEDULED_DELAY": "1000"})


def clock(session: Session) -> float:
    """The broker's time. It stamps a message that comes without a time."""
    token = new_id()
    stamps: list[str] = []
    options = {"selector": f"{SEED} = '{token}'"}
    session.subscribe(names.PROBE_QUEUE, lambda frame, _: stamps.append(frame["timestamp"]), options)
    session.confirm()
    # With no expiry, which a clock that is far ahead would take for past.
    session.write("SEND", {"destination": names.PROBE_QUEUE, SEED: token})
    session.confirm()
    session.wait(lambda: stamps)
    return int(stamps[0]) / 1000


def answering(endpoint: Endpoint, deadline: Deadline, seconds: float) -> str | None:
    """A name for the running broker behind one host, or None if none answers there, as on a standby."""
    with suppress(Unavailable), aside(endpoint, deadline, seconds) as session:
        return session.broker
    return None


def _arrives(session: Session, queue: str, headers: dict[str, str]) -> bool:
    """Whether a message with these headers is in the queue before a plain one that is sent after it."""
    token = new_id()
    arrived: list[str] = []
    # This also clears away the delayed messages of earlier probes.
    selector = f"{SEED} LIKE '{token}%' OR scheduledJobId IS NOT NULL"
    session.subscribe(
        queue,
        lambda frame, _: arrived.append("" if "scheduledJobId" in frame else frame[SEED]),
        {"selector": selector},
    )
    session.confirm()
    plain = {"destination": queue, "expires": now_ms() + 3_600_000}
    session.write("SEND", plain | {SEED: f"{token} first"} | headers)
    session.write("SEND", plain | {SEED: token})
    session.confirm()
    session.wait(lambda: token in arrived)
    return f"{token} first" in arrived
