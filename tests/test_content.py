"""Charsets and compression, as a message declares them."""

import gzip
import json
import tracemalloc
import zlib
from contextlib import suppress
from encodings.aliases import aliases

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unimq import InvalidBody, InvalidMessage, Message, Outgoing
from unimq.admin import to_record
from unimq.record import Record

TEXT = '["实时"]'
UTF8, GBK = TEXT.encode(), TEXT.encode("gbk")


def received(body, content_type="", encoding=None):
    return Message(Record("i", body, "", {"content_encoding": encoding} if encoding else {}, content_type))


@pytest.mark.parametrize(
    ("body", "content_type", "encoding"),
    [
        (GBK, 'text/plain; format=flowed; Charset="GBK"', None),
        (GBK, "text/plain", "GBK"),
        (GBK, "text/plain;charset=gbk", "UTF-8"),
        (UTF8, "text/plain; charset=", "identity"),
        (UTF8, "", "binary"),
        (TEXT.encode("utf-8-sig"), "", None),
        (TEXT.encode("utf-16"), "text/plain; charset=UTF-16", None),
        (f"\ufeff{TEXT}".encode("utf-16-be"), "text/plain; charset=UTF-16BE", None),
        (TEXT.encode("utf-16-be"), "text/plain; charset=UTF-16", None),
        (gzip.compress(TEXT.encode("utf-32-be")), "", "gzip, UTF-32"),
        (TEXT.encode("utf-32"), "", "UTF-32"),
        (UTF8, "application/json; charset=binary", None),
        (GBK, "text/plain; charset=BINARY", "GBK"),
        (gzip.compress(TEXT.encode("utf-8-sig")), "", "GZIP"),
        (gzip.compress(UTF8[:3]) + gzip.compress(UTF8[3:]), "", "x-gzip"),
        (gzip.compress(GBK), "", "gzip:GBK"),
        (zlib.compress(GBK), "", "deflate, GBK"),
        (zlib.compress(UTF8, wbits=-15), "", "deflate"),
        (gzip.compress(zlib.compress(UTF8)), "", "gzip, deflate, UTF-8"),
        (gzip.compress(zlib.compress(UTF8)), "", "deflate, gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_body_is_read_as_declared(body, content_type, encoding):
    message = received(body, content_type, encoding)
    assert (message.text, message.json(), message.json(list[str])) == (TEXT, ["实时"], ["实时"])
    assert message.body == body


NOT_CHARSETS = [
    "klingon",
    "base64",
    "zlib",
    "rot13",
    "unicode_escape",
    "idna",
    "punycode",
    "undefined",
    "a\0",
]


@pytest.mark.parametrize(
    ("body", "content_type", "encoding", "cause"),
    [
        *((b"", f"text/plain; charset={name}", None, "charset .* is not known") for name in NOT_CHARSETS),
        *((b"1", "", name, "content_encoding .* is not gzip") for name in ["br", *NOT_CHARSETS]),
        (b"1\xff", "text/plain; charset=GBK", None, "not GBK at byte 1"),
        (b"plain", "", "gzip", "not whole gzip"),
        (gzip.compress(b"1")[:-1], "", "gzip", "not whole gzip"),
        (zlib.compress(b"1")[:-1], "", "deflate", "not whole deflate"),
        (zlib.compress(b"1") * 2, "", "deflate", "not whole deflate"),
    ],
    ids=lambda value: "",
)
def test_body_that_cannot_be_read_is_invalid(body, content_type, encoding, cause):
    message = received(body, content_type, encoding)
    for read in (lambda: message.text, message.json, lambda: message.json(int)):
        with pytest.raises(InvalidBody, match=cause):
            read()


names = st.sampled_from([*sorted(set(aliases.values())), "gzip", "deflate"]) | st.text(max_size=8)


@given(st.binary(), st.sampled_from(["=", "*=", "*=a'b'", "*0*="]), names, names | st.none())
def test_no_declaration_raises_anything_else(body, equals, charset, encoding):
    message = received(body, f"text/plain; charset{equals}{charset}", encoding)
    for read in (lambda: message.text, message.json, lambda: message.json(int)):
        with suppress(InvalidBody):
            read()


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_bomb_is_found_without_inflating_it_all(encoding):
    stream = zlib.compressobj(wbits=31 if encoding == "gzip" else 15)
    first, more = (stream.compress(bytes(1_000_000)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    tracemalloc.start()
    try:
        with pytest.raises(InvalidBody, match="inflates past the limit of 64,000,000"):
            received(first + more * 1000, "", encoding).json()
        assert tracemalloc.get_traced_memory()[1] < 250_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("body", [TEXT, json.loads(TEXT)])
def test_text_is_sent_in_its_charset_and_under_no_encoding_that_would_misread_it(body):
    assert to_record(Outgoing(body, content_type="text/x; charset=GBK")).body == GBK
    with pytest.raises(InvalidMessage, match="klingon"):
        to_record(Outgoing(body, content_type="text/x; charset=klingon"))
    for encoding, stays in ("gzip", False), ("GBK", False), ("UTF-8", True), ("the user's own", True):
        record = to_record(Outgoing(body, content_type="text/x", headers={"content_encoding": encoding}))
        assert bool(record.headers) == stays


def test_received_headers_are_republished_even_past_the_limit():
    headers = {"stack": "x" * 20_000}
    assert to_record(Outgoing(Message(Record("i", b"", headers=headers)))).headers == headers


def test_encoding_stays_with_its_body_and_not_with_the_headers():
    message = received(gzip.compress(UTF8), "", "gzip")
    for given_headers in {}, {"tenant": "t"}, {"content_encoding": "identity"}:
        assert to_record(Outgoing(message, headers=given_headers)).headers == message.headers | given_headers
    assert to_record(Outgoing(message.body, headers=message.headers)).headers == {"content_encoding": "gzip"}
    assert to_record(Outgoing(UTF8, headers=message.headers)).headers == {}
