"""A record's metadata as named text fields, for brokers to store. docs/formats.md describes it.

What a broker cannot carry as a field of its own is "spilled" into fields that any broker can.
Other services copy all of a message's fields onto new messages, so a "seal" says which one they are for.
"""

import struct
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from itertools import chain
from zlib import crc32

from unimq._model.content import ENCODING, lacks_compression
from unimq.record import Record, time_or_zero

SEAL = "unimq_seal"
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
    "unimq_returned": "returned",
}
#: The fields that another service may set for itself, in the seal's order after the body.
_SEALED = ("id", "key", "content_type")
_SUMS = struct.Struct(">4I")
_SUM_CHARS = 8
_SUMS_CHARS = 4 * _SUM_CHARS
_SEPARATOR = b"\xff"  # never part of UTF-8
_SPILL_CHARS = 8000
_MOST_FIELDS = 200
#: More than any message within unimq's limits needs, and less than any broker's bound.
_MOST_BYTES = 30_000

Fits = Callable[[str, str], bool]


def pack(
    record: Record, fits: Fits, *, has_id: bool, has_key: bool, has_content_type: bool, id_mark: str = ""
) -> tuple[dict[str, str], bytes]:
    """The fields and the body to send. `has_*` say what the adapter puts in the broker's own places.

    If the broker's own ID will not be the record's, `id_mark` is a part of it that a new message's lacks.
    """
    fields, body = _fields_and_body(record, fits, has_id, has_key, has_content_type)
    sums = crc32(record.id.encode()), crc32(record.key.encode()), crc32(record.content_type.encode())
    fields[SEAL] = _SUMS.pack(crc32(body), *sums).hex() + id_mark
    return fields, body


def _fields_and_body(
    record: Record, fits: Fits, has_id: bool, has_key: bool, has_content_type: bool
) -> tuple[dict[str, str], bytes]:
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
    if record.returned:
        fields["unimq_returned"] = str(record.returned)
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


def unpack(record: Record, fields: Mapping[str, str], *, first_id: str = "") -> Record:
    """Complete `record`, which holds what came in the broker's own places. Never raises.

    If the broker itself has given the message another ID, `first_id` is where to look for the `id_mark`.
    """
    if (seal := fields.get(SEAL)) is None:
        return _take_all(record, fields)
    id, key, content_type, published_at = record.id, record.key, record.content_type, record.published_at
    if not (same_body := describes(fields, record.body)):
        fields = {name: value for name, value in fields.items() if name != _IN_BODY}
    _take_all(record, fields)
    # A record that was moved with no ID takes whichever the broker gives it.
    same_id = seal.startswith((_sum(record.id.encode()), "00000000"), _SUM_CHARS)
    if not (same_body and same_id and (seal[_SUMS_CHARS:] in (first_id or id) or not id)):
        # With our body, it is still of our content type.
        content_type = record.content_type if same_body else content_type
        _disown(record, Record(id, b"", key, {}, content_type, published_at), seal)
    return record


def describes(fields: Mapping[str, str], body: bytes) -> bool:
    """Whether `pack` gave this body with these fields. Fields with no seal are believed."""
    return SEAL not in fields or fields[SEAL].startswith(_sum(body))


def _sum(data: bytes) -> str:
    return crc32(data).to_bytes(4).hex()


def _disown(record: Record, native: Record, seal: str) -> None:
    """Forget what a new message has inherited. Users' headers stay, as do fields that its sender changed."""
    for number, name in enumerate(_SEALED, 1):
        if not seal.startswith(_sum(getattr(record, name).encode()), number * _SUM_CHARS):
            setattr(native, name, getattr(record, name))
    for name in chain(_TEXT.values(), _NUMBERS.values()):
        setattr(record, name, getattr(native, name))
    if lacks_compression(record.body, record.headers.get(ENCODING, "")):
        del record.headers[ENCODING]


def _take_all(record: Record, fields: Mapping[str, str]) -> Record:
    for name, value in fields.items():
        if name == SEAL:
            continue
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
