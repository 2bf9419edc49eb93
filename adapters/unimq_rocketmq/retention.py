"""Finding the messages that retention deleted before a group had them.

They show as a gap between the group's offset and a queue's oldest message, until a poll skips it.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from unimq.port import Deadline
from unimq.record import new_id, now_ms
from unimq_rocketmq import admin, names
from unimq_rocketmq.chores import Steps
from unimq_rocketmq.leases import Lease
from unimq_rocketmq.locks import Lock
from unimq_rocketmq.remoting import Channel, Code

CAUSE = "RocketMQ deleted them, as they were older than fileReservedTime or its disk was over 85% full"
REMEDY = "Raise fileReservedTime, keep disk space free, and keep a consumer running"
#: The group's offset for this queue holds the hour of the last report, and the recent reports' sum.
_RECENT = 1999
_HOUR = 1 << 40
_HOURS_RECENT = 7 * 24
#: For each real queue, the offset up to which gaps have been reported is kept this many queues higher.
_REPORTED = 2000
_TRIES_TO_LOCK = 100
#: Longer than the broker hides a deletion, which is its cleanResourceInterval.
_BETWEEN_LOOKS = 15


class _Span(NamedTuple):
    """The group's offset in a queue, and that queue's end."""

    offset: int
    end: int


class Watch:
    """One group's place in one topic on one master."""

    def __init__(self, channel: Channel, group: str, topic: str, queues: int, *, is_shared: bool) -> None:
        self.channel, self._group, self._topic, self._queues = channel, group, topic, range(queues)
        self._is_shared = is_shared
        self._looks: deque[list[_Span]] = deque(maxlen=3)
        self._next_look = Deadline(0)
        #: For each queue, the offset after the newest message that came here, and the widest recent leap.
        self._had: dict[int, int] = {}
        self._leaps: dict[int, range] = {}

    def lapsed(self) -> "Watch":
        topic = names.lapsed_topic(self._group, self._topic)
        return Watch(self.channel, self._group, topic, 1, is_shared=False)

    def saw(self, leases: Iterable[Lease]) -> None:
        for lease in leases:
            if lease.origin == "0" and lease.offset >= (had := self._had.get(lease.queue, 0)):
                if lease.offset > had and lease.offset - had > len(self._leaps.get(lease.queue, ())):
                    self._leaps[lease.queue] = range(had, lease.offset)
                self._had[lease.queue] = lease.offset + 1

    def gaps(self, *, is_polled: bool = False) -> Steps[dict[int, range]]:
        """By queue. `is_polled` says that `saw` is told of what this consumer gets."""
        offsets = yield admin.ask_offsets(self.channel, self._group, self._topic, self._queues)
        ends = yield admin.ask_ends(self.channel, self._topic, self._queues)
        spans = []
        for offset, end in zip(map(admin.offset_in, offsets), map(admin.offset_in, ends), strict=True):
            # What a shared topic held before the group came is not the group's.
            spans.append(_Span((end or 0) * self._is_shared if offset is None else offset, end or 0))
        if is_polled and not self._next_look.left:
            self._next_look.reset(_BETWEEN_LOOKS)
            self._looks.append(spans)
        suspects = {queue: self._suspects(queue, spans[queue]) for queue in self._queues}
        behind = [queue for queue in self._queues if suspects[queue]]
        oldest = yield from self._oldest({queue: spans[queue].end for queue in behind})
        return {
            queue: range(suspect.start, first)
            for queue, first in zip(behind, oldest, strict=True)
            for suspect in suspects[queue]
            if suspect.start < first <= suspect.stop
        }

    def _suspects(self, queue: int, span: _Span) -> list[range]:
        """The stretches of a queue that are lost, up to its oldest message, if that lies in one of them.

        For some seconds after a deletion the broker hides it, and polls skip it all the same. So of the
        backlog that the group had lately, a stretch that did not come here is suspect too. Other consumers
        may have had its beginning.
        """
        unread = [range(span.offset, span.end)] if span.offset < span.end else []
        if not self._looks:
            return unread
        before = self._looks[0][queue]
        had = self._had[queue] = max(self._had.get(queue, 0), before.offset)
        if (leap := self._leaps.get(queue, range(0))).stop <= before.offset:
            self._leaps.pop(queue, None)
        missed = range(max(leap.start, before.offset), leap.stop), range(had, span.offset)
        return unread + [stretch for stretch in missed if stretch and stretch.start < before.end]

    def _oldest(self, ends: dict[int, int]) -> Steps[list[int]]:
        channel, topic = self.channel, self._topic
        if topic.startswith("%RETRY%"):
            # A broker with ACLs lets nobody pull from this one, and tells only an administrator.
            replies = yield [channel.request(Code.MIN_OFFSET, {"topic": topic, "queueId": q}) for q in ends]
            return [int(reply.fields.get("offset", 0)) for reply in replies]
        replies = yield [admin.pull(channel, self._group, topic, q, end, most=1) for q, end in ends.items()]
        return [int(admin.pulled(reply).fields["minOffset"]) for reply in replies]

    def unreported(self, gaps: dict[int, range]) -> Steps[dict[int, range]]:
        marks = yield admin.ask_offsets(self.channel, self._group, self._topic, [_REPORTED + q for q in gaps])
        return {
            queue: rest
            for (queue, gap), mark in zip(gaps.items(), marks, strict=True)
            if (rest := range(max(gap.start, admin.offset_in(mark) or 0), gap.stop))
        }

    def recently_reported(self) -> Steps[int]:
        [reply] = yield admin.ask_offsets(self.channel, self._group, self._topic, [_RECENT])
        hour, count = divmod(admin.offset_in(reply) or 0, _HOUR)
        return count if _hour() - hour <= _HOURS_RECENT else 0

    def newly_lost(self, *, is_polled: bool = False) -> Steps[int]:
        """How many are lost that no consumer has reported. They count as reported from now on."""
        if not (gaps := (yield from self.unreported((yield from self.gaps(is_polled=is_polled))))):
            return 0
        # Consumers start together. If the lock stays out of reach, a second report is better than none.
        lock = Lock(self.channel, self._topic, self._group, new_id())
        for _ in range(_TRIES_TO_LOCK):
            if (yield from lock.take()):
                break
        gaps = yield from self.unreported(gaps)
        count = sum(map(len, gaps.values()))
        marks = {_REPORTED + queue: gap.stop for queue, gap in gaps.items()}
        marks[_RECENT] = _hour() * _HOUR + count + (yield from self.recently_reported())
        yield admin.ask_to_set(self.channel, self._group, self._topic, marks)
        yield from lock.release()
        return count


def _hour() -> int:
    return now_ms() // 3_600_000
