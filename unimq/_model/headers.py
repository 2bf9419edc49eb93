"""Headers as users give them, and as the text that a message carries."""

from collections.abc import Mapping

from unimq._model.errors import Error, InvalidMessage

MAX_HEADERS = 8192

Headers = Mapping[str, str | int | float | bool]


def header_texts(headers: object, error: type[Error], limited: bool = True) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise error(f"headers must be a mapping, not {type(headers).__name__}")
    texts = {}
    size = 0
    for name, value in headers.items():
        if not isinstance(name, str):
            raise error(f"a header's name must be text, not {name!r:.40}")
        # Each base class's own method is called, so that an enum member gives its value.
        if isinstance(value, str):
            text = str.__str__(value)
        elif isinstance(value, bool):
            text = "true" if value else "false"
        elif isinstance(value, float):
            text = float.__repr__(value)
        elif isinstance(value, int) and value.bit_length() < 10_000:
            text = int.__repr__(value)
        else:
            kind = type(value).__name__
            raise error(f"the header {name!r:.40} must be text, a number or a boolean, not {kind}")
        texts[str.__str__(name)] = text
        size += len(utf8(name + text, "a header", error))
    if size > MAX_HEADERS and limited:
        raise error(f"the headers are {size:,} bytes in all; the limit is {MAX_HEADERS:,}")
    return texts


def utf8(text: str, name: str, error: type[Error] = InvalidMessage) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as cause:
        raise error(f"{name} cannot be written as UTF-8: {cause.reason}") from None
