"""Between a body's bytes and its text: compression and charsets, as a message declares them."""

import codecs
import io
import re
import zlib
from functools import lru_cache
from typing import NamedTuple

from unimq._model.errors import InvalidBody, InvalidMessage

#: The header that names a body's compression, its charset, or both.
ENCODING = "content_encoding"
MAX_INFLATED = 64_000_000

_GZIP_START = b"\x1f\x8b"
_GLANCE = 4096
_COMPRESSIONS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "deflate"}
_UNCHANGED = frozenset({"identity", "binary", "7bit", "8bit"})
_BYTE_ORDER_MARKS = {
    "utf-16": (codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE),
    "utf-32": (codecs.BOM_UTF32_BE, codecs.BOM_UTF32_LE),
}
#: Python turns bytes into text with these too.
_NOT_CHARSETS = frozenset({"charmap", "idna", "punycode", "raw-unicode-escape", "unicode-escape"})
#: Spring writes `gzip, UTF-8`, and before 2.3 `gzip:UTF-8`.
_ENCODING_PART = re.compile(r"[^\s,:]+")


class Declared(NamedTuple):
    compressions: tuple[str, ...]
    #: Python's name for it.
    charset: str


@lru_cache(maxsize=256)
def declared(content_type: str | None, encoding: str | None) -> Declared:
    """Raises `InvalidBody` for a charset or an encoding that is not known."""
    compressions, charset = [], "utf-8"
    for part in _ENCODING_PART.findall(str(encoding or "").lower()):
        if part in _COMPRESSIONS:
            compressions.append(_COMPRESSIONS[part])
        elif part not in _UNCHANGED and not (charset := _codec(part)):
            raise InvalidBody(f"the body's {ENCODING} {part!r:.40} is not gzip, deflate or a known charset")
    name = _charset_in(content_type or "")
    # The `file` command says binary when it finds no charset.
    if name.lower() not in ("", "binary") and not (charset := _codec(name)):
        raise InvalidBody(f"the body's charset {name!r:.40} is not known")
    return Declared(tuple(compressions), charset)


def _charset_in(content_type: str) -> str:
    if ";" not in content_type:
        return ""
    from email.message import Message
    from email.utils import collapse_rfc2231_value

    parsed = Message()
    parsed["content-type"] = content_type
    return collapse_rfc2231_value(parsed.get_param("charset", ""))


def _codec(charset: str) -> str:
    """Empty if it is not a charset."""
    try:
        name = codecs.lookup(charset).name
        # This refuses codecs such as base64 and zlib.
        "".encode(name)
    except (LookupError, ValueError):
        return ""
    return "" if name in _NOT_CHARSETS else name


def to_text(body: bytes, how: Declared) -> str:
    if how.compressions:
        body = _inflate(body, how.compressions)
    try:
        return _decode(body, how.charset).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise InvalidBody(f"the body is not {how.charset.upper()} at byte {error.start}") from None


def _decode(body: bytes, charset: str, errors: str = "strict") -> str:
    # With no mark, the standard and Java read big-endian, and Python reads the machine's own order.
    if charset in _BYTE_ORDER_MARKS and not body.startswith(_BYTE_ORDER_MARKS[charset]):
        charset += "-be"
    return body.decode(charset, errors)


def to_json_source(body: bytes, how: Declared) -> bytes | str:
    """UTF-8 stays bytes, which JSON's parsers take as they are."""
    if how.charset != "utf-8":
        return to_text(body, how)
    return (_inflate(body, how.compressions) if how.compressions else body).removeprefix(codecs.BOM_UTF8)


def from_text(text: str, content_type: str) -> bytes:
    try:
        charset = declared(content_type, None).charset
        return text.encode(charset)
    except InvalidBody as error:
        raise InvalidMessage(f"{error}. Encode the body yourself, and publish the bytes") from None
    except UnicodeEncodeError as error:
        raise InvalidMessage(
            f"the body cannot be written as {charset.upper()} at character {error.start}"
        ) from None


def misreads(body: bytes, text: str, content_type: str, encoding: str) -> bool:
    """Whether a reader who follows `encoding` would not get `text` back. An unknown one may be true."""
    try:
        how = declared(content_type, encoding)
    except InvalidBody:
        return False
    return bool(how.compressions) or _decode(body, how.charset, "replace") != text


def lacks_compression(body: bytes, encoding: str) -> bool:
    """Whether `encoding` names a compression that the body plainly does not have. Only its start is read."""
    try:
        if not declared(None, encoding).compressions or body.startswith(_GZIP_START):
            return False
        _undeflate(body, _GLANCE)
    except InvalidBody:
        return False
    except (EOFError, zlib.error):
        return True
    return False


def _inflate(body: bytes, compressions: tuple[str, ...]) -> bytes:
    left, room = list(compressions), MAX_INFLATED
    while left:
        # Spring names the outermost layer first, and HTTP names it last.
        name = "gzip" if body.startswith(_GZIP_START) else "deflate"
        left.remove(name := name if name in left else left[0])
        try:
            body = _gunzip(body, room + 1) if name == "gzip" else _undeflate(body, room + 1)
        except (OSError, EOFError, zlib.error):
            raise InvalidBody(f"the body is not whole {name} data, as its {ENCODING} says") from None
        if (room := room - len(body)) < 0:
            raise InvalidBody(f"the body inflates past the limit of {MAX_INFLATED:,} bytes")
    return body


def _gunzip(data: bytes, most: int) -> bytes:
    from gzip import GzipFile

    return GzipFile(fileobj=io.BytesIO(data)).read(most)


def _undeflate(data: bytes, most: int) -> bytes:
    # Java puts zlib's header in front, and .NET does not.
    has_header = len(data) > 1 and data[0] & 15 == zlib.DEFLATED and not int.from_bytes(data[:2]) % 31
    stream = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    body = stream.decompress(data, most)
    if len(body) < most and (stream.unused_data or not stream.eof):
        raise EOFError
    return body
