"""Serializing with Pydantic, and finding a secret that it masked, so that its value would be lost."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_json, to_jsonable_python

_STARS = "**********"
_SECRETS = (Secret, SecretStr, SecretBytes)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_SCALARS = frozenset({str, int, float, bool, type(None)})


def serialized(value: object) -> object:
    if isinstance(value, Iterator):
        raise TypeError("an iterator is not one message. publish_many takes several")
    return to_jsonable_python(value, by_alias=True, inf_nan_mode="constants", fallback=_unknown)


def _unknown(value: object) -> str:
    """Pydantic 2.9 knows a secret only as a model's field."""
    if not isinstance(value, _SECRETS):
        raise TypeError(f"it holds a value of the type {type(value).__name__}")
    return _STARS


def may_hold_mask(plain: object) -> bool:
    """A quick test. A false secret, such as `Secret(0)`, is masked as "", and a subclass as it likes."""
    text = to_json(plain)
    return _STARS.encode() in text or b'""' in text or bool(Secret.__subclasses__())


def find_masked(value: object, plain: Any, above: tuple[int, ...] = ()) -> list[str] | None:
    """The path to a secret in `value` that `plain`, its serialized form, has masked."""
    if isinstance(value, _SECRETS):
        secret = value.get_secret_value()
        masks = [mask for mask in (_STARS, str(value)) if mask != secret]
        return [] if _holds(plain, masks) else None
    above += (id(value),)
    for name, key, part in _parts(value):
        if type(part) not in _SCALARS and id(part) not in above:
            try:
                below = plain[key] if isinstance(plain, dict | list) else plain
            except (LookupError, TypeError):
                # A serializer has given it another shape, so the mask may be anywhere in that.
                below = plain
            if (path := find_masked(part, below, above)) is not None:
                return [name, *path] if name else path
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any, object]]:
    """Each part's name, its key when serialized, and the part."""
    if isinstance(value, _SEQUENCES):
        if not _SCALARS.issuperset(map(type, value)):
            yield from ((str(index), index, part) for index, part in enumerate(value))
    elif isinstance(value, BaseModel):
        kind = type(value)
        for name, part in (vars(value) | (value.model_extra or {})).items():
            if type(part) in _SCALARS:
                continue
            if not (field := kind.model_fields.get(name)) or not field.exclude:
                yield name, (field and field.serialization_alias) or name, part
        for name, computed in kind.model_computed_fields.items():
            yield name, computed.alias or name, getattr(value, name)
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield "", None, key
            yield str(key), key, part
    elif is_dataclass(value):
        for each in fields(value):
            yield each.name, each.name, getattr(value, each.name, None)


def _holds(plain: object, masks: list[str]) -> bool:
    if isinstance(plain, dict):
        return any(_holds(part, masks) for pair in plain.items() for part in pair)
    if isinstance(plain, list):
        return any(_holds(part, masks) for part in plain)
    return plain in masks
