"""A record's metadata as named text fields, for brokers to store. docs/formats.md describes it.

What a broker cannot carry as a field of its own is "spilled" into fields that any broker can.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from itertools import chain

from unimq.record import Record, time_or_zero

_OURS = "unimq_"
_ESCAPED = "unimq_header_"
_SPILL = "unimq_spill_"
_IN_BODY = "unimq_in_body"
_TEXT = {
    "unimq_id": "id",
    "unimq_key": "key",
    "unimq_content_type": "content_type",
    "unimq_order_key": "order_key",
    "unimq_reason": "reason",
    "unimq_error": "error",
    "unimq_sweep": "sweep",
    "unimq_echo": "echo",
}
_NUMBERS = {
    "unimq_published_at": "published_at",
    "unimq_attempt": "attempt",
    "unimq_due": "due",
    "unimq_expires": "expires",
    "unimq_failed_at": "failed_at",
    "unimq_passes": "passes",
}
_SEPARATOR = b"\xff"  # never part of UTF-8
_SPILL_CHARS = 8000
_MOST_FIELDS = 200
#: More than any message within unimq's limits needs, and less than any broker's bound.
_MOST_BYTES = 30_000

Fits = Callable[[str, str], bool]


def pack(
    record: Record, fits: Fits, *, has_id: bool, has_key: bool, has_content_type: bool
) -> tuple[dict[str, str], bytes]:
    """The fields and the body to send. `has_*` say what the adapter puts in the broker's own places."""
    fields = {"unimq_published_at": str(record.published_at)}
    if record.attempt != 1:
        fields["unimq_attempt"] = str(record.attempt)
    if record.due:
        fields["unimq_due"] = str(record.due)
    if record.expires:
        fields["unimq_expires"] = str(record.expires)
    if record.failed_at:
        fields["unimq_failed_at"] = str(record.failed_at)
    if record.passes:
        fields["unimq_passes"] = str(record.passes)
    texts = [(_ESCAPED + n if n.startswith(_OURS) else n, v) for n, v in record.headers.items()]
    for name, value in (
        ("unimq_id", "" if has_id else record.id),
        ("unimq_key", "" if has_key else record.key),
        ("unimq_content_type", "" if has_content_type else record.content_type),
        ("unimq_order_key", record.order_key),
        ("unimq_reason", record.reason),
        ("unimq_error", record.error),
        ("unimq_sweep", record.sweep),
        ("unimq_echo", record.echo),
    ):
        if value:
            texts.append((name, value))
    if not texts:
        return fields, record.body

    carried: dict[str, str] = {}
    spilled = []
    for name, value in texts:
        if len(carried) < _MOST_FIELDS and fits(name, value):
            carried[name] = value
        else:
            spilled.append((name, value))
    if spilled:
        text = b64encode(_join(spilled)).decode()
        for start in range(0, len(text), _SPILL_CHARS):
            carried[f"{_SPILL}{start // _SPILL_CHARS}"] = text[start : start + _SPILL_CHARS]
    if len("".join(chain(carried, carried.values())).encode()) > _MOST_BYTES:
        # Only a copy of a foreign message gets here. It must stay whole, or it could never be settled.
        prefix = _join(texts)
        return fields | {_IN_BODY: str(len(prefix))}, prefix + record.body
    return fields | carried, record.body


def unpack(record: Record, fields: Mapping[str, str]) -> Record:
    """Complete `record`, which holds what came in the broker's own places. Never raises."""
    for name, value in fields.items():
        try:
            _take(record, name, value, fields)
        except ValueError:
            record.headers[name] = value
            record.unreadable = f"its header {name} is malformed"
            if name == f"{_SPILL}0":
                record.headers |= {n: v for n, v in fields.items() if n.startswith(_SPILL)}
    return record


def _take(record: Record, name: str, value: str, fields: Mapping[str, str]) -> None:
    if not name.startswith(_OURS):
        record.headers[name] = value
    elif name in _NUMBERS:
        if not (number := time_or_zero(int(value))):
            raise ValueError
        setattr(record, _NUMBERS[name], number)
    elif name in _TEXT:
        setattr(record, _TEXT[name], value)
    elif name == f"{_SPILL}0" and fields:
        text = "".join(fields.get(f"{_SPILL}{index}", "") for index in range(len(fields)))
        _take_joined(record, b64decode(text, validate=True))
    elif name == _IN_BODY and fields:
        if not 0 < (size := int(value)) <= len(record.body):
            raise ValueError
        _take_joined(record, record.body[:size])
        record.body = record.body[size:]
    elif not (name.startswith(_SPILL) and f"{_SPILL}0" in fields):
        record.headers[name.removeprefix(_ESCAPED)] = value


def _join(pairs: list[tuple[str, str]]) -> bytes:
    return _SEPARATOR.join(text.encode() for pair in pairs for text in pair)


def _take_joined(record: Record, data: bytes) -> None:
    texts = [part.decode() for part in data.split(_SEPARATOR)]
    for name, value in list(zip(texts[::2], texts[1::2], strict=True)):
        # With no fields to look in, a spill cannot hold another spill.
        _take(record, name, value, {})
