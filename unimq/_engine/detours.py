"""Which lane a message takes. All share the main one, until a destination gets stuck and needs a detour."""

from collections.abc import Callable
from dataclasses import dataclass

from unimq._engine.lane import WINDOW_BYTES, WINDOW_MESSAGES, Attempt, Lane, PendingSend
from unimq._model.address import Address
from unimq.port import Deadline

#: Time is counted in the watcher's ticks, so that a pause of the whole process is blamed on no destination.
TICK = 0.2
_STUCK_TICKS = 5
#: A send that has waited this long while others were answered is not merely slow.
_HOPELESS_TICKS = 25
_MOST_IDLE = 5.0
#: A queue that a slow consumer drains blocks again and again, and the others must not wait each time.
_CALM = 10.0
#: Keeps many failing destinations from making a burst of connections.
_REST_AFTER_BLAME = 0.05
MOST_LANES = 8
#: A lane may exceed its window, because a destination brings its messages along.
_MOST_WINDOWS = 2 * MOST_LANES

Destination = tuple[str, str, str, bool]


def destination(address: Address) -> Destination:
    """The same whatever settings the address was opened with."""
    return address.kind, address.name, address.group, address.dead


@dataclass
class _Detour:
    problem: str
    #: It has kept a lane waiting. One that fails at once costs the others next to nothing.
    hung: bool
    #: None while it has nothing to send.
    lane: Lane | None = None
    #: When it may go back to the main lane. None until the broker has answered.
    back: Deadline | None = None


class Detours:
    """A destination's messages are all in one lane and move only between attempts, which keeps their order.

    Callers hold the send queue's lock, except for `has_room` and `problem`.
    """

    def __init__(self, main: Lane, start_lane: Callable[[], Lane | None], heartbeat: float) -> None:
        self.main = main
        self._side: tuple[Lane, ...] = ()
        self._detours: dict[Destination, _Detour] = {}
        self._start_lane = start_lane
        # Nothing pings a side lane, so it ends before the broker would miss it.
        self._most_idle_ticks = min(_MOST_IDLE, heartbeat / 2) / TICK
        self._problem = "the broker is too slow"

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return self.main, *self._side

    @property
    def need_watching(self) -> bool:
        return bool(self.main.messages or self._side or any(each.back for each in self._detours.values()))

    def problem(self, address: Address) -> str:
        detour = self._detours.get(destination(address))
        return detour.problem if detour else self._problem

    def record_problem(self, attempt: Attempt) -> None:
        if detour := self._detours.get(destination(attempt.address)):
            detour.problem = attempt.problem
        else:
            self._problem = attempt.problem

    def has_room(self, address: Address) -> bool:
        if not self._detours:
            return self.main.has_room()
        detour = self._detours.get(destination(address))
        lane, lanes = detour.lane if detour else self.main, self.lanes
        return (
            (not lane or lane.has_room())
            and sum([each.messages for each in lanes]) < _MOST_WINDOWS * WINDOW_MESSAGES
            and sum([each.bytes for each in lanes]) < _MOST_WINDOWS * WINDOW_BYTES
        )

    def lane_for(self, address: Address) -> Lane:
        if not self._detours or not (detour := self._detours.get(destination(address))):
            return self.main
        detour.lane = detour.lane or self._side_lane()
        if not detour.lane:
            del self._detours[destination(address)]
        return detour.lane or self.main

    def _side_lane(self) -> Lane | None:
        # The last place is kept for the main lane's successor.
        if len(self.lanes) < MOST_LANES - 1 and (lane := self._start_lane()):
            self._side += (lane,)
            return lane
        usable = [lane for lane in self._side if not lane.retired]
        return min(usable, key=lambda lane: (_ticks(lane), lane.messages), default=None)

    def _reroute(self, lane: Lane, chosen: Callable[[PendingSend], object]) -> None:
        for pending in lane.take_out(chosen):
            self.lane_for(pending.address).add(pending)

    def _reroute_destination(self, lane: Lane, which: Destination) -> None:
        self._reroute(lane, lambda pending: destination(pending.address) == which)

    def review(self, lane: Lane, attempt: Attempt) -> None:
        """After each attempt."""
        if lane is not self.main:
            self._review_side(lane, attempt)
        elif attempt.answered:
            for side in self._side:
                if side.attempt and side.attempt.reached and attempt.ticks < _STUCK_TICKS:
                    side.attempt.overtaken = True
        # A first failure that comes at once may be an old connection's.
        elif attempt.reached and ((hung := attempt.ticks > 1) or lane.failures > 1):
            self._detours[which := destination(attempt.address)] = _Detour(self._problem, hung)
            self._reroute_destination(lane, which)
            if which in self._detours:
                lane.rest.reset(_REST_AFTER_BLAME)

    def _review_side(self, lane: Lane, attempt: Attempt) -> None:
        detour = self._detours[which := destination(attempt.address)]
        detour.hung |= (slow := attempt.ticks >= _STUCK_TICKS)
        if not attempt.answered:
            detour.back = None
            # To the back of the line, so that those who share the lane take turns.
            self._reroute_destination(lane, which)
        else:
            if slow or not detour.back:
                detour.back = Deadline(_CALM if detour.hung else 0)
            if not detour.back.left:
                self._end_detour(which)
        if lane.retired:
            self._dissolve(lane)

    def _end_detour(self, which: Destination) -> None:
        if lane := self._detours.pop(which).lane:
            self._reroute_destination(lane, which)

    def _dissolve(self, lane: Lane) -> None:
        lane.retire()
        self._side = tuple(each for each in self._side if each is not lane)
        for detour in self._detours.values():
            if detour.lane is lane:
                detour.lane = None
        self._reroute(lane, bool)

    def tick(self) -> None:
        for lane in self.lanes:
            if lane.attempt and lane.attempt.reached:
                lane.attempt.ticks += 1
        sending = {destination(lane.attempt.address) for lane in self._side if lane.attempt}
        for which, detour in list(self._detours.items()):
            if detour.back and not detour.back.left and which not in sending:
                self._end_detour(which)
        for lane in self._side:
            lane.idle_ticks += 1
            if not lane.messages and lane.idle_ticks > self._most_idle_ticks:
                self._dissolve(lane)
        if (attempt := self.main.attempt) and attempt.ticks >= _STUCK_TICKS:
            if len(self.lanes) == MOST_LANES:
                self._free_a_lane()
            if len(self.lanes) < MOST_LANES:
                self._leave_main_to(destination(attempt.address))

    def _leave_main_to(self, stuck: Destination) -> None:
        """The others move, and the attempt goes on. To end it would make copies if it is merely slow."""
        if successor := self._start_lane():
            old, self.main = self.main, successor
            successor.connection.take_over_from(old.connection)
            self._side += (old,)
            self._detours[stuck] = _Detour(self._problem, hung=True, lane=old)
            self._reroute(old, lambda pending: destination(pending.address) != stuck)

    def _free_a_lane(self) -> None:
        if any(lane.retired for lane in self._side):
            return
        if resting := [lane for lane in self._side if not lane.attempt]:
            self._dissolve(min(resting, key=lambda lane: lane.messages))
        elif hopeless := [lane for lane in self._side if _is_hopeless(lane)]:
            # It is dissolved when its attempt has ended.
            max(hopeless, key=_ticks).retire()


def _ticks(lane: Lane) -> int:
    return lane.attempt.ticks if lane.attempt else 0


def _is_hopeless(lane: Lane) -> bool:
    return bool(lane.attempt and lane.attempt.overtaken and lane.attempt.ticks >= _HOPELESS_TICKS)
