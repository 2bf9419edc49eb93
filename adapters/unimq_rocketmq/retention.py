"""Finding the messages that retention deleted before a group had them.

They show as a gap between the group's offset and a queue's oldest message, until a poll skips it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from unimq.record import new_id, now_ms
from unimq_rocketmq import admin, names
from unimq_rocketmq.chores import Steps
from unimq_rocketmq.leases import Lease
from unimq_rocketmq.locks import Lock
from unimq_rocketmq.remoting import Channel, Code
from unimq_rocketmq.skips import History

CAUSE = "RocketMQ deleted them, as they were older than fileReservedTime or its disk was over 85% full"
REMEDY = "Raise fileReservedTime, keep disk space free, and keep a consumer running"
#: The group's offset for this queue holds the hour of the last report, and the recent reports' sum.
_RECENT = 1999
_HOUR = 1 << 40
_HOURS_RECENT = 7 * 24
#: For each real queue, the offset up to which gaps have been reported is kept this many queues higher.
_REPORTED = 2000
#: And this many higher, the offset after the newest deleted message that some consumer had in time.
_HAD = 4000
_TRIES_TO_LOCK = 100


class _Place(NamedTuple):
    """The group's offset in a queue, and that queue's oldest message."""

    offset: int
    oldest: int


class Watch:
    """One group's place in one topic on one master."""

    def __init__(self, channel: Channel, group: str, topic: str, queues: int, *, is_shared: bool) -> None:
        self.channel, self._group, self._topic, self._queues = channel, group, topic, range(queues)
        self._is_shared = is_shared
        self._histories: defaultdict[int, History] = defaultdict(History)

    def lapsed(self) -> "Watch":
        topic = names.lapsed_topic(self._group, self._topic)
        return Watch(self.channel, self._group, topic, 1, is_shared=False)

    def saw(self, leases: Iterable[Lease]) -> None:
        for lease in leases:
            if lease.origin == "0":
                self._histories[lease.queue].saw(lease.offset)

    def gaps(self) -> Steps[dict[int, range]]:
        """By queue, those that no poll has skipped yet."""
        return _gaps((yield from self._places()))

    def _places(self) -> Steps[dict[int, _Place]]:
        """For the queues in which something can be missing."""
        offsets = yield admin.ask_offsets(self.channel, self._group, self._topic, self._queues)
        ends = yield admin.ask_ends(self.channel, self._topic, self._queues)
        backlogs = {}
        for queue in self._queues:
            offset, end = admin.offset_in(offsets[queue]), admin.offset_in(ends[queue]) or 0
            # What a shared topic held before the group came is not the group's.
            backlog = range(end * self._is_shared if offset is None else offset, end)
            self._histories[queue].looked(backlog)
            if backlog or self._histories[queue].has_moved(backlog.start):
                backlogs[queue] = backlog
        oldest = yield from self._oldest({queue: backlog.stop for queue, backlog in backlogs.items()})
        places = {q: _Place(backlogs[q].start, first) for q, first in zip(backlogs, oldest, strict=True)}
        # The group has gone on meanwhile. Only an offset that is read after the deletion shows a gap.
        behind = list(_gaps(places))
        offsets = yield admin.ask_offsets(self.channel, self._group, self._topic, behind)
        for queue, offset in zip(behind, map(admin.offset_in, offsets), strict=True):
            if offset is not None:
                places[queue] = places[queue]._replace(offset=offset)
        return places

    def _skipped(self, places: dict[int, _Place], wait: float) -> Steps[dict[int, range]]:
        """The gaps that polls have passed, less what any consumer says it had within `wait` seconds."""
        own = {}
        for queue, place in places.items():
            if had := self._histories[queue].had(place.oldest):
                own[queue] = had
            if place.oldest <= place.offset:
                self._histories[queue].doubt(place.oldest, wait)
        if own:
            lock = yield from self._lock()
            told = yield from self._marks(_HAD, own)
            news = {_HAD + queue: had for queue, had in own.items() if had > told[queue]}
            yield admin.ask_to_set(self.channel, self._group, self._topic, news)
            yield from lock.release()
        doubts = {q: doubt for q in self._queues if (doubt := self._histories[q].take_ripe_doubt())}
        told = yield from self._marks(_HAD, doubts)
        # A mark from a later deletion says nothing about this one.
        return {
            queue: range(max(doubt.start, told[queue]), doubt.stop) if told[queue] <= doubt.stop else doubt
            for queue, doubt in doubts.items()
        }

    def _oldest(self, ends: dict[int, int]) -> Steps[list[int]]:
        channel, topic = self.channel, self._topic
        if topic.startswith("%RETRY%"):
            # A broker with ACLs lets nobody pull from this one, and tells only an administrator.
            replies = yield [channel.request(Code.MIN_OFFSET, {"topic": topic, "queueId": q}) for q in ends]
            return [int(reply.fields.get("offset", 0)) for reply in replies]
        replies = yield [admin.pull(channel, self._group, topic, q, end, most=1) for q, end in ends.items()]
        return [int(admin.pulled(reply).fields["minOffset"]) for reply in replies]

    def _marks(self, base: int, queues: Collection[int]) -> Steps[dict[int, int]]:
        replies = yield admin.ask_offsets(self.channel, self._group, self._topic, [base + q for q in queues])
        return {queue: admin.offset_in(reply) or 0 for queue, reply in zip(queues, replies, strict=True)}

    def unreported(self, gaps: dict[int, range]) -> Steps[dict[int, range]]:
        marks = yield from self._marks(_REPORTED, gaps)
        return {q: rest for q, gap in gaps.items() if (rest := range(max(gap.start, marks[q]), gap.stop))}

    def recently_reported(self) -> Steps[int]:
        [reply] = yield admin.ask_offsets(self.channel, self._group, self._topic, [_RECENT])
        hour, count = divmod(admin.offset_in(reply) or 0, _HOUR)
        return count if _hour() - hour <= _HOURS_RECENT else 0

    def newly_lost(self, *, polled_round: float | None = None) -> Steps[int]:
        """How many are lost that no consumer has reported. They count as reported from now on.

        Where `saw` is told of what this consumer gets, `polled_round` is the time between its looks.
        """
        gaps = _gaps(places := (yield from self._places()))
        if polled_round:
            gaps = (yield from self._skipped(places, 1.5 * polled_round)) | gaps
        if not (gaps := (yield from self.unreported(gaps))):
            return 0
        lock = yield from self._lock()
        gaps = yield from self.unreported(gaps)
        count = sum(map(len, gaps.values()))
        marks = {_REPORTED + queue: gap.stop for queue, gap in gaps.items()}
        marks[_RECENT] = _hour() * _HOUR + count + (yield from self.recently_reported())
        yield admin.ask_to_set(self.channel, self._group, self._topic, marks)
        yield from lock.release()
        return count

    def _lock(self) -> Steps[Lock]:
        """Consumers start together. If the lock stays out of reach, a second report is better than none."""
        lock = Lock(self.channel, self._topic, self._group, new_id())
        for _ in range(_TRIES_TO_LOCK):
            if (yield from lock.take()):
                break
        return lock


def _gaps(places: dict[int, _Place]) -> dict[int, range]:
    return {queue: gap for queue, place in places.items() if (gap := range(place.offset, place.oldest))}


def _hour() -> int:
    return now_ms() // 3_600_000
