"""Short cuts through pika, whose dispatch of each frame costs more than all the rest of unimq."""

import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import pika
from pika.exceptions import AMQPError
from pika.spec import FRAME_BODY, FRAME_HEADER, FRAME_METHOD, Basic, BasicProperties

OnDelivery = Callable[[Any, Any, bytes], None]

#: Each frame starts with its kind, channel and size, and has one more byte at its end.
_FRAME = struct.Struct(">BHI")
_AROUND = _FRAME.size + 1
_METHOD = struct.Struct(">BHII")
_HEADER = struct.Struct(">BHI4xQ")


class QuickConnection(pika.SelectConnection):
    def __init__(self, *args: Any, **options: Any) -> None:
        #: By channel number.
        self.readers: dict[int, OnDelivery] = {}
        self.writers: dict[int, Callable[[Any], None]] = {}
        super().__init__(*args, **options)

    def write(self, data: bytes) -> None:
        """Send at once what the socket takes. pika would first turn its loop to ask whether it may."""
        sent = 0
        transport: Any = self._transport
        if not (self.params.ssl_options or transport.get_write_buffer_size()):
            # pika meets the same error, and reports it.
            with suppress(OSError):
                sent = transport._sock.send(data)
        if sent < len(data):
            self._output_marshaled_frames([data[sent:]])

    def _process_callbacks(self, frame_value: Any) -> bool:
        is_confirmation = type(getattr(frame_value, "method", None)) is Basic.Ack
        if is_confirmation and (writer := self.writers.get(frame_value.channel_number)):
            writer(frame_value)
            return True
        return super()._process_callbacks(frame_value)

    def _on_data_available(self, data_in: bytes) -> None:
        if self.readers:
            total, data = self.bytes_received + len(data_in), bytes(self._frame_buffer) + data_in
            self._frame_buffer.clear()
            _feed(data, self.readers, super()._on_data_available)
            self.bytes_received = total
        else:
            super()._on_data_available(data_in)


def _feed(data: bytes, readers: Mapping[int, OnDelivery], to_pika: Callable[[bytes], None]) -> None:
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
