"""What an operator does to a broker, by address. The command line and the test tools are built on it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from unimq._api.client import Client
from unimq._api.dead_letters import MOST_PEEKED, DeadLetters
from unimq._api.engines import Engines
from unimq._api.outgoing import MAX_BODY, to_record
from unimq._api.publishing import submit_records
from unimq._api.routing import Durable
from unimq._api.signals import on_stop_signals
from unimq._engine.events import Observer, observing
from unimq._engine.handlers import is_async
from unimq._engine.moving import Move
from unimq._model.address import check_name, parse_path
from unimq._model.checks import Duration
from unimq._model.errors import Closed
from unimq.port import Address, Connection, Depth
from unimq.record import Record

__all__ = [
    "MAX_BODY",
    "MOST_PEEKED",
    "Admin",
    "Move",
    "Observer",
    "check_name",
    "is_async",
    "observing",
    "on_stop_signals",
    "parse_path",
    "to_record",
]

T = TypeVar("T")


class Admin:
    """A connection without dedup, so that an operator can look inside while Redis is down."""

    def __init__(self, url: str, *, timeout: Duration = 30) -> None:
        self._engines = Engines.connect(url, "", 1, timeout)
        #: The same connection, as an application sees it.
        self.client = Client(self._engines)
        #: The URL without its password.
        self.name = self._engines.name
        self.prefix = self._engines.prefix

    def address(self, path: str) -> Address:
        """The queue "jobs" or the group "signups/sms". Using this address never creates it."""
        return self._engines.source(path)

    def declare(self, address: Address) -> None:
        self._engines.current.declare(address)

    def submit(self, address: Address, records: list[Record]) -> Future[str]:
        return submit_records(self._engines.current, address, records)

    def depth(self, address: Address) -> Depth:
        """Before any filter."""
        return self._engines.current.count(address, None)

    def check_exists(self, address: Address) -> None:
        """Raises `unimq.port.Missing` if the broker can tell that it does not."""
        if "count" in self._engines.current.connector.implements:
            self._engines.current.glance(address)

    def purge(self, address: Address) -> int:
        return (DeadLetters if address.dead else Durable)(self._engines, address).purge()

    def purge_waiting(self, address: Address) -> None:
        """Remove its delayed messages and waiting retries. A topic's are those that no group has yet."""
        engine = self._engines.current

        def drop(_: Sequence[Record]) -> None:
            connection.deadline.reset(engine.timeout)

        with engine.own_connection() as connection:
            connection.take_waiting(address, drop)

    def delete(self, address: Address) -> None:
        """A topic too."""
        self._engines.current.delete(address)

    def close_readers(self, timeout: float) -> None:
        """Close `client`'s consumers and broadcasts, and return what it has received and not settled."""
        self._engines.current.close_readers(lambda _: True, timeout, Closed("its readers were closed"))

    def move(self, path: str, to: Self, ordered: bool | None = None) -> Move:
        """Check that a queue or group can be carried to another broker. The result's `run` does it."""
        return Move(path, self._engines.current, to._engines.current, ordered)

    def call(self, action: Callable[[Connection], T]) -> T:
        """Use the adapter's connection. After a lost connection, the action is repeated on a new one."""
        return self._engines.current.call(action)

    def close(self) -> None:
        self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
