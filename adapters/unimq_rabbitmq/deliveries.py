"""A short cut through pika for deliveries. Its way with each frame costs more than all the rest of unimq."""

import struct
from collections.abc import Callable, Mapping
from typing import Any

from pika.exceptions import AMQPError
from pika.spec import FRAME_BODY, FRAME_HEADER, FRAME_METHOD, Basic, BasicProperties

OnDelivery = Callable[[Any, Any, bytes], None]

#: Each frame starts with its kind, channel and size, and has one more byte at its end.
_FRAME = struct.Struct(">BHI")
_AROUND = _FRAME.size + 1
_METHOD = struct.Struct(">BHII")
_HEADER = struct.Struct(">BHI4xQ")


def feed(data: bytes, readers: Mapping[int, OnDelivery], to_pika: Callable[[bytes], None]) -> None:
    """Give each whole, plain delivery to its channel's reader, and every other byte to pika, in order.

    A reader must not keep the method or the properties, which are filled again for the next.
    """
    at, method, properties = 0, Basic.Deliver(), BasicProperties()
    while at < len(data):
        if not (end := _deliver(data, at, readers, method, properties)):
            is_sized = len(data) - at >= _FRAME.size
            end = at + _AROUND + _FRAME.unpack_from(data, at)[2] if is_sized else len(data)
            to_pika(data[at:end])
        at = end


def _deliver(data: bytes, at: int, readers: Mapping[int, OnDelivery], method: Any, properties: Any) -> int:
    """Where the delivery ends, or 0 if there is none here with its body in one frame."""
    try:
        kind, channel, size, index = _METHOD.unpack_from(data, at)
        if kind != FRAME_METHOD or index != Basic.Deliver.INDEX or channel not in readers:
            return 0
        header = at + _AROUND + size
        kind, header_channel, size, body_size = _HEADER.unpack_from(data, header)
        body = header + _AROUND + size
        end: int = body + _AROUND + body_size
        if kind != FRAME_HEADER or header_channel != channel or end > len(data):
            return 0
        if _FRAME.unpack_from(data, body) != (FRAME_BODY, channel, body_size):
            return 0
        method.decode(data, at + _METHOD.size)
        properties.decode(data, header + _HEADER.size)
    except (struct.error, AMQPError):
        return 0
    readers[channel](method, properties, data[body + _FRAME.size : end - 1])
    return end
