"""Finding a Pydantic secret that was serialized as its mask, so that its value would be lost."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_json

_STARS = "**********"
_SCALARS = frozenset({str, int, float, bool, type(None)})


def may_hold_mask(plain: object) -> bool:
    """A quick test. A false secret, such as `Secret(0)`, is masked as "", and a subclass as it likes."""
    text = to_json(plain)
    return _STARS.encode() in text or b'""' in text or bool(Secret.__subclasses__())


def find_masked(value: object, plain: Any, above: tuple[int, ...] = ()) -> list[str] | None:
    """The path to a secret in `value` that `plain`, its serialized form, has masked."""
    if isinstance(value, Secret | SecretStr | SecretBytes):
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
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield "", None, key
            yield str(key), key, part
    elif isinstance(value, list | tuple | set | frozenset | deque):
        for index, part in enumerate(value):
            yield str(index), index, part
    elif isinstance(value, BaseModel):
        kind = type(value)
        declared = kind.model_fields
        for name, part in value:
            if not (field := declared.get(name)) or not field.exclude:
                yield name, (field and field.serialization_alias) or name, part
        for name, computed in kind.model_computed_fields.items():
            yield name, computed.alias or name, getattr(value, name)
    elif is_dataclass(value):
        for each in fields(value):
            yield each.name, each.name, getattr(value, each.name, None)


def _holds(plain: object, masks: list[str]) -> bool:
    if isinstance(plain, dict):
        return any(_holds(part, masks) for pair in plain.items() for part in pair)
    if isinstance(plain, list):
        return any(_holds(part, masks) for part in plain)
    return plain in masks
