"""What one consumer remembers of a queue, to tell whether a poll has skipped deleted messages.

The broker hides a deletion for some seconds, and polls skip it all the same. So when it shows, the group's
offset is past it, just as if the group had handled those messages in time.
"""

from collections import deque

from unimq.port import Deadline

#: Longer than the broker hides a deletion, which is its cleanResourceInterval.
_BETWEEN_LOOKS = 15
_LOOKS_IN_DOUBT = 3
#: More, so that this consumer can still answer for all that another one doubts.
_LOOKS_KEPT = 6
_MOST_RUNS = 50_000


class History:
    def __init__(self) -> None:
        #: From the group's offset to the queue's end, at each recent look.
        self._backlogs: deque[range] = deque(maxlen=_LOOKS_KEPT)
        self._next_look = Deadline(0)
        #: The start and the stop of each unbroken run of offsets that came here.
        self._runs: deque[list[int]] = deque(maxlen=_MOST_RUNS)
        #: Each doubt by its stop: its start, and how long the other consumers have to dispel it.
        self._doubts: dict[int, tuple[int, Deadline]] = {}

    def saw(self, offset: int) -> None:
        if self._runs and (run := self._runs[-1])[1] == offset:
            run[1] += 1
        else:
            self._runs.append([offset, offset + 1])

    def looked(self, backlog: range) -> None:
        if not self._next_look.left:
            self._next_look.reset(_BETWEEN_LOOKS)
            self._backlogs.append(backlog)
            while self._runs and self._runs[0][1] <= self._backlogs[0].start:
                self._runs.popleft()

    def has_moved(self, offset: int) -> bool:
        return bool(self._backlogs) and self._backlogs[0].start < offset

    def had(self, oldest: int) -> int:
        """The offset after the newest deleted message that came here lately, or else 0."""
        stop = max((min(stop, oldest) for start, stop in self._runs if start < oldest), default=0)
        return stop if self.has_moved(stop) else 0

    def doubt(self, oldest: int, seconds: float) -> None:
        """The group is past `oldest`. What did not come here of its recent backlog may have been skipped."""
        backlog = self._backlogs[-min(_LOOKS_IN_DOUBT, len(self._backlogs))]
        if (start := max(backlog.start, self.had(oldest))) < min(oldest, backlog.stop):
            self._doubts.setdefault(oldest, (start, Deadline(seconds)))

    def take_ripe_doubt(self) -> range:
        for stop, (start, wait) in self._doubts.items():
            if not wait.left:
                del self._doubts[stop]
                return range(max(start, self.had(stop)), stop)
        return range(0)
