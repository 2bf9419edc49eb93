"""Records to and from AMQP properties."""

import json
from dataclasses import replace
from datetime import datetime
from operator import attrgetter
from typing import Any

from pika.spec import BasicProperties

from unimq import wire
from unimq.record import Record, new_id, time_or_zero

#: The broker writes these. Sent back to it, x-death makes it drop a message as a cycle.
_BROKERS = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count")
_PERSISTENT = 2
#: Properties that are headers to unimq, in both directions.
_FOREIGN = ("correlation_id", "reply_to", "content_encoding", "type")
_foreign_values = attrgetter(*_FOREIGN)
_foreign_names = frozenset(_FOREIGN)
#: The broker closes a channel that names this in reply_to without consuming from it.
_DIRECT_REPLY = "amq.rabbitmq.reply-to"


def _is_short(text: str) -> bool:
    return len(text) < 64 or len(text.encode()) < 256


def _fits(name: str, value: str) -> bool:
    return name not in ("", "CC", "BCC") and not name.startswith(_BROKERS) and _is_short(name)


def encode(record: Record, *, routed_by_key: bool) -> tuple[BasicProperties, bytes]:
    has_id, has_type = _is_short(record.id), _is_short(record.content_type)
    foreign: dict[str, Any] = {}
    if not _foreign_names.isdisjoint(record.headers):
        foreign, record = _split_foreign(record)
    mark = "" if has_id else new_id()
    headers, body = wire.pack(
        record, _fits, has_id=has_id, has_key=routed_by_key, has_content_type=has_type, id_mark=mark
    )
    properties = BasicProperties(
        content_type=(has_type and record.content_type) or None,
        headers=headers,
        delivery_mode=_PERSISTENT,
        message_id=mark or record.id,
        timestamp=record.published_at // 1000,
        **foreign,
    )
    return properties, body


def _split_foreign(record: Record) -> tuple[dict[str, str], Record]:
    """The headers that are properties, and the record to pack.

    They stay headers too, as a header named `type` may be just that to its readers. The encoding does not,
    or it would be copied onto other bodies.
    """
    values = {name: record.headers.get(name, "") for name in _FOREIGN}
    foreign = {n: v for n, v in values.items() if v and _is_short(v) and v != _DIRECT_REPLY}
    if "content_encoding" in foreign:
        record = replace(record, headers={n: v for n, v in record.headers.items() if n != "content_encoding"})
    return foreign, record


def decode(method: Any, properties: Any, body: bytes) -> Record:
    fields = {}
    for name, value in (properties.headers or {}).items():
        if not (name := name if type(name) is str else _text(name)).startswith(_BROKERS):
            fields[name] = value if type(value) is str else _text(value)
    seconds, foreign = properties.timestamp or 0, _foreign_values(properties)
    own = {n: _text(v) for n, v in zip(_FOREIGN, foreign, strict=True) if v} if any(foreign) else {}
    record = Record(
        _text(properties.message_id),
        body,
        # Through the default exchange, the routing key is only the queue's name.
        _text(method.routing_key) if method.exchange else "",
        own.copy(),
        _text(properties.content_type),
        time_or_zero(seconds * 1000),
    )
    if not (own and wire.SEAL in fields):
        return wire.unpack(record, fields)
    if "content_encoding" in own:
        # It may have been copied onto another body, which `unpack` judges.
        fields["content_encoding"] = own.pop("content_encoding")
    wire.unpack(record, fields)
    # We write the same in both places, so a header that differs was copied from another message.
    record.headers |= own
    return record


def _text(value: object) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=_text, ensure_ascii=False, skipkeys=True)
    return str(int(value) if isinstance(value, int) else value)
