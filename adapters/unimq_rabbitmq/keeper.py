"""The keeper: the one consumer of a queue, group or topic that sees to its waiting messages.

RabbitMQ moves an expired message on with one process for each queue, and no client can reach the message
meanwhile. If that process first sends while the target's leader is dead, 3.10 goes on asking the dead node.
While the broker starts it finds no exchange, and rests for 3 minutes. So the keeper does three things:

- It sends retries from the park queues when they are due.
- It takes delayed messages from the exit queue and publishes them itself, with confirms. With no keeper the
  broker does that, and copies each to the receipt queue.
- It sends the spare of a delayed message that has neither come out nor left a receipt in time.

Whoever holds a notice from the keeper queue, which has a single active consumer, is the keeper.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress

from unimq.port import Address, Deadline, Error, Missing, Refused, steady_time
from unimq.record import now_ms
from unimq_rabbitmq import delays, names, topology
from unimq_rabbitmq.aside import Blocked
from unimq_rabbitmq.park_reader import ParkReader
from unimq_rabbitmq.parking import SPARE_KEPT_MS, Waiting, WaitingReader
from unimq_rabbitmq.reader import Reader
from unimq_rabbitmq.receipts import Receipts
from unimq_rabbitmq.sender import Sender
from unimq_rabbitmq.session import Session

Aside = Callable[[], AbstractContextManager[Sender]]

#: It then lets go of all that it holds, well within the broker's `consumer_timeout`.
_TERM = 600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 4.0
_NOTICES = 16
#: The broker sends on what does not fit.
_LEAVING = 1024


class Keeper:
    """One consumer's candidacy, and its work once it is the keeper. It never waits for a message."""

    def __init__(self, session: Session, address: Address, aside: Aside, patience: float) -> None:
        #: Why due messages are not moving.
        self.problem: str | None = None
        self._session = session
        self._address = address
        self._aside = aside
        self._patience = patience
        self._notices: Reader | None = None
        self._notice = 0
        self._term = Deadline(0)
        self._parks: dict[str, ParkReader] = {}
        self._exit: WaitingReader | None = None
        self._receipts: Receipts | None = None
        #: When it took over from a keeper that was cut off, or 0.
        self._fault_at = 0
        #: A client that has just started cannot tell when that was, and most likely it was a kill.
        self._is_newcomer = False
        #: Out of the exit queue and not sent yet, by delivery tag.
        self._leaving: dict[int, Waiting] = {}
        self._pause, self._next_pause = Deadline(0), _FIRST_PAUSE
        self._look_at: float = 0

    def work(self) -> float:
        """Do what is due. Returns for how many seconds nothing more is, unless something arrives."""
        if pause := self._pause.left:
            return pause
        if (left := self._look_at - steady_time()) > 0 and not self.has_news:
            return left
        try:
            left = self._work()
        except Error as error:
            self._session.check()
            readers = self._notices, *self._readers()
            if not self._session.deadline.left or any(each and each.is_stuck for each in readers):
                raise
            if self._notice and isinstance(error, Blocked):
                # No other consumer would do better, but the broker goes on under an alarm.
                self._leave_exit()
                self._rest(error)
            else:
                self._give_up(error)
            left = 0
        self._look_at = steady_time() + left
        return self._pause.left or left

    @property
    def settled(self) -> int:
        """How many parked messages it has dealt with in this term."""
        return sum(park.settled for park in self._parks.values())

    def _readers(self) -> Iterator[Reader]:
        receipts = self._receipts.reader if self._receipts else None
        readers = self._exit, receipts, *(park.reader for park in self._parks.values())
        return (reader for reader in readers if reader)

    @property
    def has_news(self) -> bool:
        """Whether `work` has something to do before its time."""
        if not self._notices:
            return False
        if not self._notice:
            return self._notices.has_news
        return not self._pause.left and any(each.has_news for each in (self._notices, *self._readers()))

    def _work(self) -> float:
        if self._notice and not self._term.left:
            self.resign()
        self._read_notices()
        refusal, left = None, math.inf
        if self._notice:
            refusal, left = self._move()
        if refusal:
            self._rest(refusal)
            return 0
        self.problem, self._next_pause = None, _FIRST_PAUSE
        return left

    def _stand(self) -> Reader:
        queue = names.keeper_queue(self._address)
        stood_for = self._session.endpoint.memory.setdefault("keeper queues", set())
        if queue not in stood_for:
            self._check_rights()
        topology.declare_keeper_queue(self._session, self._address)
        found = self._session.call("queue_declare", queue, passive=True)
        is_empty = not (found.message_count or found.consumer_count)
        self._notices = Reader(self._session, queue)
        self._notices.widen(_NOTICES)
        self._is_newcomer = not (queue in stood_for or found.consumer_count)
        stood_for.add(queue)
        # A policy or an operator may have removed the notices.
        if is_empty and any(topology.exists(self._session, min(each.items())[1]) for each in self._kinds()):
            with self._aside() as sender:
                sender.parking.announce(self._address)
        return self._notices

    def _check_rights(self) -> None:
        """To remove a binding that does not exist takes the right to publish, and works under an alarm."""
        topic = [names.way_out(self._address).forward] if self._address.kind == "topic" else []
        with suppress(Missing), self._session.briefly("rights"):
            for exchange in ("amq.default", *topic):
                self._session.call("exchange_unbind", exchange, names.keeper_queue(self._address))

    def _kinds(self) -> Iterator[dict[int, str]]:
        return filter(None, (names.park_queues(self._address, kind) for kind in (names.RETRY, names.SPARE)))

    def _read_notices(self) -> None:
        reader = self._notices or self._stand()
        if not (notices := reader.take()):
            return
        tags = [notice.receipt for notice in notices]
        news = {notice.record.body.decode(errors="replace") for notice in notices}.difference(self._parks)
        if is_new := not self._notice:
            self._notice = tags.pop(0)
            # A keeper that resigns acknowledges its notice.
            was_cut_off = any(notice.redelivered for notice in notices)
            self._fault_at = now_ms() if was_cut_off and not self._is_newcomer else 0
            self._term.reset(_TERM)
        reader.ack(tags)
        for queues in self._kinds():
            if is_new or news.intersection(queues.values()):
                self._find_parks(queues)
        if not self._receipts and self._parks.keys() & names.park_queues(self._address, names.SPARE).values():
            self._expect_delays()

    def _find_parks(self, queues: dict[int, str]) -> None:
        for park, queue in queues.items():
            if queue not in self._parks:
                if not topology.exists(self._session, queue):
                    return
                self._parks[queue] = ParkReader(self._session, self._address, queue, park)

    def _expect_delays(self) -> None:
        topology.create_missing(self._session, delays.end_queues(self._address))
        self._receipts = Receipts(self._session, self._address, self._fault_at)

    def _leave_exit(self) -> None:
        """The broker sends on what was held."""
        if self._exit:
            self._exit.leave()
        self._exit, self._leaving = None, {}

    def _move(self) -> tuple[Refused | None, float]:
        """A refusal if there was any, and the seconds until there is more to do."""
        parks, refusals = self._parks.values(), []
        for park in parks:
            park.read()
        if self._receipts:
            self._receipts.read()
            refusals += self._send_leaving(self._receipts)
            for park in parks:
                self._receipts.use(park.drop(self._receipts.has))
        for park in parks:
            refusals += self._send_parked(park)
        left = min((park.quiet_for() for park in parks), default=math.inf)
        return next(iter(refusals), None), min(left, self._term.left)

    def _send_leaving(self, receipts: Receipts) -> list[Refused]:
        if not self._exit:
            self._exit = WaitingReader(self._session, self._address, names.exit_queue(self._address))
            self._exit.widen(_LEAVING)
        self._leaving |= self._exit.waiting(self._exit.take())
        refused: dict[int, Refused] = {}
        if fresh := {tag: each for tag, each in self._leaving.items() if not receipts.has(each.token)}:
            with self._aside() as sender:
                refused = _by_tag(fresh, sender.release(self._address, list(fresh.values())))
                tokens = {each.token for tag, each in fresh.items() if tag not in refused}
                for park in self._parks.values():
                    tokens -= park.drop(tokens.__contains__)
                receipts.write(sender.parking, tokens)
        self._exit.ack([tag for tag in self._leaving if tag not in refused])
        self._leaving = {tag: self._leaving[tag] for tag in refused}
        if refused and self._address.kind == "topic":
            # Only the broker can send a message again to just the queue that refused it.
            self._leave_exit()
        return list(refused.values())

    def _send_parked(self, park: ParkReader) -> list[Refused]:
        due, onward = park.ripe()
        receipts = self._receipts if any(each.token for each in due.values()) else None
        if receipts:
            due = self._wanted_spares(park, due, receipts)
        refused: dict[int, Refused] = {}
        if due:
            with self._aside() as sender:
                refused = _by_tag(due, sender.release(self._address, list(due.values())))
                if receipts:
                    # For the message itself, if it comes after all.
                    receipts.write(sender.parking, (due[tag].token for tag in due if tag not in refused))
            # Each new try would reach the topic's other queues too, and the broker still has the message.
            park.ack([tag for tag in due if tag not in refused or self._address.kind == "topic"])
        if onward:
            with self._aside() as sender:
                refused |= _by_tag(onward, sender.parking.park(self._address, list(onward.values())))
            park.ack([tag for tag in onward if tag not in refused])
        return list(refused.values())

    def _wanted_spares(
        self, park: ParkReader, due: dict[int, Waiting], receipts: Receipts
    ) -> dict[int, Waiting]:
        """Those that surely have no receipt."""
        # The receipts of these may have expired, so the broker's word has to do.
        old = {tag for tag, each in due.items() if each.record.due + SPARE_KEPT_MS < now_ms()}
        park.ack(old)
        due = {tag: each for tag, each in due.items() if tag not in old and not receipts.has(each.token)}
        sure = {tag: each for tag, each in due.items() if each.wanted_at <= receipts.read_up_to}
        if len(sure) < len(due):
            with self._aside() as sender:
                receipts.catch_up(sender.parking)
        return sure

    def _give_up(self, error: Error) -> None:
        """Another consumer may do better."""
        was_keeper = bool(self._notice)
        self._leave()
        if not was_keeper and isinstance(error, Refused):
            # A user who may not configure, or publish, can still use the source.
            self._pause.reset(self._patience)
        elif self._is_missing():
            # It is being deleted, and a moment later it would be left behind.
            self._pause.reset(min(self._patience, _LONGEST_PAUSE))
        else:
            self._rest(error)

    def _is_missing(self) -> bool:
        with suppress(Error):
            return not topology.exists(self._session, names.keeper_queue(self._address))
        return False

    def _rest(self, error: Error) -> None:
        self.problem = f"the retries or delayed messages of {self._address} cannot be sent on: {error}"
        self._pause.reset(self._next_pause)
        self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)

    def resign(self) -> None:
        """Pass the work on with a new notice, which tells the next keeper that nothing went wrong."""
        self._stop_work()
        if notices := self._notices:
            with suppress(Error):
                # Or the new notice would come here, and go back as if we had been cut off.
                if held := notices.cancel():
                    with self._aside() as sender:
                        sender.parking.announce(self._address)
                    notices.ack(held)
        self._leave()

    def _stop_work(self) -> None:
        for reader in self._readers():
            reader.leave()
        self._exit = self._receipts = None
        self._notice, self._parks, self._leaving = 0, {}, {}

    def _leave(self) -> None:
        """The notices go last, so that the next keeper finds the rest returned."""
        self._stop_work()
        if self._notices:
            self._notices.leave()
            self._notices = None


def _by_tag(messages: dict[int, Waiting], refused: dict[int, Refused]) -> dict[int, Refused]:
    return {tag: refused[index] for index, tag in enumerate(messages) if index in refused}
