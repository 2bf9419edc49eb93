"""Validating JSON that has numbers which a float would change.

Pydantic's parser puts any number with a point through a float. So we parse, and it validates Python's
values. For those it chooses other members of a union, so its own reading of the JSON still says which types.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

#: A longer int would not fit a float field.
_MOST_DIGITS = 300


class _Written(float):
    """A float to most fields. Pydantic makes a `Decimal` from a float's text, which here has every digit."""

    text: str

    def __str__(self) -> str:
        return self.text


def validate(adapter: TypeAdapter[Any], source: bytes, parse: Callable[..., Any]) -> Any:
    long: list[str] = []

    def parse_float(make_long: Callable[[str], object], text: str) -> object:
        number = float(text)
        try:
            if Decimal(text) == Decimal(repr(number)):
                return number
        except ArithmeticError:
            raise ValueError("a number's exponent is too large") from None
        long.append(text)
        return make_long(text)

    value = parse(source, parse_float=partial(parse_float, _plain_number))
    if not long:
        return adapter.validate_json(source)
    exact = _validate_python(adapter, source, value)
    try:
        usual = adapter.validate_json(source)
    except ValidationError:
        # It is valid only with every digit.
        usual = exact
    result = _merge(exact, usual, _with_usual_type, set())
    if _may_choose_float(adapter):
        # `Decimal | float` takes any number as a float, and its text as a Decimal. A validator that
        # expects no text can fail in any way, and then the floats stay.
        with suppress(Exception):
            texts = parse(source, parse_float=partial(parse_float, str))
            return _merge(result, adapter.validate_python(texts, strict=False), _with_every_digit, set())
    return result


@lru_cache(maxsize=1024)
def _may_choose_float(adapter: TypeAdapter[Any]) -> bool:
    schema = repr(dict(adapter.core_schema))
    return all(name in schema for name in ("'union'", "'decimal'", "'float'"))


def _plain_number(text: str) -> float:
    if (exact := Decimal(text)).adjusted() < _MOST_DIGITS and exact == int(exact):
        return int(exact)
    written = _Written(text)
    written.text = text
    return written


def _validate_python(adapter: TypeAdapter[Any], source: bytes, value: Any) -> Any:
    with suppress(ValidationError):
        return adapter.validate_python(value)
    # A strict model takes a date as text, say, only from JSON. So JSON's rules judge the types.
    try:
        adapter.validate_json(source)
    except ValidationError as error:
        if any(problem["type"].endswith(("_type", "_parsing")) for problem in error.errors()):
            raise
    return adapter.validate_python(value, strict=False)


def _with_usual_type(exact: Any, usual: Any) -> Any:
    if isinstance(usual, Decimal) and isinstance(exact, int | float):
        return Decimal(str(exact))
    if type(exact) is _Written:
        return float(exact)
    # These may have lost digits, or hold something that has.
    is_rounded = type(usual) is int and isinstance(exact, Decimal)
    has_parts = isinstance(usual, BaseModel | dict | list | tuple | set | frozenset) or is_dataclass(usual)
    return exact if type(exact) is type(usual) or is_rounded or has_parts else usual


def _with_every_digit(value: Any, from_text: Any) -> Any:
    is_same_number = type(value) is float and isinstance(from_text, Decimal) and float(from_text) == value
    return from_text if is_same_number and from_text != Decimal(repr(value)) else value


def _merge(ours: Any, other: Any, choose: Callable[[Any, Any], Any], seen: set[int]) -> Any:
    """Two results for one body, part by part. `seen` is there as a validator can link a part to its whole."""
    merge = partial(_merge, choose=choose, seen=seen)
    if type(ours) in (list, tuple) and type(other) in (list, tuple) and len(ours) == len(other):
        return type(ours)(map(merge, ours, other))
    if type(ours) is not type(other) or id(ours) in seen:
        return choose(ours, other)
    if isinstance(ours, dict):
        seen.add(id(ours))
        for key in ours.keys() & other.keys():
            ours[key] = merge(ours[key], other[key])
    elif isinstance(ours, BaseModel):
        merge(vars(ours), vars(other))
        merge(ours.model_extra, other.model_extra)
    elif is_dataclass(ours):
        seen.add(id(ours))
        for name in (field.name for field in fields(ours)):
            if hasattr(ours, name) and hasattr(other, name):
                object.__setattr__(ours, name, merge(getattr(ours, name), getattr(other, name)))
    return choose(ours, other)
