"""A client's view of its broker, and keeping a connection open."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from unimq._engine.events import Outage, log, tell
from unimq._engine.hosts import Hosts
from unimq._model.address import Address
from unimq._model.clock import REAL_TIME, Clock
from unimq._model.errors import Closed, Error, Unavailable
from unimq.adapter import adapters, find_adapter
from unimq.port import Connection, Deadline, Missing

T = TypeVar("T")

#: How long a connection gets to say goodbye.
GRACE = 1.0


def pauses() -> Iterator[float]:
    """Between attempts to reach a server: short enough to be back soon after it is."""
    yield from (0.0, 0.05, 0.1, 0.25, 0.5)
    while True:
        yield 1.0


class Connector:
    """A broker as one client knows it: how to reach it, and what has been declared there."""

    def __init__(self, url: str, clock: Clock = REAL_TIME) -> None:
        adapter_name, endpoints = find_adapter(url, clock)
        adapter = adapters()[adapter_name]
        self.hosts = Hosts(endpoints, adapter.connection_class())
        self._name = ",".join(map(str, endpoints))
        self.implements = adapter.implements
        self.heartbeat = endpoints[0].heartbeat
        self.prefix = endpoints[0].prefix
        self.declared: set[Address] = set()
        self._promised: set[Address] = set()
        # Imported here to keep `import unimq` quick.
        from unimq._engine.telemetry import Telemetry

        self.telemetry = Telemetry(adapter_name)

    def __str__(self) -> str:
        return self._name

    def outage(self, subject: str) -> Outage:
        return Outage(subject, lambda: self.telemetry.count("reconnects"))

    def open(self, deadline: Deadline) -> Connection:
        try:
            return self.hosts.open(deadline)
        except Unavailable as error:
            raise Unavailable(f"cannot reach {self}: {error}") from None

    def declare(self, connection: Connection, address: Address) -> None:
        if address.never_declare:
            return
        if address.kind != "broadcast":
            connection.declare(address.source)
            self.declared.add(address.source)
        tell(lambda observer: observer.declared(address.source))

    def declaring(self, connection: Connection, address: Address, action: Callable[[], T]) -> T:
        """Run an action on an address, which is declared first if it is new here, and again if it is gone."""
        if address not in self.declared and address.source not in self.declared:
            self.declare(connection, address)
        try:
            return action()
        except Missing:
            if address.never_declare:
                raise
            self.declare(connection, address)
            return action()

    def report_losses(self, connection: Connection, source: Address) -> None:
        """After each fetch, and after hanging up."""
        for loss in connection.losses():
            address = source.dead_letters if loss.dead else source
            log.error("the broker lost %s messages of %s: %s", loss.messages or "some", address, loss.cause)
            self.telemetry.count("lost", address, loss.messages or 1)

    def promise(self, address: Address) -> None:
        """It counts as this client's from now on, and is declared when it is first used."""
        self._promised.add(address)

    def is_ours(self, address: Address) -> bool:
        return address.source in self.declared or address.source in self._promised

    def forget(self, address: Address) -> None:
        for addresses in (self.declared, self._promised):
            addresses -= {known for known in addresses.copy() if known.identity == address.identity}


def hang_up(connection: Connection, timeout: float = GRACE) -> None:
    try:
        connection.deadline.reset(timeout)
        with suppress(Error):
            connection.finish()
    finally:
        connection.close()


class SharedConnection:
    """A connection that many threads share, reopened when it fails."""

    def __init__(self, connector: Connector, purpose: str) -> None:
        self._connector = connector
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._deadline = Deadline(0)
        self._closed = False
        self._next_ping = Deadline(0)
        self._outage = connector.outage(f"{purpose} {connector}")

    def call(self, action: Callable[[Connection], T], timeout: float) -> T:
        """Run an action that is safe to repeat, through any outage shorter than `timeout`."""
        deadline, pause = Deadline(timeout), pauses()
        while True:
            try:
                with self.use(deadline.left) as connection:
                    return action(connection)
            except Unavailable:
                if (seconds := next(pause)) >= deadline.left:
                    raise
                time.sleep(seconds)

    @contextmanager
    def use(self, timeout: float) -> Iterator[Connection]:
        """One attempt."""
        if not self._lock.acquire(blocking=False):
            waiting = Deadline(timeout)
            if not self._lock.acquire(timeout=timeout):
                raise Unavailable(f"an earlier call to {self._connector} has not been answered")
            timeout = waiting.left
        try:
            if self._closed:
                raise Closed("the client is closed")
            self._deadline.reset(timeout)
            if self._connection and (cause := self._connector.hosts.why_left(self._connection)):
                self._drop(cause)
            connection = self._connection = self._connection or self._open()
            yield connection
            self._outage.end()
        except BaseException as error:
            # Anything but a plain answer, even Ctrl-C, may have left half a frame on the wire.
            if isinstance(error, Unavailable) or not isinstance(error, Error):
                self._drop(error)
            raise
        finally:
            self._next_ping.reset(self._connector.heartbeat / 2)
            self._lock.release()

    def _open(self) -> Connection:
        return self._connector.open(self._deadline)

    def _drop(self, cause: BaseException) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
            if isinstance(cause, Unavailable) and not self._closed:
                self._outage.begin(cause)

    def _should_open(self) -> bool:
        """Without waiting for the next call to need it."""
        return isinstance(self._outage.cause, Unavailable)

    def keep_alive(self) -> None:
        if self._lock.locked():
            return
        if not self._next_ping.left if self._connection else self._should_open():
            try:
                with self.use(2 * self._connector.heartbeat) as connection:
                    connection.ping()
            except Error as error:
                if not self._closed:
                    self._outage.begin(error)

    def abandon(self) -> None:
        """End the call in progress and refuse later ones, without waiting. `close` must still follow."""
        self._closed = True
        self._deadline.end_within(0)

    def close(self) -> None:
        self._closed = True
        busy = self._lock.locked()
        self._deadline.end_within(0 if busy else GRACE)
        with self._lock:
            if self._connection:
                hang_up(self._connection)
                self._connection = None
