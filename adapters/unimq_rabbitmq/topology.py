"""Declaring and deleting exchanges and queues."""

import re
from contextlib import nullcontext, suppress
from typing import Any

from unimq.port import Address, ConfigError, Missing, Refused, Unsupported
from unimq_rabbitmq import dropped, names
from unimq_rabbitmq.session import Mismatch, Session

#: How long a new quorum queue can exist without working.
TO_START = 2.0
# With no limit, 4.x drops a message at its 21st delivery and 3.10 returns it out of order.
QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
#: What it drops goes to a queue that never exists, so that no policy can send it to one that does.
DISCARDING = QUORUM | {
    "x-dead-letter-exchange": "",
    "x-dead-letter-routing-key": names.NOWHERE,
    "x-dead-letter-strategy": "at-most-once",
}
CLASSIC = {"x-queue-type": "classic"}
_ORDERED = "x-single-active-consumer"


def forwarding(exchange: str) -> dict[str, Any]:
    """For a queue that sends on what expires in it."""
    return QUORUM | {
        "x-dead-letter-exchange": exchange,
        # Without these two, a restart loses the messages that expire during it.
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }


def _arguments(address: Address) -> dict[str, Any]:
    return (
        _format_1_arguments(address)
        | dropped.arguments(address)
        # Under a policy with a length limit, the default is to drop the oldest message.
        | {"x-overflow": "reject-publish"}
        # From 3.12 this replaces the default of 30 minutes, after which a running message is repeated.
        | {"x-consumer-timeout": 2**31 - 1}
    )


def _format_1_arguments(address: Address) -> dict[str, Any]:
    return QUORUM | ({_ORDERED: True} if address.ordered and not address.dead else {})


def declare(session: Session, address: Address) -> None:
    if address.kind == "topic":
        declare_exchange(session, address)
        return
    name = names.queue(address)
    queues = {names.queue(each): _arguments(each) for each in (address.dead_letters, address)}
    if missing := _missing(session, queues):
        dropped.declare(session, address)
        _create(session, missing)
    try:
        _check_order(session, address)
    except Refused:
        # A user who may not configure can use the queue, but cannot ask how it is set up.
        if address.ordered:
            raise
    if address.kind == "group":
        bound = session.endpoint.memory.setdefault("bound groups", set())
        # While a node is frozen, 3.x makes even a binding that exists wait for it.
        is_known = session.is_cluster and address in bound and not missing
        with session.briefly("bindings") if is_known else nullcontext():
            bind(session, address, name)
            save_bindings(session, name)
        bound.add(address)


def _check_order(session: Session, address: Address) -> None:
    """The broker names only the first argument that differs, so each set that we may have used is tried."""
    mismatches = []
    for arguments in (_arguments(address), _format_1_arguments(address)):
        try:
            session.call("queue_declare", names.queue(address), durable=True, arguments=arguments)
            return
        except Mismatch as mismatch:
            mismatches.append(str(mismatch))
    about_order = [text for text in mismatches if _ORDERED in text]
    # Anything else about a queue that someone else declared is used as it is.
    if address.ordered or about_order:
        raise ConfigError(
            f"{address} exists and cannot be used with ordered={address.ordered}. "
            f"Use the other value, or delete it first. {(about_order or mismatches)[-1]}"
        )


def ensure_exchange(session: Session, name: str, kind: str, fallback: str = "") -> None:
    """`fallback` is the exchange for what no binding takes."""
    try:
        arguments = {"alternate-exchange": fallback} if fallback else {}
        session.call("exchange_declare", name, kind, durable=True, arguments=arguments)
    except Refused as refusal:
        # A user who may not configure can use what exists.
        try:
            session.call("exchange_declare", name, passive=True)
        except Missing:
            raise refusal from None


def declare_exchange(session: Session, address: Address) -> None:
    try:
        session.call("exchange_declare", names.exchange(address), passive=True)
    except Missing:
        session.call("exchange_declare", names.exchange(address), "topic", durable=True)


