"""Firing the timers that a master has skipped.

A master that thaws takes timers until it hears of its successor. It then cuts them off its log, but keeps
its place in the log of timers, and so skips as many of its successor's first. If it leads again when those
are due, they never fire. So consumers see to it that the first timers after each failover reach their topic.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from unimq.port import Deadline, Error, Missing, Refused
from unimq.record import Record, new_id, now_ms
from unimq_rocketmq import admin, batching, codec, names
from unimq_rocketmq.chores import Steps
from unimq_rocketmq.leases import Reader
from unimq_rocketmq.locks import Lock
from unimq_rocketmq.remoting import BATCH, Channel, Code, Status

#: The group's offset for this queue is the time up to which the topic's timers are known to have fired.
_CHECKED = 5000
#: How many timers after each failover are watched. Every lease and acknowledgement is a timer too.
_WATCHED = 4096
_LONGEST_TIMER_MS = 3 * 24 * 3600 * 1000
#: A timer fires in the second after its time, and the master tells how far it has got to the second.
_SLACK_MS = 2000

_Identity = tuple[str, int, int | None]


class _Suspect(NamedTuple):
    fires_at: int
    offset: int
    queue: int
    identity: _Identity


def _identity(record: Record) -> _Identity:
    return record.id, record.attempt, record.due


def begin(channel: Channel, group: str, topic: str) -> None:
    """Earlier timers are not this group's concern, and may be those of a topic that has been deleted."""
    if admin.get_offset(channel, group, topic, _CHECKED) is None:
        with suppress(Missing):
            admin.set_offset(channel, group, topic, _CHECKED, now_ms())


