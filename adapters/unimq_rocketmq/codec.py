"""Records to and from RocketMQ's stored messages."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import lz4.frame
import zstandard

from unimq import wire
from unimq.port import Unavailable
from unimq.record import Record, new_id, time_or_zero

#: The broker or Apache's client acts on these, or writes them.
_BROKERS = frozenset(
    """
    TAGS WAIT DELAY RETRY_TOPIC ORIGIN_GROUP REAL_TOPIC REAL_QID TRAN_MSG PGROUP MIN_OFFSET MAX_OFFSET
    BUYER_ID ORIGIN_MESSAGE_ID TRANSFER_FLAG CORRECTION_FLAG RECONSUME_TIME MSG_REGION TRACE_ON UNIQ_KEY
    TRANS_OFFSET EXTEND_UNIQ_INFO MAX_RECONSUME_TIMES CONSUME_START_TIME INNER_NUM INNER_BASE DUP_INFO
    CHECK_IMMUNITY_TIME_IN_SECONDS TRAN_PREPARED_QUEUE_OFFSET TRANSACTION_CHECK_TIMES INSTANCE_ID TTL
    ARRIVE_TIME PUSH_REPLY_TIME CLUSTER MSG_TYPE POP_CK POP_CK_OFFSET 1ST_POP_TIME REDIRECT TRACE_CONTEXT
    PROPERTY_FORWARD_QUEUE_ID INNER_MULTI_DISPATCH INNER_MULTI_QUEUE_OFFSET BORN_TIMESTAMP __SHARDINGKEY
    DLQ_ORIGIN_TOPIC DLQ_ORIGIN_MESSAGE_ID __transactionId__ __LITE_TOPIC __BORNHOST __CRC32#
    """.split()
)
_BROKERS_PREFIXES = ("TIMER_", "__RMQ.", "_SYS_")
#: RocketMQ loses an empty body, so one byte stands in for it.
_EMPTY = "unimq_empty"
#: Marks a foreign body that we compressed, because its headers had to join it and took it past the limit.
_SHRUNK = "unimq_zlib"
_LARGEST_BODY = 4 * 1024 * 1024
_ROOM_FOR_HEADERS = 256 * 1024

_HEAD = struct.Struct(">iI4xi4xq8xiq")
_AFTER_HOSTS = struct.Struct(">i8xi")
_SHORT_TOPIC_MAGIC, _LONG_TOPIC_MAGIC = 0xDAA320A7, 0xDAA320AB
_COMPRESSED, _BORN_IPV6, _STORED_IPV6 = 1, 16, 32


class Timer(NamedTuple):
    """Where a delayed message goes, and when."""

    topic: str
    queue: int
    fires_at: int


class Stored(NamedTuple):
    record: Record
    topic: str
    queue: int
    offset: int
    redelivered: bool
    #: The broker's own receipt, on a message whose lease once ran out.
    receipt: str | None
    timer: Timer | None


def _is_brokers(name: str) -> bool:
    return name in _BROKERS or name.startswith(_BROKERS_PREFIXES)


def _fits_text(text: str) -> bool:
    return bool(text) and "\x01" not in text and "\x02" not in text


def _fits_own_place(text: str) -> bool:
    """A foreign ID or tag can fill the properties by itself, so a long one must count among the fields."""
    return len(text) < 256 and _fits_text(text)


def _fits(name: str, value: str) -> bool:
    return _fits_text(name) and _fits_text(value) and not _is_brokers(name)


def encode(record: Record, delay_ms: int = 0) -> tuple[str, bytes]:
    """The properties and the body."""
    has_id, has_key = _fits_own_place(record.id), _fits_own_place(record.key)
    mark = "" if has_id else new_id()
    fields, body = wire.pack(
        record, _fits, has_id=has_id, has_key=has_key, has_content_type=False, id_mark=mark
    )
    fields["UNIQ_KEY"] = mark or record.id
    if has_key:
        fields["TAGS"] = record.key
    if delay_ms:
        fields["TIMER_DELAY_MS"] = str(delay_ms)
    if not body:
        fields[_EMPTY], body = "true", b"\0"
    elif len(record.body) <= _LARGEST_BODY < len(body):
        fields[_SHRUNK], body = "true", zlib.compress(body)
    return "".join([f"{name}\x01{value}\x02" for name, value in fields.items()]), body


def batch_entry(properties: str, body: bytes) -> bytes:
    data = properties.encode()
    size = 22 + len(body) + len(data)
    return b"".join((struct.pack(">i12xi", size, len(body)), body, struct.pack(">H", len(data)), data))


def decode(data: bytes) -> Iterator[Stored]:
    start = 0
    while start < len(data):
        try:
            stored, start = _decode_one(data, start)
        except (struct.error, ValueError):
            raise Unavailable("RocketMQ sent a message in a layout that unimq does not know") from None
        yield stored


def _decode_one(data: bytes, start: int) -> tuple[Stored, int]:
    size, magic, queue, offset, flags, born_at = _HEAD.unpack_from(data, start)
    at = start + _HEAD.size + (20 if flags & _BORN_IPV6 else 8) + 8 + (20 if flags & _STORED_IPV6 else 8)
    returns, body_size = _AFTER_HOSTS.unpack_from(data, at)
    body_start = at + _AFTER_HOSTS.size
    topic_start = body_start + body_size + (1 if magic == _SHORT_TOPIC_MAGIC else 2)
    topic_end = topic_start + int.from_bytes(data[body_start + body_size : topic_start])
    end = topic_end + 2 + int.from_bytes(data[topic_end : topic_end + 2])
    if (
        magic not in (_SHORT_TOPIC_MAGIC, _LONG_TOPIC_MAGIC)
        or body_size < 0
        or not end <= start + size <= len(data)
    ):
        raise ValueError
    pairs = data[topic_end + 2 : end].decode(errors="backslashreplace").split("\x02")
    properties = {name: value for name, _, value in (pair.partition("\x01") for pair in pairs) if value}

    record = Record(
        properties.get("UNIQ_KEY", ""), data[body_start : body_start + body_size], properties.get("TAGS", "")
    )
    record.published_at = time_or_zero(born_at)
    try:
        if flags & _COMPRESSED:
            record.body = _decompress(record.body, flags >> 8 & 7)
        if _SHRUNK in properties:
            record.body = _unshrunk(record.body, properties)
            del properties[_SHRUNK]
    except (ValueError, RuntimeError, zlib.error, zstandard.ZstdError) as error:
        record.unreadable = f"its body cannot be decompressed: {error}"
    if properties.pop(_EMPTY, None) and record.body == b"\0":
        record.body = b""
    wire.unpack(record, {name: value for name, value in properties.items() if not _is_brokers(name)})
    topic = data[topic_start:topic_end].decode()
    timer = _timer(properties) if "TIMER_OUT_MS" in properties else None
    return Stored(record, topic, queue, offset, returns > 0, properties.get("POP_CK"), timer), start + size


def _timer(properties: dict[str, str]) -> Timer | None:
    numbers = properties.get("REAL_QID", "0"), properties["TIMER_OUT_MS"]
    if not all(number.isdecimal() and len(number) < 20 for number in numbers):
        return None
    return Timer(properties.get("REAL_TOPIC", ""), *map(int, numbers))


def place_in_log(data: bytes) -> int:
    """Of the first message, in the one log that holds all of a master's topics."""
    return int.from_bytes(data[28:36])


def _unshrunk(data: bytes, properties: dict[str, str]) -> bytes:
    """The data as it is, if the mark was copied from another message."""
    try:
        body = _decompress(data, 0, _LARGEST_BODY + _ROOM_FOR_HEADERS)
    except (ValueError, zlib.error):
        if wire.SEAL in properties:
            return data
        raise
    return body if wire.describes(properties, body) else data


def _decompress(data: bytes, method: int, largest: int = _LARGEST_BODY) -> bytes:
    most = largest + 1
    if method == 2:
        # The first pass bounds the size, and the second can tell whether the data is complete.
        zstd = zstandard.ZstdDecompressor()
        if len(body := zstd.stream_reader(data).read(most)) < most:
            stream = zstd.decompressobj()
            stream.decompress(data)
        ended = len(body) < most and stream.eof
    else:
        other = lz4.frame.LZ4FrameDecompressor() if method == 1 else zlib.decompressobj()
        body, ended = other.decompress(data, most), other.eof
    if len(body) >= most or not ended:
        raise ValueError("it is cut short, or larger than 4 MiB")
    return bytes(body)
