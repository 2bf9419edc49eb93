"""A message as a line of text or of JSON, and back from JSON."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from typing import Any

from unimq import DeadLetter, InvalidBody, InvalidMessage, Message, Outgoing
from unimq.admin import to_record
from unimq.record import Record

_OPTIONS = ("id", "key", "order_key")
_READ = ("body", "body_base64", *_OPTIONS, "headers", "content_type")
#: These are for the reader. Most tell what happened to a message, and a new one starts afresh.
_SHOWN = ("published_at", "attempt", "reason", "error", "failed_at", "text")
_ONE_A_LINE = "Write one object a line: `jq -c .` converts pretty-printed JSON"
_AN_ARRAY = "this is a JSON array, but --json reads JSON Lines, one object a line. `jq -c '.[]'` converts it"
_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


@dataclass
class _Fraction:
    """A number as it was written, since a float would round it."""

    text: str


def moment(time: datetime) -> str:
    return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def fields(message: Message) -> dict[str, Any]:
    result: dict[str, Any] = {name: getattr(message, name) for name in (*_OPTIONS, "headers", "content_type")}
    result |= {"published_at": moment(message.published_at), "attempt": message.attempt}
    if isinstance(message, DeadLetter):
        result |= {"reason": message.reason, "error": message.error, "failed_at": moment(message.failed_at)}
    text = plain = None
    with suppress(InvalidBody):
        text = message.text
    with suppress(UnicodeDecodeError):
        plain = message.body.decode()
    if plain is not None and plain.removeprefix("\ufeff") == text:
        return result | {"body": plain}
    # Published again, text would not give the same bytes.
    result["body_base64"] = b64encode(message.body).decode()
    readable = plain if text is None else text
    return result if readable is None else result | {"text": readable}


def to_json(message: Message) -> str:
    return json.dumps(fields(message))


def to_text(message: Message) -> str:
    headers = json.dumps(message.headers, ensure_ascii=False)
    try:
        body = message.text
    except InvalidBody:
        body = message.body.decode(errors="backslashreplace")
    return "  ".join((moment(message.published_at), message.id, message.key or "-", headers, body))


def from_json(line: str, defaults: Outgoing) -> Record:
    given = _parse(line)
    headers = {} if given.get("headers") is None else given["headers"]
    if not isinstance(headers, dict):
        raise InvalidMessage("headers must be an object")
    headers = {**(defaults.headers or {}), **{name: _header(value) for name, value in headers.items()}}
    options = {name: _option(given[name]) for name in _OPTIONS if given.get(name) not in (None, "")}
    content_type = _option(given.get("content_type", defaults.content_type))
    if "body_base64" in given:
        body: bytes | str = _from_base64(given["body_base64"])
    elif isinstance(given["body"], str):
        body = given["body"]
    else:
        body, content_type = _written(given["body"]), content_type or "application/json"
    record = to_record(replace(defaults, body=body, headers=headers, content_type=content_type, **options))
    if given.get("content_type", True) in (None, ""):
        record.content_type = ""
    return record


def _option(value: object) -> Any:
    return float(value.text) if isinstance(value, _Fraction) else value


def _header(value: object) -> Any:
    """As `publish` would write the number, unless that rounds it."""
    if not isinstance(value, _Fraction):
        return value
    with suppress(ArithmeticError):
        if Decimal(value.text) == Decimal(repr(number := float(value.text))):
            return number
    return value.text


def _written(body: object) -> str:
    def write(value: object) -> str:
        if isinstance(value, dict):
            return "{" + ",".join([f"{_dumps(name)}:{write(part)}" for name, part in value.items()]) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(write, value)) + "]"
        return value.text if isinstance(value, _Fraction) else _dumps(value)

    try:
        return write(body)
    except ValueError:
        raise InvalidMessage("the body holds NaN or Infinity, which JSON does not allow") from None
    except RecursionError:
        raise InvalidMessage("its JSON is nested too deeply") from None


def _parse(line: str) -> dict[str, Any]:
    try:
        given = json.loads(line, parse_float=_Fraction)
    except json.JSONDecodeError as error:
        if line.lstrip().startswith("["):
            raise InvalidMessage(_AN_ARRAY) from None
        raise InvalidMessage(f"not JSON at column {error.colno}: {error.msg}. {_ONE_A_LINE}") from None
    except (ValueError, RecursionError):
        raise InvalidMessage("its JSON is nested too deeply, or holds too long a number") from None
    if isinstance(given, list):
        raise InvalidMessage(f"expected an object: {_AN_ARRAY}")
    if not isinstance(given, dict) or ("body" in given) == ("body_base64" in given):
        raise InvalidMessage(
            "expected an object with either body or body_base64. Without --json, a line is sent as it is"
        )
    for name in given:
        if name not in _READ and name not in _SHOWN:
            raise InvalidMessage(f"unknown field {name!r:.40}. Known: {', '.join(_READ)}")
    return given


def _from_base64(text: Any) -> bytes:
    try:
        return b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise InvalidMessage("body_base64 is not Base64") from None