def bind(session: Session, address: Address, queue: str) -> None:
    """Old bindings stay: during a deploy, running consumers may still want them."""
    exchange = names.exchange(address)
    try:
        session.call("exchange_declare", exchange, "topic", durable=True)
    except Mismatch as mismatch:
        if "current is 'direct'" in str(mismatch) and any(re.search("[*#]", key) for key in address.keys):
            raise Unsupported(
                f"{exchange!r} is a direct exchange, so list its keys, with no wildcards"
            ) from None
    except Refused:
        declare_exchange(session, address)
    for key in address.keys:
        session.call("queue_bind", queue, exchange, key)


def save_bindings(session: Session, name: str) -> None:
    """For some seconds, kill -9 can undo the newest binding. A later change takes it to disk."""
    scratch = names.scratch_exchange(name)
    with suppress(Refused):
        session.call("exchange_declare", scratch, "fanout", durable=True)
        session.call("exchange_delete", scratch)


def declare_note(session: Session, address: Address) -> None:
    create_missing(session, {names.note_queue(address): QUORUM | {_ORDERED: True}})


def declare_keeper_queue(session: Session, address: Address) -> None:
    """Any one of its notices will do for a new keeper, so it keeps only a few."""
    few = {"x-max-length": 100, "x-overflow": "drop-head"}
    create_missing(session, {names.keeper_queue(address): DISCARDING | few | {_ORDERED: True}})


def create_missing(session: Session, queues: dict[str, dict[str, Any]]) -> bool:
    """Whether any was."""
    if missing := _missing(session, queues):
        _create(session, missing)
    return bool(missing)


def exists(session: Session, queue: str) -> bool:
    try:
        session.call("queue_declare", queue, passive=True)
    except Missing:
        return False
    return True


def _missing(session: Session, queues: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: arguments for name, arguments in queues.items() if not exists(session, name)}


def _create(session: Session, queues: dict[str, dict[str, Any]]) -> None:
    for name, arguments in queues.items():
        with suppress(Mismatch):
            session.call("queue_declare", name, durable=True, arguments=arguments)
    # For some seconds, kill -9 makes the broker forget the newest quorum queue and its confirmed
    # messages. Declaring a newer one ends that at once.
    scratch = names.scratch_queue(name)
    with suppress(Refused, Missing):
        life_ms = 1000 if session.is_cluster else 60_000
        session.call("queue_declare", scratch, durable=True, arguments=QUORUM | {"x-expires": life_ms})
        # While a node is down, 3.x takes 5 s to delete a quorum queue.
        if not session.is_cluster:
            session.call("queue_delete", scratch)


def delete(session: Session, address: Address) -> None:
    _delete_delays(session, address)
    if address.kind == "topic":
        session.call("exchange_delete", names.exchange(address))
        return
    both = address.source, address.dead_letters
    for name in (names.note_queue(address), *map(names.queue, both)):
        session.call("queue_delete", name)
    # If a consumer binds it during a delete, 4.2 fails at each later delete until it is declared again.
    ensure_exchange(session, names.dropped_exchange(address), "direct")
    session.call("exchange_delete", names.dropped_exchange(address))
    for name in map(names.dropped_queue, both):
        with session.briefly(name):
            session.call("queue_delete", name)
    # It expires by itself, so a user who may not remove it can still delete the source.
    with suppress(Refused), session.briefly("tally"):
        session.call("queue_delete", names.tally_queue(names.peek_token(address)))


def _delete_delays(session: Session, address: Address) -> None:
    queues, exchanges = [names.keeper_queue(address), *names.timed_queues(address)], []
    for kind in (names.RETRY, names.SPARE):
        queues += reversed(names.park_queues(address, kind).values())
    if address.kind != "group":
        queues += [names.exit_queue(address), names.receipt_queue(address)]
        exchanges = [names.hop(address, wait) for wait in (0, *names.WAITS)]
    if address.kind == "topic":
        way = names.way_out(address)
        queues += [way.detour, way.sink]
        exchanges += [way.due, way.gate, way.detour, way.release, way.forward]
    for name in queues:
        session.call("queue_delete", name)
    for name in exchanges:
        session.call("exchange_delete", name)
