"""The parsers of what brokers send, fed in memory."""

import json
import struct
import tracemalloc
import zlib
from contextlib import contextmanager, suppress

import lz4.frame
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from stomp.utils import parse_frame
from test_wire import stored_message

from unimq import Unavailable
from unimq_activemq.frames import NotStomp, parse, split_frames
from unimq_rocketmq.codec import decode
from unimq_rocketmq.remoting import NotRemoting, Reply, split_replies

MIB = 1024 * 1024
COMPRESSORS = {
    "lz4": (0x101, lz4.frame.compress),
    "zstd": (0x201, zstandard.compress),
    "zlib": (0x301, zlib.compress),
    "zlib from an old client": (0x001, zlib.compress),
}
bodies = st.binary(max_size=20) | st.just(b"\n\n\0MESSAGE\ncontent-length:1\n\n")
chunk_sizes = st.lists(st.integers(1, 30), max_size=30)


@contextmanager
def allocating_under(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def feed(split, data, sizes):
    """What comes out when the data arrives in chunks, and what is left over."""
    buffer, results = bytearray(), []
    for size in (*sizes, len(data)):
        buffer += data[:size]
        data = data[size:]
        results += split(buffer)
    return results, bytes(buffer)


@st.composite
def damaged(draw, valid):
    data = bytearray(b"".join(draw(st.lists(valid, min_size=1, max_size=3))))
    patches = st.binary(max_size=4) | st.sampled_from([b"\x7f\xff\xff\xff", b"\xff" * 4, bytes(4), b"9" * 11])
    for _ in range(draw(st.integers(1, 3))):
        at, patch = draw(st.integers(0, len(data))), draw(patches)
        data[at : at + draw(st.sampled_from([len(patch), len(patch), 0, 1, len(data)]))] = patch
    return bytes(data)


def remoting_frame(header, body=b""):
    data = json.dumps(header).encode()
    return struct.pack(">II", 4 + len(data) + len(body), len(data)) + data + body


def compressed_message(name, body):
    flags, compress = COMPRESSORS[name]
    return stored_message("UNIQ_KEY\x01i\x02", compress(body), flags)


stomp_frames = st.one_of(
    bodies.map(lambda body: b"MESSAGE\nid:1\ncontent-length:%d\n\n%s" % (len(body), body)),
    st.sampled_from([b"RECEIPT\nreceipt-id:1\n\n", b"CONNECTED\n\n", b"ERROR\nmessage:no\n\ntext\n\nmore"]),
)
odd_values = st.sampled_from([1, 0, None, "x", 1.5, float("inf"), float("nan"), [], [1], ["ab"], {"a": 1}])
remoting_frames = st.builds(
    remoting_frame,
    odd_values
    | st.fixed_dictionaries(
        {"flag": st.just(1) | odd_values, "code": st.just(0) | odd_values, "opaque": st.just(7) | odd_values},
        optional={"extFields": odd_values, "remark": odd_values},
    ),
    bodies,
)
stored_messages = st.one_of(
    st.builds(stored_message, st.just("TAGS\x01k\x02unimq_attempt\x012\x02"), bodies),
    st.builds(compressed_message, st.sampled_from(list(COMPRESSORS)), bodies),
)


@given(st.lists(st.tuples(st.sampled_from([b"", b"\n", b"\n\n", b"\r\n"]), stomp_frames)), chunk_sizes)
def test_stomp_frames_survive_heartbeats_and_any_chunking(pairs, sizes):
    data = b"".join(beats + frame + b"\0" for beats, frame in pairs)
    assert feed(split_frames, data, sizes) == ([frame for _, frame in pairs], b"")


@given(st.lists(st.tuples(st.booleans(), bodies), max_size=5), chunk_sizes)
def test_remoting_replies_survive_requests_and_any_chunking(frames, sizes):
    data, replies = b"", []
    for number, (is_reply, body) in enumerate(frames):
        data += remoting_frame({"flag": int(is_reply), "code": 3, "opaque": number}, body)
        replies += [(number, Reply(3, "", {}, body))] * is_reply
    assert feed(split_replies, data, sizes) == (replies, b"")


@pytest.mark.parametrize(
    ("split", "declared", "valid"),
    [
        (split_frames, NotStomp, stomp_frames.map(lambda frame: frame + b"\0")),
        (split_replies, NotRemoting, remoting_frames),
    ],
    ids=["stomp", "remoting"],
)
@given(data=st.data())
def test_any_bytes_split_or_raise_the_declared_error_however_they_arrive(split, declared, valid, data):
    stream = data.draw(st.binary() | valid | damaged(valid))

    def outcome(sizes):
        with allocating_under(MIB), suppress(declared):
            return repr(feed(split, stream, sizes))
        return None

    assert outcome(data.draw(chunk_sizes)) == outcome([])


# ActiveMQ escapes a carriage return, and ends no line with one.
header_lines = st.lists(
    st.sampled_from(
        [b":", b"\\", b"\\\\", b"c", b"n", b"r", b"x:", b" ", b"\0", b"\xff", "é\u2028".encode()]
    ),
    min_size=1,
).map(b"".join)


@given(st.lists(header_lines), st.binary() | st.just(b"\n\na:b\n\n"))
def test_a_stomp_frame_is_read_as_stomp_py_reads_it(lines, body):
    data = b"\n".join([b"MESSAGE", *lines, b"", body])
    theirs = parse_frame(data)
    assert parse(data) == (theirs.cmd, theirs.headers, theirs.body)


@pytest.mark.parametrize("start", [b"MESSAGE\n", b"MESSAGE\n\n", b"MESSAGE\ncontent-length:999999999999\n\n"])
def test_an_endless_stomp_frame_is_given_up(monkeypatch, start):
    monkeypatch.setattr("unimq_activemq.frames._LARGEST_FRAME", 1000)
    with pytest.raises(NotStomp):
        split_frames(bytearray(start + b"x" * 1000))


@pytest.mark.parametrize(
    "data",
    [struct.pack(">II", 2**31, 2), struct.pack(">II", 100_004, 100_000) + b"[" * 100_000],
    ids=["huge", "deep"],
)
def test_an_absurd_remoting_frame_is_refused_at_once(data):
    with pytest.raises(NotRemoting):
        split_replies(bytearray(data))


@given(st.binary() | damaged(stored_messages))
def test_any_bytes_decode_or_raise_unavailable(data):
    with allocating_under(20 * MIB), suppress(Unavailable):
        for count, _ in enumerate(decode(data), 1):
            assert count * 91 <= len(data), "every message must use up some of the input"


@pytest.mark.parametrize("name", COMPRESSORS)
class TestCompressed:
    @given(data=st.data())
    def test_a_damaged_body_never_stops_the_next_message(self, name, data):
        flags, compress = COMPRESSORS[name]
        body = data.draw(damaged(bodies.map(compress)))
        with allocating_under(20 * MIB):
            first, second = decode(stored_message("", body, flags) + stored_message("", b"next"))
        assert second.record.body == b"next"
        assert not first.record.unreadable or first.record.body == body

    def test_the_largest_body_is_read(self, name):
        [stored] = decode(compressed_message(name, bytes(4 * MIB)))
        assert (stored.record.unreadable, len(stored.record.body)) == ("", 4 * MIB)

    def test_a_body_that_is_cut_short_is_unreadable(self, name):
        flags, compress = COMPRESSORS[name]
        [stored] = decode(stored_message("", compress(bytes(range(256)))[:-2], flags))
        assert stored.record.unreadable

    def test_a_bomb_is_unreadable_and_kept_as_it_came(self, name):
        flags, compress = COMPRESSORS[name]
        bomb = compress(bytes(48 * MIB))
        with allocating_under(20 * MIB):
            [stored] = decode(stored_message("", bomb, flags))
        assert "larger than 4 MiB" in stored.record.unreadable
        assert stored.record.body == bomb
