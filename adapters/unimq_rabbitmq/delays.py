"""Holding a message in the broker until it is due, with no help from a consumer.

A queue has one TTL, so a delay is a sum of powers of two. A message goes through a "hop" queue for each,
and then through the exit queue. After each hop a headers exchange reads where it goes next.

The process that moves it on can stall in the broker, and `keeper` makes up for that.
"""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from itertools import pairwise, starmap
from typing import Any, NamedTuple

from unimq.port import Address, Deadline, Refused
from unimq.record import now_ms
from unimq_rabbitmq import names, topology
from unimq_rabbitmq.parking import SPARE_KEPT_MS
from unimq_rabbitmq.session import Session

#: Only a route's first queue shows by itself that someone has deleted it.
_TRUSTED_FOR = 30.0
_MOST_STALE = 0.5
_DETOUR_MS = 1000
#: A receipt outlives its spare, or that would be taken for a message that has not arrived.
_RECEIPTS = topology.DISCARDING | {"x-message-ttl": SPARE_KEPT_MS + 600_000}


class Route(NamedTuple):
    first_queue: str
    headers: dict[str, Any]


class _Step(NamedTuple):
    #: The hop that the message comes from, or 0 for its publisher.
    after_ms: int
    #: The hop that it goes to, or 0 for the exit.
    wait_ms: int

    @property
    def header(self) -> dict[str, str]:
        return {f"{names.AFTER}{self.after_ms}": f"hop.{self.wait_ms}" if self.wait_ms else "exit"}

    def queue(self, address: Address) -> str:
        return names.hop(address, self.wait_ms) if self.wait_ms else names.exit_queue(address)


def _steps(remaining_ms: int) -> tuple[_Step, ...]:
    return tuple(starmap(_Step, pairwise([0, *names.waits_for(remaining_ms), 0])))


def _route(address: Address, steps: Sequence[_Step]) -> Route:
    headers: dict[str, Any] = {name: value for step in steps for name, value in step.header.items()}
    if address.kind != "topic":
        # A second routing key for the default exchange. A binding would not outlive the queue, and a
        # message that reached only the receipts would be lost.
        headers["BCC"] = [names.receipt_queue(address)]
    return Route(steps[0].queue(address), headers)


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
        once_bound = self._session.endpoint.memory.setdefault(("bound steps", names.waiter(address)), set())
        checked: set[_Step] = set()
        while True:
            fresh, now = Deadline(_MOST_STALE), now_ms()
            plans = {due: _steps(max(due - now, 1)) for due in set(dues)}
            needed = {step for steps in plans.values() for step in steps}
            if needed <= declared:
                break
            if _create(self._session, address, new := needed - declared):
                # What had to be created may have been deleted, along with the rest.
                declared.clear()
                once_bound.intersection_update(checked)
            # While a node is frozen, 3.x makes even a binding that exists wait for it.
            is_known = self._session.is_cluster and new <= once_bound
            with self._session.briefly("delays") if is_known else nullcontext():
                _bind(self._session, address, new)
                if address.kind == "topic" and not declared:
                    _declare_way_out(self._session, address)
                topology.save_bindings(self._session, names.hop(address, 0))
            once_bound |= new
            checked |= new
            declared |= checked
            # The time that declaring took is added to each delay, unless we plan again.
            if needed <= declared and fresh.left:
                break
        routes = {steps: _route(address, steps) for steps in set(plans.values())}
        return [routes[plans[due]] for due in dues]


def _create(session: Session, address: Address, steps: set[_Step]) -> bool:
    """Whether a queue had to be created."""
    for ms in {step.after_ms for step in steps} | {step.wait_ms for step in steps}:
        topology.ensure_exchange(session, names.hop(address, ms), "headers")
    hops = {names.hop(address, step.wait_ms): step.wait_ms for step in steps if step.wait_ms}
    queues = {name: _holding(wait_ms, name) for name, wait_ms in hops.items()}
    return topology.create_missing(session, end_queues(address) | queues)


def _bind(session: Session, address: Address, steps: set[_Step]) -> None:
    for step in steps:
        match = {"x-match": "all"} | step.header
        session.call("queue_bind", step.queue(address), names.hop(address, step.after_ms), "", match)


def end_queues(address: Address) -> dict[str, dict[str, Any]]:
    """The receipt queue and the exit queue, with their arguments."""
    # With a TTL of 0, a message goes to the keeper if there is one, and otherwise straight on.
    way_on = _holding(0, names.way_out(address).due if address.kind == "topic" else "")
    return {names.receipt_queue(address): _RECEIPTS, names.exit_queue(address): way_on}


def _holding(wait_ms: int, then_exchange: str) -> dict[str, Any]:
    return topology.forwarding(then_exchange) | {"x-message-ttl": wait_ms}


def _declare_way_out(session: Session, topic: Address) -> None:
    """From a topic's exit queue to its exchange: due > gate or detour > release > forward."""
    way = names.way_out(topic)
    session.call("exchange_declare", names.exchange(topic), passive=True)
    # A binding would not outlive the topic's exchange, but this name does.
    topology.ensure_exchange(session, way.forward, "fanout", fallback=names.exchange(topic))
    topology.ensure_exchange(session, way.release, "fanout")
    topology.ensure_exchange(session, way.detour, "fanout")
    topology.ensure_exchange(session, way.due, "fanout", fallback=way.detour)
    # A message that no queue takes would stay in the exit queue, and block it. The sink takes and drops all.
    sink = topology.DISCARDING | {"x-message-ttl": 0}
    topology.create_missing(session, {way.sink: sink, way.detour: _holding(_DETOUR_MS, way.release)})
    session.call("exchange_bind", way.forward, way.release)
    session.call("queue_bind", way.sink, way.release, "")
    session.call("queue_bind", names.receipt_queue(topic), way.release, "")
    session.call("queue_bind", way.detour, way.detour, "")
    # A broker that starts lets messages out before all bindings are back, so some groups would miss them.
    # The gate does not survive a restart, and without it they take the detour, which gives it time.
    with suppress(Refused):
        session.call("exchange_declare", way.gate, "fanout", durable=False)
        session.call("exchange_bind", way.release, way.gate)
        session.call("exchange_bind", way.gate, way.due)
