"""Declaring and deleting exchanges and queues."""

import re
from contextlib import suppress
from typing import Any

from unimq.port import Address, ConfigError, Missing, Refused, Unsupported
from unimq_rabbitmq import names
from unimq_rabbitmq.session import Mismatch, Session

#: How long a new quorum queue can exist without working.
TO_START = 2.0
# With no limit, 4.x drops a message at its 21st delivery and 3.10 returns it out of order.
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
_ORDERED = "x-single-active-consumer"


def declare(session: Session, address: Address) -> None:
    if address.kind == "topic":
        declare_exchange(session, address)
        return
    name = names.queue(address)
    arguments = _QUORUM | ({_ORDERED: True} if address.ordered else {})
    _create_missing(session, {names.queue(address.dead_letters): _QUORUM, name: arguments})
    try:
        session.call("queue_declare", name, durable=True, arguments=arguments)
    except Mismatch as mismatch:
        # Anything else about a queue that someone else declared is used as it is.
        if address.ordered or _ORDERED in str(mismatch):
            raise ConfigError(
                f"{address} exists and cannot be used with ordered={address.ordered}. "
                f"Use the other value, or delete it first. {mismatch}"
            ) from None
    except Refused:
        # A user who may not configure can use the queue, but cannot ask how it is set up.
        if address.ordered:
            raise
    if address.kind == "group":
        bind(session, address, name)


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


def declare_wait(session: Session, address: Address, wait_ms: int) -> None:
    arguments = {
        "x-message-ttl": wait_ms,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": names.queue(address),
        # Without these two, a restart loses the messages that fall due during it.
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
    _create_missing(session, {names.wait_queue(address, wait_ms): _QUORUM | arguments})


def declare_note(session: Session, address: Address) -> None:
    _create_missing(session, {names.note_queue(address): _QUORUM | {_ORDERED: True}})


def _create_missing(session: Session, queues: dict[str, dict[str, Any]]) -> None:
    created = ""
    for name, arguments in queues.items():
        try:
            session.call("queue_declare", name, passive=True)
        except Missing:
            with suppress(Mismatch):
                session.call("queue_declare", name, durable=True, arguments=arguments)
            created = name
    if created:
        # For some seconds, kill -9 makes 3.10 forget the newest quorum queue and its confirmed
        # messages. Declaring a newer one ends that at once.
        scratch = names.scratch_queue(created)
        with suppress(Refused, Missing):
            session.call("queue_declare", scratch, durable=True, arguments=_QUORUM | {"x-expires": 60_000})
            session.call("queue_delete", scratch)


def delete(session: Session, address: Address) -> None:
    if address.kind == "topic":
        session.call("exchange_delete", names.exchange(address))
        return
    waits = [names.wait_queue(address, wait) for wait in names.WAITS]
    for name in (*waits, names.note_queue(address), names.queue(address), names.queue(address.dead_letters)):
        session.call("queue_delete", name)
    # It expires by itself, so a user who may not remove it can still delete the source.
    with suppress(Refused):
        session.call("queue_delete", names.tally_queue(names.peek_token(address)))
