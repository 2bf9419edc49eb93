"""A few bytes, kept as a group's offsets in queues that the topic does not have.

Offsets are all that a user without an administrator's rights can store beyond the reach of retention.
They are written one by one, so each holds five bytes under a stamp that shows which write it is from.
"""

from typing import NamedTuple

from unimq_rocketmq import admin
from unimq_rocketmq.remoting import Channel

_BYTES = 5
_STAMP = 1 << 8 * _BYTES
_STAMPS = 1 << 23


class Shelf(NamedTuple):
    channel: Channel
    group: str
    topic: str
    #: Its first queue holds the length, and the following ones the bytes.
    first: int

    def store(self, data: bytes, stamp: int) -> None:
        parts = [int.from_bytes(data[at : at + _BYTES], "little") for at in range(0, len(data), _BYTES)]
        offsets = [stamp % _STAMPS * _STAMP + part for part in (len(data), *parts)]
        admin.set_offsets(self.channel, self.group, self.topic, dict(enumerate(offsets, self.first)))

    def load(self) -> bytes:
        """Nothing, unless one write is there whole."""
        stamp, size = divmod(admin.get_offset(self.channel, self.group, self.topic, self.first) or 0, _STAMP)
        queues = range(self.first + 1, self.first + 1 + -(-size // _BYTES))
        offsets = admin.get_offsets(self.channel, self.group, self.topic, queues)
        parts = [offset % _STAMP for offset in offsets if offset is not None and offset // _STAMP == stamp]
        if len(parts) < len(offsets):
            return b""
        return b"".join(part.to_bytes(_BYTES, "little") for part in parts)[:size]
