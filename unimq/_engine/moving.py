"""Carrying a queue's or group's backlog to another broker, with its dead letters and what is waiting."""

import hashlib
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from unimq._engine.drain import Disposition, Drain
from unimq._engine.engine import Engine
from unimq._engine.events import log
from unimq._model.address import Address, parse_path
from unimq._model.errors import ConfigError, Unavailable
from unimq._model.retry import unreadable
from unimq.port import Deadline, Missing
from unimq.record import Record, new_id

_PREFETCH = 1000
#: A message whose wait has just ended is nowhere to be seen for up to this long.
_IN_BETWEEN = 2.0


@dataclass
class _Counter:
    done: int = 0
    running: Drain | None = None

    def __int__(self) -> int:
        return self.done + (sweep.counted if (sweep := self.running) else 0)


@dataclass
class Counts:
    messages: _Counter = field(default_factory=_Counter)
    waiting: _Counter = field(default_factory=_Counter)
    dead_letters: _Counter = field(default_factory=_Counter)

    @property
    def total(self) -> int:
        return int(self.messages) + int(self.waiting) + int(self.dead_letters)


class Move:
    """Making one checks everything, and moves nothing."""

    def __init__(self, path: str, old: Engine, new: Engine, ordered: bool | None = None) -> None:
        self.counts = Counts()
        self._old, self._new = old, new
        source, self._target = parse_path(path, old.connector.prefix), parse_path(path, new.connector.prefix)
        self._old.glance(source.dead_letters)
        if source.path == self._target.path and self._target_exists() and self._is_one_broker(source):
            raise ConfigError(f"--from and --to are the same broker, so {source} would be moved onto itself")
        known = _find_ordered(self._old, source)
        if None not in (known, ordered) and known != ordered:
            raise ConfigError(f"{source} exists with ordered={known}")
        self._ordered = ordered if known is None else known
        # Where it cannot be told, reading as if it were ordered does no harm.
        self._source = source._replace(ordered=self._ordered is not False)
        self._copied_early: set[bytes] = set()
        if not self._target_exists() and self._ordered is None:
            raise ConfigError(
                f"{self._target} is not on the new broker, and the old cannot tell if it is ordered. "
                "Start the application there first, or pass --ordered or --unordered"
            )

    def _is_one_broker(self, address: Address) -> bool:
        """Different URLs can name one broker, so leave a mark on one and look for it on the other."""
        token = new_id()
        self._old.call(lambda old: old.tally(address, token) or old.set_tally(address, token, 1))
        try:
            seen = self._new.call(lambda new: new.tally(address, token))
            self._new.call(lambda new: new.set_tally(address, token, 0))
        except Missing:
            return False
        finally:
            self._old.call(lambda old: old.set_tally(address, token, 0))
        return bool(seen)

    def _target_exists(self) -> bool:
        try:
            self._new.glance(self._target.dead_letters)
        except Missing:
            return False
        return True

    def run(self, stop: threading.Event, *, follow: bool) -> int:
        """Returns 0 only if the old broker has nothing left, even in a consumer's hands."""
        returning = Deadline(self._old.call(lambda old: old.time_to_return(self._source)))
        if not self._target_exists():
            self._new.declare(self._target._replace(never_declare=False, ordered=bool(self._ordered)))
        # Before any message, so that the new broker's consumers drop what the old one's have handled.
        scopes = self._old.rosters.scopes(self._source, self._old.timeout)
        self._new.rosters.inherit(self._target, scopes, self._new.timeout)
        if follow:
            self._follow(stop)
        self._drain(stop)
        stop.wait(max(_IN_BETWEEN, returning.left))
        # What is left after a pass may be only a timer that has just fired for a message that was moved.
        return self._drain(stop) and self._drain(stop)

    def _drain(self, stop: threading.Event) -> int:
        """Go on until a pass finds nothing, since consumers there may add retries and dead letters."""
        held, before = 0, None
        while not stop.is_set() and self.counts.total != before:
            before = self.counts.total
            held = self._move_the_rest(stop)
            self._sweep(self.counts.messages, self._source, stop)
        return held + self._old.count(self._source, None) + self._old.count(self._source.dead_letters, None)

    def _follow(self, stop: threading.Event) -> None:
        failures: list[Exception] = []

        def keep(step: str) -> None:
            while not stop.is_set():
                try:
                    if step == "messages":
                        self._sweep(self.counts.messages, self._source, stop, follow=True)
                    else:
                        self._move_the_rest(stop)
                except Unavailable as error:
                    log.warning("moving %s is interrupted, and will go on: %s", self._source, error)
                except Exception as error:
                    failures.append(error)
                    stop.set()
                stop.wait(1)

        rest = threading.Thread(target=keep, args=["the rest"], name="unimq-move", daemon=True)
        rest.start()
        keep("messages")
        rest.join()
        if failures:
            raise failures[0]

    def _move_the_rest(self, stop: threading.Event) -> int:
        def take(records: Sequence[Record]) -> None:
            if records:
                self._new.send_queue.publish(self._target, records)
                self.counts.waiting.done += len(records)
                self._copied_early.update(map(_fingerprint, records))
            connection.deadline.reset(self._old.timeout)

        with self._old.own_connection() as connection:
            held = connection.take_waiting(self._source, take)
        self._sweep(self.counts.dead_letters, self._source.dead_letters, stop)
        return held

    def _sweep(
        self, counter: _Counter, source: Address, stop: threading.Event, *, follow: bool = False
    ) -> None:
        target = self._target._replace(dead=source.dead)

        def judge(record: Record) -> Disposition:
            # A broker that cannot cancel a timer still delivers the message that was moved while it waited.
            if record.due and _fingerprint(record) in self._copied_early:
                return Disposition(False)
            if record.unreadable and not source.dead:
                return Disposition(
                    True,
                    (
                        target.dead_letters,
                        record.as_dead(*unreadable(record.unreadable), self._old.clock.now_ms()),
                    ),
                )
            return Disposition(True, (target, record))

        sweep = counter.running = Drain(
            self._old, source, judge, send_queue=self._new.send_queue, prefetch=_PREFETCH
        )
        try:
            sweep.run(until=stop.is_set, follow=follow)
        finally:
            counter.done, counter.running = counter.done + sweep.counted, None


def _fingerprint(record: Record) -> bytes:
    name = f"{record.id}\n{record.attempt}\n{record.due}\n".encode()
    return hashlib.blake2b(name + record.body, digest_size=16).digest()


def _find_ordered(engine: Engine, address: Address) -> bool | None:
    """A broker that keeps the setting refuses a declaration with the other value."""
    accepted = []
    for ordered in (False, True):
        attempt = address._replace(ordered=ordered, keys=())
        try:
            engine.call(lambda connection: connection.declare(attempt))  # noqa: B023
        except ConfigError:
            continue
        accepted.append(ordered)
    return accepted[0] if len(accepted) == 1 else None
