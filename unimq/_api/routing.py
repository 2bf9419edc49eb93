"""Queues, topics, groups and broadcasts."""

from collections.abc import Iterable
from typing import Self

from unimq._api.dead_letters import DeadLetters
from unimq._api.engines import Engines
from unimq._api.message import Message
from unimq._api.publishing import Publishing
from unimq._api.reading import Reading
from unimq._engine.drain import Disposition, Drain
from unimq._engine.subscription import Subscription
from unimq._model.address import Address, check_name
from unimq._model.checks import Duration, seconds
from unimq._model.filter import Filter, filter_from, wanted_by
from unimq._model.headers import Headers
from unimq._model.roster import Roster
from unimq.port import Depth, Wanted
from unimq.record import Record

_BROADCAST_PREFETCH = 256


class Durable(Reading[Message]):
    """A queue or a group."""

    _message = Message

    @property
    def dead_letters(self) -> DeadLetters:
        return DeadLetters(self._engines, self._address.dead_letters)

    def depth(self) -> Depth:
        """How many messages wait for a consumer. See the result's `bound`."""
        return self._released().count(self._address, self._wanted())

    def purge(self) -> int:
        """Remove the messages that wait for a consumer, but not delayed ones. Returns how many."""
        engine, wanted = self._released(), self._wanted()
        roster = engine.rosters.read(self._address, engine.timeout) if wanted else Roster()

        def judge(record: Record) -> Disposition:
            if wanted and not (wanted(record) or wanted_by(roster, record, or_formerly=False)):
                return Disposition(False)
            return (
                Disposition(False, (self._address, record))
                if record.due > engine.clock.now_ms()
                else Disposition(True)
            )

        return Drain(engine, self._address, judge).run()

    def delete(self) -> None:
        """Remove it from the broker with its messages and dead letters, closing this client's consumers."""
        self._engines.current.delete(self._address)

    def _wanted(self) -> Wanted | None:
        own = filter_from(self._address.filter)
        return None if own.takes_all else own.matches


class Queue(Publishing, Durable):
    """Point to point. It keeps messages that were sent before any consumer existed."""


class Group(Durable):
    """A durable share of a topic. Its members divide the work."""


class Broadcast(Reading[Message]):
    """This instance's own copy of a topic, from now until it closes."""

    _message = Message

    def __init__(self, engines: Engines, subscription: Subscription) -> None:
        super().__init__(engines, subscription.address)
        self._engine = engines.current
        self._subscription = subscription

    @property
    def _source(self) -> Subscription:
        return self._subscription

    def close(self, timeout: Duration = 30) -> None:
        limit = seconds(timeout, "timeout")
        if self._engine.in_this_process:
            self._engine.close_broadcast(self._subscription, limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Topic(Publishing):
    """Copies each message to every matching group and broadcast."""

    def group(
        self,
        name: str,
        keys: Iterable[str] | None = None,
        headers: Headers | None = None,
        where: str | None = None,
        ordered: bool = False,
    ) -> Group:
        """Declare a group. It collects from now on, with or without consumers."""
        address = declare_group(self._engines, self._address, name, Filter(keys, headers, where), ordered)
        return Group(self._engines, address)

    def broadcast(
        self, keys: Iterable[str] | None = None, headers: Headers | None = None, where: str | None = None
    ) -> Broadcast:
        return Broadcast(
            self._engines, open_broadcast(self._engines, self._address, Filter(keys, headers, where))
        )


def declare_group(engines: Engines, topic: Address, name: str, wanted: Filter, ordered: bool) -> Address:
    address = Address("group", topic.name, check_name(name, "group"), ordered=bool(ordered))
    address, engine = address._replace(keys=wanted.keys, filter=wanted.text), engines.current
    # Even if this client has declared it before: someone may have deleted it since.
    engine.declare(address, again=True)
    if wanted.text:
        engine.rosters.declare(address, engine.timeout)
    return address


def open_broadcast(engines: Engines, topic: Address, wanted: Filter) -> Subscription:
    address = Address("broadcast", topic.name, keys=wanted.keys, filter=wanted.text)
    return engines.current.subscribe(address, _BROADCAST_PREFETCH)
