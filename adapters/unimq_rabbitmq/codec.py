"""Records to and from AMQP properties."""

import json
from datetime import datetime
from operator import attrgetter
from typing import Any

from pika.spec import BasicProperties

from unimq import wire
from unimq.record import Record, time_or_zero

#: The broker writes these. Sent back to it, x-death makes it drop a message as a cycle.
_BROKERS = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count")
_PERSISTENT = 2
#: Properties that unimq does not set. A foreign message's arrive as headers.
_FOREIGN = ("correlation_id", "reply_to", "content_encoding", "type")
_foreign_values = attrgetter(*_FOREIGN)


def _is_short(text: str) -> bool:
    return len(text) < 64 or len(text.encode()) < 256


def _fits(name: str, value: str) -> bool:
    return name not in ("", "CC", "BCC") and not name.startswith(_BROKERS) and _is_short(name)


def encode(record: Record, *, routed_by_key: bool) -> tuple[BasicProperties, bytes]:
    has_id, has_type = _is_short(record.id), _is_short(record.content_type)
    headers, body = wire.pack(record, _fits, has_id=has_id, has_key=routed_by_key, has_content_type=has_type)
    properties = BasicProperties(
        content_type=(has_type and record.content_type) or None,
        headers=headers,
        delivery_mode=_PERSISTENT,
        message_id=record.id if has_id else None,
        timestamp=record.published_at // 1000,
    )
    return properties, body


def decode(method: Any, properties: Any, body: bytes) -> Record:
    fields = {}
    for name, value in (properties.headers or {}).items():
        if not (name := name if type(name) is str else _text(name)).startswith(_BROKERS):
            fields[name] = value if type(value) is str else _text(value)
    seconds, foreign = properties.timestamp or 0, _foreign_values(properties)
    record = Record(
        _text(properties.message_id),
        body,
        # Through the default exchange, the routing key is only the queue's name.
        _text(method.routing_key) if method.exchange else "",
        {name: _text(value) for name, value in zip(_FOREIGN, foreign, strict=True) if value}
        if any(foreign)
        else {},
        _text(properties.content_type),
        time_or_zero(seconds * 1000),
    )
    return wire.unpack(record, fields)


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
