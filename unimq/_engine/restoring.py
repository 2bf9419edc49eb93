"""Declaring groups again: a broker that came back without one would drop what is published for it."""

import threading
from contextlib import closing, suppress

from unimq._engine.connections import Connector, SharedConnection
from unimq._engine.events import log
from unimq._model.address import Address
from unimq._model.errors import Error, Unavailable
from unimq.port import Connection


def _groups(connector: Connector) -> list[Address]:
    return [address for address in connector.declared.copy() if address.kind == "group"]


def _declare_again(connector: Connector, connection: Connection, group: Address) -> None:
    try:
        if group in connector.declared:
            connection.declare(group)
    except Unavailable:
        raise
    except Error as error:
        log.error("%s cannot be declared again: %s", group, error)


class Restorer:
    """Restores every group, for the sake of other clients' messages.

    One declaration may hang, so this runs on a thread and a connection that nothing else needs.
    """

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._lock = threading.Lock()
        #: An ordered set.
        self._due: dict[Address, None] = {}
        self._running: tuple[threading.Thread, SharedConnection] | None = None
        self._closed = False

    def go_on(self, *, from_the_start: bool) -> None:
        with self._lock:
            if from_the_start:
                self._due |= dict.fromkeys(_groups(self._connector))
            if self._due and not self._closed and not (self._running and self._running[0].is_alive()):
                shared = SharedConnection(self._connector, "restoring groups on")
                thread = threading.Thread(target=self._run, args=[shared], name="unimq-restore", daemon=True)
                # No thread starts while the interpreter exits.
                with suppress(RuntimeError):
                    thread.start()
                    self._running = thread, shared

    def _run(self, shared: SharedConnection) -> None:
        with closing(shared):
            while self._due:
                with self._lock:
                    del self._due[group := next(iter(self._due))]
                try:
                    with shared.use(2 * self._connector.heartbeat) as connection:
                        _declare_again(self._connector, connection, group)
                except Error:
                    with self._lock:
                        self._due[group] = None
                    return

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._running:
            thread, shared = self._running
            shared.abandon()
            thread.join()


class PublishingConnection(SharedConnection):
    """Restores a topic's groups before its first send to that topic, so a group holds up no other topic."""

    def __init__(self, connector: Connector, restorer: Restorer, *, first: bool) -> None:
        super().__init__(connector, "publishing to")
        self._restorer = restorer
        self._first = first
        #: The groups of each topic.
        self.unrestored: dict[str, list[Address]] = {}
        self._knows_unrestored = first
        self.restoring = self._was_lost = False

    def take_over_from(self, other: "PublishingConnection") -> None:
        # If declaring is merely slow, to start again would only get this connection stuck too.
        if other.restoring:
            self.unrestored, self._knows_unrestored = other.unrestored, True

    def _open(self) -> Connection:
        connection = super()._open()
        if not self._knows_unrestored:
            self.unrestored = {}
            for group in _groups(self._connector):
                self.unrestored.setdefault(group.name, []).append(group)
        self._knows_unrestored = False
        return connection

    def _drop(self, cause: BaseException) -> None:
        self._was_lost, self._knows_unrestored = True, False
        super()._drop(cause)

    def restore(self, connection: Connection, topic: Address) -> None:
        if groups := self.unrestored.get(topic.name):
            self.restoring = True
            try:
                while groups:
                    _declare_again(self._connector, connection, groups[-1])
                    groups.pop()
            finally:
                self.restoring = False

    def _should_open(self) -> bool:
        # One that took over must be open to notice the broker's restart.
        return super()._should_open() or not (self._first or self._outage.cause)

    def keep_alive(self) -> None:
        super().keep_alive()
        if self._connection:
            was_lost, self._was_lost = self._was_lost, False
            self._restorer.go_on(from_the_start=was_lost)
