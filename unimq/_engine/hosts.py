"""Choosing among a URL's hosts, and leaving one that has gone silent."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakSet, WeakValueDictionary

from unimq._engine.events import log
from unimq._model.errors import Error, Unavailable
from unimq.port import Connection, Deadline, Endpoint

#: A refused login is tried this seldom, so that a rotated password does not hammer the broker.
AFTER_REFUSAL = 10.0
_MOST_TO_CONNECT = 5.0
#: The watch's rest, and its patience with a ping and with a login. A heartbeat above 10 s stretches them.
_REST, _TO_PING, _TO_OPEN = 1.0, 1.5, 1.5


class Hosts:
    def __init__(self, endpoints: Sequence[Endpoint], kind: type[Connection]) -> None:
        #: The one that last worked comes first.
        self.in_order = list(endpoints)
        self.kind = kind
        self._lock = threading.Lock()
        #: Whoever opens connections has one deadline for them all, and one of them at a time.
        self._newest: WeakValueDictionary[Deadline, Connection] = WeakValueDictionary()
        self._opened: WeakSet[Connection] = WeakSet()
        self._left: WeakSet[Connection] = WeakSet()

    def open(self, deadline: Deadline) -> Connection:
        """Try each host once."""
        endpoints, problems = self.in_order, []
        whole = Deadline(deadline.left)
        for index, endpoint in enumerate(endpoints):
            connection = self.kind(endpoint, deadline)
            with self._lock:
                self._newest[deadline] = connection
                # A silent host must leave time for the next.
                deadline.reset(min(_MOST_TO_CONNECT, whole.left / (len(endpoints) - index)))
            try:
                connection.open()
            except BaseException as error:
                connection.close()
                if not isinstance(error, Unavailable):
                    raise
                problems.append(str(error))
            else:
                with self._lock:
                    self._opened.add(connection)
                self._prefer(endpoint)
                return connection
            finally:
                deadline.reset(whole.left)
        raise Unavailable("; ".join(problems))

    def _prefer(self, endpoint: Endpoint) -> None:
        order = self.in_order
        index = order.index(endpoint)
        self.in_order = order[index:] + order[:index]

    def why_left(self, connection: Connection) -> Unavailable | None:
        """Nothing, unless its host has been left since it was opened."""
        return Unavailable(f"{connection.endpoint} has gone silent") if connection in self._left else None

    def in_use(self) -> list[Endpoint]:
        with self._lock:
            used = [each.endpoint for each in self._newest.values() if each not in self._left]
        return [endpoint for endpoint in self.in_order if endpoint in used]

    def leave(self, silent: Endpoint, answering: Endpoint) -> None:
        self._prefer(answering)
        with self._lock:
            self._left.update(each for each in self._newest.values() if each.endpoint is silent)
        self.interrupt_left()

    def interrupt_left(self) -> None:
        """It must be repeated, as a caller may be just about to give its call more time."""
        with self._lock:
            for connection in self._newest.values():
                if connection in self._left:
                    connection.deadline.reset(0)
                    if connection in self._opened:
                        connection.wake()


class HostWatch:
    """A frozen host resets no connection, so each would wait out its heartbeats while another could serve.

    The watch leaves a host only if that answers neither a ping nor a new connection, and another one does.
    """

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._stretch = max(1.0, hosts.in_order[0].heartbeat / 10)
        self._deadline = Deadline(0)
        self._probes: dict[str, Connection] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="unimq-hosts", daemon=True)
        if len(hosts.in_order) > 1:
            self._thread.start()

    def _run(self) -> None:
        try:
            while not self._closed.wait(_REST * self._stretch):
                try:
                    self._look()
                except Error:
                    self._closed.wait(AFTER_REFUSAL)
        finally:
            for name in list(self._probes):
                self._hang_up(name)

    def _look(self) -> None:
        self._hosts.interrupt_left()
        in_use = self._hosts.in_use()
        for name in self._probes.keys() - set(map(str, in_use)):
            self._hang_up(name)
        for silent in filter(self._is_silent, in_use):
            others = [each for each in self._hosts.in_order if each is not silent]
            if other := next(filter(self._answers, others), None):
                log.warning("%s has gone silent, so this client moves to %s", silent, other)
                self._hosts.leave(silent, other)

    def _is_silent(self, endpoint: Endpoint) -> bool:
        """A host that refuses is not silent: its connections either work, or have been told."""
        return not (self._answers(endpoint) or self._deadline.left)

    def _answers(self, endpoint: Endpoint) -> bool:
        if self._closed.is_set():
            return False
        if probe := self._probes.pop(str(endpoint), None):
            self._deadline.reset(_TO_PING * self._stretch)
            with suppress(Error):
                probe.ping()
                self._probes[str(endpoint)] = probe
                return True
            probe.close()
        # The ping may have been late only because this process stood still.
        self._deadline.reset(_TO_OPEN * self._stretch)
        probe = self._hosts.kind(endpoint, self._deadline)
        try:
            probe.open()
        except Exception as error:
            probe.close()
            if isinstance(error, Unavailable):
                return False
            raise
        self._probes[str(endpoint)] = probe
        return True

    def _hang_up(self, name: str) -> None:
        probe = self._probes.pop(name)
        self._deadline.reset(_REST / 4)
        with suppress(Error):
            probe.finish()
        probe.close()

    def close(self) -> None:
        self._closed.set()
        self._deadline.end_within(_REST / 4)
        if self._thread.is_alive():
            # Only a host name that does not resolve takes longer.
            self._thread.join(_REST)
