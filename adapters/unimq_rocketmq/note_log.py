"""What one master holds of a source's note: a log in one queue, where the first entry of a version counts.

The log needs no lock and survives kill -9, but retention deletes it. So the newest entries are also put on
a shelf, which retention leaves alone, and which is read once the log has gone.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from unimq.port import Address, Missing, Refused, Unavailable
from unimq.record import Record, new_id, now_ms
from unimq_rocketmq import admin, batching, codec, names
from unimq_rocketmq.cluster import Cluster
from unimq_rocketmq.remoting import Reply, Status
from unimq_rocketmq.shelf import Shelf

#: Versions take turns, so a writer that dies halfway leaves the one before it whole.
_SHELVES = (1_000_000, 2_000_000)
_REMARK = "remark"


class Entry(NamedTuple):
    version: int = 0
    #: The offset up to which its writer had read the log. No entry of this version is before that.
    seen: int = 0
    #: The master whose log has the note. On every other master, the text is a copy or empty.
    home: str = ""
    text: str = ""

    def encode(self) -> bytes:
        return zlib.compress(json.dumps(self).encode())


class NoteLog:
    def __init__(self, cluster: Cluster, master: str, master_address: str, address: Address) -> None:
        self._master = master
        self._cluster, self._channel = cluster, cluster.channel(master_address)
        self._group, self._topic = names.note_group(address), names.note_topic(address)
        self._shelves = [Shelf(self._channel, self._group, self._topic, first) for first in _SHELVES]
        self.newest, self._end = self._read()

    def _read(self) -> tuple[Entry, int]:
        """The entry that counts, and the end of the log."""
        end = admin.max_offset(self._channel, self._topic)
        if not (end and (entries := self._entries(end - 1, end))):
            return self._shelved(), end
        last = entries[end - 1]
        if last.seen < end - 1:
            entries = self._entries(last.seen, end)
            # Retention may have taken the entry that came first.
            if last.seen not in entries:
                return max(self._shelved(), *entries.values(), key=_version), end
        return max(entries.values(), key=_version), end

    def _entries(self, offset: int, end: int) -> dict[int, Entry]:
        return {stored.offset: self._decode(stored.record.body) for stored in self._messages(offset, end)}

    def _messages(self, offset: int, end: int) -> Iterator[codec.Stored]:
        while offset < end:
            reply = self._channel.wait(admin.pull(self._channel, self._group, self._topic, 0, offset))
            if reply.status in (Status.NO_GROUP, Status.NO_TOPIC):
                self._restore(reply)
                continue
            yield from (stored for stored in codec.decode(admin.pulled(reply).body) if stored.offset < end)
            # An entry can be pulled a moment after it is confirmed.
            if (following := int(reply.fields["nextBeginOffset"])) <= offset:
                self._cluster.watch(self._channel)
                self._cluster.pause(0.001, "RocketMQ is far behind in indexing its log")
            offset = max(offset, following)

    def _restore(self, refusal: Reply) -> None:
        """A promoted replica can have the log without its topic or group. Sending creates the topic."""
        problem = f"{self._topic!r} or its group was deleted while it was read"
        if not admin.max_offset(self._channel, self._topic):
            raise Unavailable(problem)
        if refusal.status == Status.NO_GROUP:
            admin.require_group(self._channel, self._group, self._topic)
        else:
            self._store(Entry())
        self._cluster.pause(0.01, problem)

    def first_remark(self) -> str:
        """A remark rides on an entry of version 0, which never counts. It lasts until retention."""
        remarks = (stored.record.headers.get(_REMARK) for stored in self._messages(0, self._end))
        return next(filter(None, remarks), "")

    def remark(self, text: str) -> str:
        """Returns the first, which may be another writer's."""
        self._end = self._store(Entry(), {_REMARK: text}) + 1
        first = self.first_remark()
        self._cluster.vouch_for(self._master, self._channel)
        return first

    def _decode(self, data: bytes) -> Entry:
        try:
            return Entry(*json.loads(zlib.decompress(data)))
        except (zlib.error, ValueError, TypeError):
            raise Refused(f"the RocketMQ topic {self._topic!r} holds something that is no note") from None

    def _shelved(self) -> Entry:
        entries = [self._decode(data) for shelf in self._shelves if (data := shelf.load())]
        return max(entries, key=_version, default=Entry())

    def append(self, home: str, text: str) -> bool:
        """False if another writer came first."""
        entry = Entry(self.newest.version + 1, self._end, home, text)
        offset = self._store(entry)
        entries = self._entries(min(entry.seen, offset), offset + 1)
        if any(other.version >= entry.version for at, other in entries.items() if at < offset):
            return False
        self._cluster.vouch_for(self._master, self._channel)
        # Its source may have been deleted since.
        with suppress(Missing):
            self._shelve(entry)
        return True

    def _store(self, entry: Entry, headers: dict[str, str] | None = None) -> int:
        """Returns its offset."""
        record = Record(new_id(), entry.encode(), headers=headers or {}, published_at=now_ms())
        [batch] = batching.batches([record], [0])

        def send() -> Reply:
            # For a retry topic, 5.3 checks the user's rights to the producer's group.
            return self._channel.wait(batch.send(self._channel, self._topic, 0, self._group))

        if (reply := send()).status == Status.NO_GROUP:
            admin.require_group(self._channel, self._group, self._topic)
            reply = send()
        return int((reply if reply.status in batching.STORED_WEAKLY else reply.ok()).fields["queueOffset"])

    def _shelve(self, entry: Entry) -> None:
        while True:
            self._shelves[entry.version % len(_SHELVES)].store(entry.encode(), entry.version)
            newest, end = self._read()
            # A slow writer may just have written over a later version.
            if newest.version < entry.version + len(_SHELVES):
                break
            entry = newest
        # Or the broker's tools would show the log as the group's backlog.
        admin.set_offset(self._channel, self._group, self._topic, 0, end)


def _version(entry: Entry) -> int:
    """With this key, `max` gives the first entry of the highest version."""
    return entry.version
