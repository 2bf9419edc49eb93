"""Holding a message in the broker until it is due, with no help from a consumer.

A queue has one TTL, so a delay is a sum of powers of two. A message goes through a "hop" queue for each but
the last, and then through a wait queue. After each hop a headers exchange reads where it goes next.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from unimq.port import Address, Deadline, Refused
from unimq.record import now_ms
from unimq_rabbitmq import names, topology
from unimq_rabbitmq.session import Session

#: Only a route's first queue shows by itself that someone has deleted it.
_TRUSTED_FOR = 30.0
_MOST_STALE = 0.5
_DETOUR_MS = 1000


class Route(NamedTuple):
    #: The default exchange if the message needs only one queue, and not its routing key.
    exchange: str
    first_queue: str
    headers: dict[str, str]


class _Step(NamedTuple):
    #: The hop that the message comes from, or 0 for its publisher.
    after_ms: int
    wait_ms: int
    is_last: bool

    @property
    def header(self) -> dict[str, str]:
        return {f"{names.AFTER}{self.after_ms}": f"{'wait' if self.is_last else 'hop'}.{self.wait_ms}"}

    def queue(self, address: Address) -> str:
        return (names.wait_queue if self.is_last else names.hop)(address, self.wait_ms)

    def needs_exchange(self, address: Address) -> bool:
        return address.kind == "topic" or bool(self.after_ms) or not self.is_last


def _steps(address: Address, remaining_ms: int) -> tuple[_Step, ...]:
    # Only unimq reads a group's queue, and it sends an early message back for what remains.
    waits = [names.wait_for(remaining_ms)] if address.kind == "group" else names.waits_for(remaining_ms)
    return tuple(
        _Step(after, wait, wait == waits[-1]) for after, wait in zip([0, *waits], waits, strict=False)
    )


def _route(address: Address, steps: Sequence[_Step]) -> Route:
    if not steps[0].needs_exchange(address):
        return Route("", steps[0].queue(address), {})
    headers = {name: value for step in steps for name, value in step.header.items()}
    return Route(names.hop(address, 0), steps[0].queue(address), headers)


class Routes:
    """Plans routes for one connection, and declares what they need."""

    def __init__(self, session: Session) -> None:
        self._session = session
        #: By `names.waiter`.
        self._declared: dict[str, set[_Step]] = {}
        self._trusted = Deadline(_TRUSTED_FOR)

    def forget(self) -> None:
        self._declared.clear()
        self._trusted.reset(_TRUSTED_FOR)

    def plan(self, address: Address, dues: Sequence[int]) -> list[Route]:
        if not self._trusted.left:
            self.forget()
        declared = self._declared.setdefault(names.waiter(address), set())
        checked: set[_Step] = set()
        while True:
            fresh, now = Deadline(_MOST_STALE), now_ms()
            plans = {due: _steps(address, max(due - now, 1)) for due in set(dues)}
            needed = {step for steps in plans.values() for step in steps}
            if needed <= declared:
                break
            if _declare(self._session, address, new := needed - declared):
                # What had to be created may have been deleted, along with the rest.
                declared.clear()
            if address.kind == "topic" and not declared:
                _declare_way_out(self._session, address)
            if any(step.needs_exchange(address) for step in new):
                topology.save_bindings(self._session, names.hop(address, 0))
            checked |= new
            declared |= checked
            # The time that declaring took is added to each delay, unless we plan again.
            if needed <= declared and fresh.left:
                break
        routes = {steps: _route(address, steps) for steps in set(plans.values())}
        return [routes[plans[due]] for due in dues]


def _declare(session: Session, address: Address, steps: set[_Step]) -> bool:
    """Whether a queue had to be created."""
    linked = [step for step in steps if step.needs_exchange(address)]
    for ms in {step.after_ms for step in linked} | {step.wait_ms for step in linked if not step.is_last}:
        topology.ensure_exchange(session, names.hop(address, ms), "headers")
    created = topology.create_missing(
        session, {step.queue(address): _arguments(address, step) for step in steps}
    )
    for step in linked:
        match = {"x-match": "all"} | step.header
        session.call("queue_bind", step.queue(address), names.hop(address, step.after_ms), "", match)
    return created


def _arguments(address: Address, step: _Step) -> dict[str, Any]:
    if not step.is_last:
        return _holding(step.wait_ms, step.queue(address))
    if address.kind == "topic":
        return _holding(step.wait_ms, names.way_out(address).due)
    return _holding(step.wait_ms, "") | {"x-dead-letter-routing-key": names.queue(address)}


def _holding(wait_ms: int, then_exchange: str) -> dict[str, Any]:
    return topology.QUORUM | {
        "x-message-ttl": wait_ms,
        "x-dead-letter-exchange": then_exchange,
        # Without these two, a restart loses the messages that fall due during it.
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }


def _declare_way_out(session: Session, topic: Address) -> None:
    """From a topic's wait queues to its exchange: due > gate or detour > release > forward."""
    way = names.way_out(topic)
    session.call("exchange_declare", names.exchange(topic), passive=True)
    # A binding would not outlive the topic's exchange, but this name does.
    topology.ensure_exchange(session, way.forward, "fanout", fallback=names.exchange(topic))
    topology.ensure_exchange(session, way.release, "fanout")
    topology.ensure_exchange(session, way.detour, "fanout")
    topology.ensure_exchange(session, way.due, "fanout", fallback=way.detour)
    # A message that no queue takes would stay in its wait queue, and block it. The sink takes and drops all.
    # Its exchange leads nowhere, so that no policy can give it one that does.
    nowhere = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": way.gate}
    sink = topology.QUORUM | nowhere | {"x-message-ttl": 0, "x-dead-letter-strategy": "at-most-once"}
    topology.create_missing(session, {way.sink: sink, way.detour: _holding(_DETOUR_MS, way.release)})
    session.call("exchange_bind", way.forward, way.release)
    session.call("queue_bind", way.sink, way.release, "")
    session.call("queue_bind", way.detour, way.detour, "")
    # A broker that starts lets messages out before all bindings are back, so some groups would miss them.
    # The gate does not survive a restart, and without it they take the detour, which gives it time.
    with suppress(Refused):
        session.call("exchange_declare", way.gate, "fanout", durable=False)
        session.call("exchange_bind", way.release, way.gate)
        session.call("exchange_bind", way.gate, way.due)
