"""Bodies as JSON, plain or typed. Pydantic is imported only when a type needs it."""

import json
import re
from collections.abc import Callable
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

from unimq._model.errors import InvalidBody, InvalidMessage

_MOST_PROBLEMS = 5
_SHAPES = bytes.maketrans(b"123456789.E+", b"0000000000e-")
#: A whole number that a float might change. It starts with a fixed character, which makes the search quick.
_LONG_WHOLE = re.compile(rb"\.(?<=\d{16}\.)")


class _Masked(Exception):
    pass


@cache
def _secrets() -> ModuleType:
    from unimq._model import secrets

    return secrets


def _plain_unless_masked(value: object) -> object:
    secrets = _secrets()
    plain = secrets.serialized(value)
    if secrets.may_hold_mask(plain) and secrets.find_masked(value, plain) is not None:
        raise _Masked
    return plain


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain_unless_masked
).encode


def to_json(body: object) -> str:
    try:
        try:
            return _encode(body)
        except _Masked:
            path = _secrets().find_masked(body, _secrets().serialized(body))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidMessage(f"the body must be bytes, text or something JSON can hold: {error}") from None
    what = f"the body's field {'.'.join(path)}" if path else "the body"
    raise InvalidMessage(
        f"{what} is a secret, and Pydantic would send only its mask. "
        "Send its get_secret_value(), reveal it in a field_serializer, or exclude it"
    )


def from_json(source: bytes | str, **options: Any) -> Any:
    try:
        return json.loads(source, **options)
    except (ValueError, RecursionError) as error:
        raise InvalidBody(f"the body is not JSON: {error}") from None


def from_typed_json(source: bytes | str, kind: Any) -> Any:
    from pydantic import ValidationError

    try:
        return _validate(source if isinstance(source, bytes) else source.encode(errors="surrogatepass"), kind)
    except ValidationError as error:
        # Pydantic's own text quotes the values, which must stay out of logs.
        problems = [
            f"{'.'.join(map(str, problem['loc'])) or 'as a whole'}: {problem['msg']}"
            for problem in error.errors()[:_MOST_PROBLEMS]
        ]
    raise InvalidBody(f"the body is not a valid {getattr(kind, '__name__', kind)}: {'; '.join(problems)}")


def _validate(source: bytes, kind: Any) -> Any:
    adapter, may_round = _adapter(kind)
    if not may_round(source):
        return adapter.validate_json(source)
    from unimq._model import long_numbers

    return long_numbers.validate(adapter, source, from_json)


@lru_cache(maxsize=1024)
def _adapter(kind: Any) -> tuple[Any, Callable[[bytes], object]]:
    from pydantic import TypeAdapter

    adapter = TypeAdapter(kind)
    has_decimals = "'decimal'" in repr(dict(adapter.core_schema))
    return adapter, _has_long_number if has_decimals else _LONG_WHOLE.search


def _has_long_number(source: bytes) -> bool:
    """16 digits, or an exponent near a float's limits. A regular expression takes ten times as long."""
    shape = source.translate(_SHAPES)
    return b"0" * 16 in shape or b"0e000" in shape or b"0e-000" in shape
