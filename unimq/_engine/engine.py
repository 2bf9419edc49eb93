"""Everything that one client runs in one process."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

from unimq._engine.claims import Claims
from unimq._engine.connections import GRACE, Connector, SharedConnection, hang_up
from unimq._engine.crashes import Tallies
from unimq._engine.events import inside_log_call
from unimq._engine.hosts import HostWatch
from unimq._engine.invocation import handled_here, handled_record
from unimq._engine.keys import echo_for
from unimq._engine.outcomes import Outcomes
from unimq._engine.pulse import Pulse
from unimq._engine.receiver import Receiver
from unimq._engine.rosters import Rosters
from unimq._engine.send_queue import SendQueue
from unimq._engine.services import Services
from unimq._engine.subscription import Subscription
from unimq._engine.threads import HandlerThreads
from unimq._model.address import Address
from unimq._model.clock import REAL_TIME, Clock
from unimq._model.errors import Closed, ConfigError, Error
from unimq.dedup import open_store
from unimq.port import Connection, Deadline, Depth, Missing, Wanted
from unimq.record import Record

T = TypeVar("T")
#: What can be read: an address, or a broadcast's one subscription.
Source = Address | Subscription

_BROADCAST_CLOSED = "this broadcast is closed"


class Engine:
    def __init__(self, url: str, dedup_url: str, dedup_window: float, timeout: float, clock: Clock) -> None:
        self.connector = Connector(url, clock)
        self.telemetry = self.connector.telemetry
        self.timeout = timeout
        self.clock = clock
        self._claims = None
        if dedup_url:
            count_forgotten = partial(self.telemetry.count, "forgotten", None)
            # A lease guards against a real death, so it runs on the real time whatever the clock.
            self._claims = Claims(open_store(dedup_url, timeout), dedup_window, REAL_TIME, count_forgotten)
        self.send_queue = SendQueue(self.connector, timeout)
        # Apart from the send queue's, because a broker that blocks publishers blocks their whole connection.
        self._control = SharedConnection(self.connector, "managing")
        tallies = Tallies(self._control if "tally" in self.connector.implements else None, clock)
        self.rosters = Rosters(self.connector, dedup=bool(dedup_url))
        self._pulse = Pulse(
            self.connector.heartbeat,
            lambda: [job for each in self._subscriptions for job in each.crashes.running],
        )
        self._services = Services(
            self.connector,
            self.send_queue,
            self._claims,
            tallies,
            self.rosters,
            self._pulse,
            Outcomes(),
            clock,
            timeout,
        )
        self._consumers: set[HandlerThreads] = set()
        self._subscriptions: list[Subscription] = []
        self._receivers: dict[Source, Receiver] = {}
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closing = False
        self._close_lock = threading.Lock()
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep_alive, name="unimq-heartbeat", daemon=True)
        self._keeper.start()
        self._host_watch = HostWatch(self.connector.hosts)
        if self._claims:
            self._claims.start()

    @property
    def in_this_process(self) -> bool:
        return self._pid == os.getpid()

    @property
    def handled_here(self) -> Address | None:
        """Inside one of this client's handlers, the source that it reads."""
        subscription = handled_here()
        return subscription.address if subscription and subscription.services is self._services else None

    def _keep_alive(self) -> None:
        while not self._closed.wait(min(1.0, self.connector.heartbeat / 4)):
            self.telemetry.look_for_sdk()
            self.send_queue.connection.keep_alive()
            self._control.keep_alive()
            self.rosters.connection.keep_alive()
            for subscription in self._subscriptions:
                # This process has outlived their connection, so that was no death.
                subscription.crashes.pardon(subscription.settlement.is_stale)

    def check_open(self) -> None:
        if self._closing:
            raise Closed("the client is closed")

    def call(self, action: Callable[[Connection], T]) -> T:
        return self._control.call(action, self.timeout)

    @contextmanager
    def own_connection(self) -> Iterator[Connection]:
        """For long work, which must not hold up the shared one."""
        connection = self.connector.open(Deadline(self.timeout))
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        hang_up(connection, self.timeout)

    def ping(self, *, retry: bool) -> None:
        if retry:
            self.call(lambda connection: connection.ping())
        else:
            with self.send_queue.connection.use(self.timeout) as connection:
                connection.ping()
        if self._claims:
            self._claims.store.ping()

    def declare(self, address: Address, *, again: bool = False) -> None:
        if not address.never_declare and (again or address not in self.connector.declared):
            self.call(lambda connection: self.connector.declare(connection, address))

    def inspect(self, address: Address, action: Callable[[Connection], T]) -> T:
        return self.call(lambda connection: self.looking(connection, address, lambda: action(connection)))

    def looking(self, connection: Connection, address: Address, action: Callable[[], T]) -> T:
        """Run an action on a source. Looking does not bring back a source that this client has deleted."""
        return (
            self.connector.declaring(connection, address, action)
            if self.connector.is_ours(address)
            else action()
        )

    def count(self, address: Address, wanted: Wanted | None) -> Depth:
        return self.inspect(address, lambda connection: connection.count(address, wanted))

    def glance(self, address: Address) -> Depth:
        return self.inspect(address, lambda connection: connection.glance(address))

    def delete(self, address: Address) -> None:
        if (own := self.handled_here) and own.identity == address.identity:
            raise ConfigError(f"deleting {address} waits for its handlers, so one of them cannot do it")

        def reads_it(subscription: Subscription) -> bool:
            return subscription.address.identity == address.identity

        with ExitStack() as stack:
            for subscription in filter(reads_it, self._subscriptions):
                stack.enter_context(subscription.loop.outage.expected())
            # An adapter that cannot delete says so before any consumer is closed.
            self._remove(address)
            if any(subscription.loop.running for subscription in filter(reads_it, self._subscriptions)):
                self.close_readers(reads_it, self.timeout, Missing(f"{address} was deleted"))
                # They may have declared it again in between.
                self._remove(address)

    def _remove(self, address: Address) -> None:
        self.rosters.forget(address)
        self.call(lambda connection: connection.delete(address))
        self.connector.forget(address)

    def subscribe(
        self, source: Source, prefetch: int, concurrency: int = 0, timeout: float | None = None
    ) -> Subscription:
        """`concurrency` is 0 for `receive`."""
        if isinstance(source, Subscription):
            self._check_usable(source)
            source.loop.widen(prefetch)
            return source
        self.check_open()
        deadline = Deadline(self.timeout if timeout is None else timeout)
        membership = None
        if self.rosters.is_needed(source):
            self._ensure(source, deadline.left)
            membership = self.rosters.join(source, deadline.left, polls=not concurrency)
        subscription = Subscription(self._services, source, prefetch, concurrency, membership)
        try:
            with self._lock:
                self.check_open()
                self._pulse.start()
                self._subscriptions = [
                    *(each for each in self._subscriptions if each.loop.running),
                    subscription,
                ]
            subscription.loop.start(deadline.left)
        except BaseException:
            subscription.loop.stop(0)
            raise
        return subscription

    def _ensure(self, address: Address, timeout: float) -> None:
        """A source that does not exist must not get a note."""

        def ensure(connection: Connection) -> None:
            if not address.never_declare:
                self.connector.declare(connection, address)
            elif "count" in self.connector.implements:
                connection.glance(address)

        if address.source not in self.connector.declared:
            self._control.call(ensure, timeout)

    def _check_usable(self, source: Source) -> None:
        if isinstance(source, Subscription) and (
            source.loop.stopped or source.services is not self._services
        ):
            raise Closed(f"{_BROADCAST_CLOSED}, or belongs to the process that this one was forked from")

    def start(self, consumer: HandlerThreads) -> None:
        with self._lock:
            self.check_open()
            consumer.start()
            self._consumers.add(consumer)

    def receiver(self, source: Source) -> Receiver:
        self._check_usable(source)
        with self._lock:
            self.check_open()
            if source not in self._receivers:
                self._receivers[source] = Receiver(
                    lambda prefetch, timeout: self.subscribe(source, prefetch, timeout=timeout),
                    self.clock,
                    self.timeout,
                    keeps_subscription=isinstance(source, Subscription),
                )
            return self._receivers[source]

    def mark_echoes(self, address: Address, records: Sequence[Record]) -> None:
        """What is sent back under the ID of a message that is being handled must not pass for a copy."""
        handled = handled_record(address)
        if not (handled or self._receivers):
            return
        in_hand = [{handled.id: handled}] if handled else []
        in_hand += [
            receiver.in_hand
            for source, receiver in self._receivers.copy().items()
            if isinstance(source, Address) and source.name == address.name
        ]
        for record in records:
            for by_id in in_hand:
                if original := by_id.get(record.id):
                    record.echo = echo_for(original)
                    break

    def release_prefetched(self, address: Address) -> None:
        """What an idle `receive` fetched ahead would be missed by a count or a drain."""
        for source, receiver in self._receivers.copy().items():
            if not isinstance(source, Address):
                continue
            if source.identity == address.identity and source.dead == address.dead:
                receiver.release(self.timeout)

    def close_consumer(self, consumer: HandlerThreads, timeout: float) -> None:
        def finish() -> None:
            deadline = Deadline(timeout)
            consumer.subscription.begin_closing()
            self._join(consumer, deadline)
            consumer.subscription.close_unless_shared(deadline.left)

        consumer.stop_taking()
        self._outside_callbacks(finish)

    def _join(self, consumer: HandlerThreads, deadline: Deadline) -> None:
        consumer.join(deadline)
        self._consumers.discard(consumer)

    def close_broadcast(self, subscription: Subscription, timeout: float) -> None:
        why = Closed(_BROADCAST_CLOSED)
        self._outside_callbacks(lambda: self.close_readers(lambda each: each is subscription, timeout, why))

    def close_readers(self, chosen: Callable[[Subscription], bool], timeout: float, why: Error) -> None:
        """`why` is what a `receive` that is under way raises."""
        deadline = Deadline(timeout)
        with self._lock:
            consumers = [consumer for consumer in self._consumers.copy() if chosen(consumer.subscription)]
            subscriptions = list(filter(chosen, self._subscriptions))
            sources: set[Source] = {*subscriptions, *(subscription.address for subscription in subscriptions)}
            receivers = [self._receivers.pop(source) for source in sources & self._receivers.keys()]
        for receiver in receivers:
            receiver.close(why)
        for consumer in consumers:
            consumer.stop_taking()
        for subscription in subscriptions:
            subscription.begin_closing()
        for consumer in consumers:
            self._join(consumer, deadline)
        for subscription in subscriptions:
            subscription.stop(deadline)
        for subscription in subscriptions:
            subscription.loop.join()

    def _outside_callbacks(self, action: Callable[[], None]) -> None:
        """A handler, a future's callback or a log handler cannot wait for its own thread to end."""
        if self.handled_here or self.send_queue.is_own_thread or inside_log_call():
            threading.Thread(target=action, name="unimq-close", daemon=False).start()
        else:
            action()

    def close(self, timeout: float) -> None:
        with self._lock:
            self._closing = True
        for consumer in self._consumers.copy():
            consumer.stop_taking()
        self._outside_callbacks(lambda: self._close(timeout))

    def _close(self, timeout: float) -> None:
        deadline = Deadline(timeout)
        if not self._close_lock.acquire(timeout=timeout):
            return
        # The callbacks run in reverse, and even after a second Ctrl-C.
        with ExitStack() as stack:
            stack.callback(self._close_lock.release)
            if self._closed.is_set():
                return
            if claims := self._claims:
                stack.callback(lambda: claims.close(max(deadline.left, GRACE / 2)))
            stack.callback(self._pulse.close)
            stack.callback(self._host_watch.close)
            stack.callback(self._keeper.join)
            stack.callback(lambda: self.rosters.close(GRACE / 2 + min(deadline.left, GRACE)))
            stack.callback(self._control.close)
            stack.callback(self._closed.set)
            stack.callback(lambda: self.send_queue.close(deadline.left))
            self.close_readers(lambda _: True, timeout, Closed("the client is closed"))