class Rescuer:
    """Of one topic's timers on one master. A new master gets a new one."""

    def __init__(self, reader: Reader, closing: Deadline, *, has_replicas: bool) -> None:
        self.channel, self._group, self._topic = reader.channel, reader.group, reader.topic
        self._closing, self._has_replicas = closing, has_replicas
        self._lock = Lock(reader.channel, reader.topic, "timers", new_id())
        self._suspects: list[_Suspect] | None = None
        #: When `rescue` next has work.
        self.next_turn = Deadline(0)

    def rescue(self) -> Steps[None]:
        self.next_turn.reset(10)
        if self._suspects is None:
            [reply] = yield [self.channel.request(Code.EPOCHS)]
            if reply.status == Status.DENIED and self._has_replicas:
                self._suspects = []
                raise Refused(f"under a controller, it needs Get on the cluster and Sub on {names.TIMERS!r}")
            epochs = reply.json()["epochList"] if reply.status == Status.OK else []
            self._suspects = yield from self._find([epoch["startOffset"] for epoch in epochs])
        if self._suspects and self._suspects[0].fires_at + _SLACK_MS <= now_ms():
            yield from self._fire_due(self._suspects)
        wait = (self._suspects[0].fires_at + _SLACK_MS - now_ms()) / 1000 if self._suspects else math.inf
        self.next_turn.reset(max(wait, 0.5))

    def _checked(self) -> Steps[int]:
        [reply] = yield admin.ask_offsets(self.channel, self._group, self._topic, [_CHECKED])
        return admin.offset_in(reply) or now_ms()

    def _find(self, starts: list[int]) -> Steps[list[_Suspect]]:
        """`starts` are the places in the log where a master began. The present one skips none of its own."""
        if len(starts) < 3:
            return []
        checked, found = (yield from self._checked()), list[_Suspect]()
        mark = f"REAL_TOPIC\x01{self._topic}\x02".encode()

        def note(body: bytes) -> None:
            for stored in codec.decode(body) if mark in body else ():
                if (timer := stored.timer) and timer.topic == self._topic and timer.fires_at > checked:
                    found.append(
                        _Suspect(timer.fires_at, stored.offset, timer.queue, _identity(stored.record))
                    )

        [reply] = yield admin.ask_ends(self.channel, names.TIMERS, [0])
        end = yield from self._first_from(starts[-1], admin.offset_in(reply) or 0)
        [reply] = yield admin.ask_offsets_at(self.channel, names.TIMERS, [0], checked - _LONGEST_TIMER_MS)
        oldest = admin.offset_in(reply) or 0
        for start in reversed(starts[1:-1]):
            if end <= oldest:
                break
            first = yield from self._first_from(start, end)
            yield from self._read(names.TIMERS, 0, range(first, min(first + _WATCHED, end)), note)
            end = first
        return sorted(set(found))

    def _first_from(self, place: int, end: int) -> Steps[int]:
        """The offset of the first timer at or after this place in the master's log."""
        low = 0
        while low < end:
            middle = (low + end) // 2
            [reply] = yield [admin.pull(self.channel, self._group, names.TIMERS, 0, middle, most=1)]
            if admin.pulled(reply).body and codec.place_in_log(reply.body) >= place:
                end = middle
            else:
                low = middle + 1
        return low

    def _read(self, topic: str, queue: int, offsets: range, take: Callable[[bytes], object]) -> Steps[int]:
        """Until `take` returns something true. Returns the offset to go on from."""
        offset = offsets.start
        while offset < offsets.stop and self._closing.left:
            most = min(BATCH, offsets.stop - offset)
            [reply] = yield [admin.pull(self.channel, self._group, topic, queue, offset, most=most)]
            offset = max(offset + 1, int(admin.pulled(reply).fields["nextBeginOffset"]))
            if take(reply.body):
                break
        return offset

    def _fire_due(self, suspects: list[_Suspect]) -> Steps[None]:
        [reply] = yield [self.channel.request(Code.STATISTICS)]
        if reply.status == Status.DENIED:
            raise reply.error()
        table = admin.statistics_in(reply)
        if (clock := admin.clock_in(table)) is None or not (yield from self._lock.take()):
            return
        try:
            passed = clock - int(table["timerReadBehind"]) * 1000 - _SLACK_MS
            checked = yield from self._checked()
            due = [suspect for suspect in suspects if checked < suspect.fires_at <= passed]
            for queue in {suspect.queue for suspect in due}:
                for suspect in (yield from self._unfired(queue, [it for it in due if it.queue == queue])):
                    yield from self._fire(suspect)
            if self._closing.left:
                suspects[:] = [suspect for suspect in suspects if suspect.fires_at > passed]
                if due:
                    yield admin.ask_to_set(self.channel, self._group, self._topic, {_CHECKED: passed})
        except Error:
            yield from self._lock.release()
            raise
        yield from self._lock.release()

    def _unfired(self, queue: int, suspects: list[_Suspect]) -> Steps[list[_Suspect]]:
        missing, offset = {suspect.identity: suspect for suspect in suspects}, 0
        [reply] = yield admin.ask_ends(self.channel, self._topic, [queue])
        end = admin.offset_in(reply) or 0
        for suspect in suspects:

            def is_found(body: bytes, wanted: _Identity = suspect.identity) -> bool:
                for stored in codec.decode(body):
                    missing.pop(_identity(stored.record), None)
                return wanted not in missing

            if suspect.identity in missing:
                [reply] = yield admin.ask_offsets_at(self.channel, self._topic, [queue], suspect.fires_at)
                unread = range(max(offset, (admin.offset_in(reply) or 0) - 1), end)
                offset = yield from self._read(self._topic, queue, unread, is_found)
        return list(missing.values()) if self._closing.left else []

    def _fire(self, suspect: _Suspect) -> Steps[None]:
        [reply] = yield [admin.pull(self.channel, self._group, names.TIMERS, 0, suspect.offset, most=1)]
        for stored in codec.decode(admin.pulled(reply).body):
            [batch] = batching.batches([stored.record], [0])
            [reply] = yield [batch.send(self.channel, self._topic, suspect.queue)]
            reply.ok()
