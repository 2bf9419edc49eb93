"""A pika `SelectConnection` whose loop is turned by the thread that waits on it."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pika
import pika._utils
import pika.exceptions
from pika.adapters.select_connection import IOLoop
from pika.spec import Basic

from unimq import net
from unimq.port import Deadline, Endpoint, Error, Missing, Refused, Unavailable, steady_time
from unimq_rabbitmq.shortcuts import QuickConnection

_ACCESS_REFUSED, _NOT_FOUND, _RESOURCE_LOCKED, _PRECONDITION_FAILED = 403, 404, 405, 406
_NOT_AMQP = (
    pika.exceptions.IncompatibleProtocolError,
    pika.exceptions.FrameTooLargeError,
    pika.exceptions.ProtocolSyntaxError,
)
#: The most that RabbitMQ can be set to accept.
_LARGEST_BODY = 512 * 1024 * 1024
#: If a quorum queue takes longer to count itself, the broker answers that it is empty.
_TO_COUNT = 0.25
#: A channel waits 30 s or more for a node that is frozen, or on 4.x dead, even if another leads by then.
_FOR_A_NODE = 1.5
#: These are quick, and go to a queue's leader or to the cluster's. In a cluster, it is better to ask again.
_ASKING_A_LEADER = {
    *("basic_consume", "basic_cancel"),
    *("exchange_declare", "exchange_delete", "exchange_bind", "queue_bind"),
}
HELD_TOO_LONG = (
    "RabbitMQ took back a message that was held for longer than its consumer_timeout. "
    "Raise that, or the policy consumer-timeout"
)

# pika's timers, and so its heartbeats, would stand still or jump in a test that freezes the time.
pika._utils.time_now = steady_time


class Mismatch(Refused):
    """The object exists with other settings."""


class Locked(Unavailable):
    """Another connection has that exclusive queue."""


class Down(Unavailable):
    """The queue exists, but on a node that is down."""


class HeldUp(Unavailable):
    """The command waits for another node, and its channel with it."""


class Channel:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._closed_by: Exception | None = None
        self._answers: list[Any] | None = None
        self.pika: Any = session.connection.channel()
        self.pika.add_on_close_callback(lambda _, reason: setattr(self, "_closed_by", reason))
        self.wait(lambda: self.pika.is_open)

    def call(self, method: str, *args: Any, briefly: bool = False, **options: Any) -> Any:
        """Send a command and return the broker's answer."""
        self.ask(method, *args, **options)
        return self.answer(briefly=briefly or (method in _ASKING_A_LEADER and self._session.is_cluster))

    def ask(self, method: str, *args: Any, **options: Any) -> None:
        self.check()
        self._answers = answers = list[Any]()
        if method == "basic_get":
            self.pika.add_callback(answers.append, [Basic.GetEmpty])
        getattr(self.pika, method)(*args, callback=lambda frame, *_: answers.append(frame), **options)

    @property
    def is_unanswered(self) -> bool:
        return self._answers == [] and not self._closed_by

    def answer(self, *, briefly: bool = False) -> Any:
        if briefly:
            patience = Deadline(_FOR_A_NODE * max(1, self._session.endpoint.heartbeat / 10))
            self.wait(lambda: self._answers or not (patience.left or self._session.blocked_by))
        else:
            self.wait(lambda: self._answers)
        if not self._answers:
            self._session.held_up = [each for each in self._session.held_up if each.is_unanswered] + [self]
            raise HeldUp(f"{self._session.endpoint} waits for a node that does not answer")
        return getattr(self._answers[0], "method", None)

    def wait(self, done: Callable[[], object]) -> None:
        self._session.wait(lambda: done() or self._closed_by)
        if not done():
            self.check()

    def check(self) -> None:
        self._session.check()
        if isinstance(reason := self._closed_by, pika.exceptions.ChannelClosedByBroker):
            text = f"RabbitMQ said: {reason.reply_text}"
            if reason.reply_code == _NOT_FOUND and reason.reply_text.startswith("NOT_FOUND - no "):
                raise Missing(text)
            if reason.reply_code == _NOT_FOUND:
                raise Down(text)
            if reason.reply_code == _RESOURCE_LOCKED:
                raise Locked(text)
            if reason.reply_code == _PRECONDITION_FAILED and "acknowledgement on channel" in text:
                raise Unavailable(f"{HELD_TOO_LONG}. {text}")
            if reason.reply_code == _PRECONDITION_FAILED and "inequivalent arg" in text:
                raise Mismatch(text)
            if reason.reply_code in (_ACCESS_REFUSED, _PRECONDITION_FAILED):
                raise Refused(text)
        if not self.pika.is_open:
            raise Unavailable(f"RabbitMQ closed a channel: {reason}")

    def close(self) -> None:
        # pika would cancel the consumers first, and the next single active consumer would then
        # overtake the messages that this channel still holds.
        self.pika._cancelled.update(self.pika.consumer_tags)
        self.check()
        self.pika.close()
        if not self.is_unanswered:
            self._session.wait(lambda: self.pika.is_closed)


class Session:
    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        self.endpoint = endpoint
        self.deadline = deadline
        self._loop = IOLoop()
        self._loop.activate_poller()
        self._failure: Error | None = None
        self.blocked_by = ""
        self._heard = 0, steady_time()
        self._alarm_at = math.inf
        self._alarm: Any = None
        self._woken = False
        #: By subject, as in `briefly`.
        self._commands: dict[str, Channel] = {}
        self._subject = ""
        #: Channels whose commands were given up on.
        self.held_up: list[Channel] = []
        self.connection: Any = None

    def open(self) -> None:
        endpoint = self.endpoint
        parameters = pika.ConnectionParameters(
            endpoint.host,
            endpoint.port,
            endpoint.path or "/",
            pika.PlainCredentials(
                endpoint.username or "guest", endpoint.password or "" if endpoint.username else "guest"
            ),
            heartbeat=math.ceil(endpoint.heartbeat),
            ssl_options=pika.SSLOptions(endpoint.tls, endpoint.host) if endpoint.tls else None,
            client_properties={"connection_name": "unimq"},
            max_inbound_message_body_size=_LARGEST_BODY,
        )
        self.connection = QuickConnection(
            parameters,
            on_open_error_callback=self._on_end,
            on_close_callback=self._on_end,
            custom_ioloop=self._loop,
        )
        self.wait(lambda: self.connection.is_open)
        self.connection.add_on_connection_blocked_callback(self._on_blocked)
        self.connection.add_on_connection_unblocked_callback(self._on_blocked)

    @property
    def version(self) -> str:
        return str(self.connection.server_properties.get("version", "unknown"))

    @property
    def is_cluster(self) -> bool:
        """AMQP does not say, so the URL must."""
        return len(self.endpoint.hosts) > 1

    def is_at_least(self, *version: int) -> bool:
        return tuple(map(int, re.findall(r"\d+", self.version))) >= version

    def _on_blocked(self, _: object, frame: Any) -> None:
        self.blocked_by = getattr(frame.method, "reason", "")

    def _on_end(self, _: object, error: Any) -> None:
        # pika wraps the cause of a failed connection in up to three layers.
        while inner := (
            getattr(error, "exception", None)
            or next(reversed(getattr(error, "exceptions", ())), None)
            or next((arg for arg in error.args if isinstance(arg, BaseException)), None)
        ):
            error = inner
        text = str(error) or type(error).__name__
        if "ACCESS_REFUSED" in text:
            self._failure = Refused(f"{self.endpoint} refused the user name or password")
        elif "NOT_ALLOWED" in text and "is down" not in text:
            self._failure = Refused(f"{self.endpoint} refused the virtual host: {text}")
        elif isinstance(error, _NOT_AMQP):
            self._failure = Unavailable(
                f"{self.endpoint} did not answer in AMQP 0-9-1. Check the port, and TLS"
            )
        else:
            self._failure = net.classify(
                self.endpoint, error if isinstance(error, OSError) else OSError(text)
            )

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        """Send a command on a channel of its own, since a refusal closes the channel."""
        return self._command_channel().call(method, *args, briefly=bool(self._subject), **options)

    def tell(self, method: str, *args: Any, **options: Any) -> None:
        """Send a command that gets no answer. The next `call` raises its refusal, or nothing does."""
        getattr(self._command_channel().pika, method)(*args, **options)

    def _command_channel(self) -> Channel:
        self.check()
        channel = self._commands.get(self._subject)
        if not channel or not channel.pika.is_open:
            channel = self._commands[self._subject] = Channel(self)
        elif channel.is_unanswered:
            if self._subject:
                raise HeldUp(f"{self.endpoint} still waits for a node that does not answer")
            channel.close()
            channel = self._commands[""] = Channel(self)
        return channel

    @contextmanager
    def briefly(self, subject: str) -> Iterator[None]:
        """For commands that work need not wait for: the block ends at one that is held up by another node.

        Later blocks with the same subject end at once, until that command has been answered.
        """
        self._subject = subject
        try:
            with suppress(Down, HeldUp):
                yield
        finally:
            self._subject = ""

    def census(self, queue: str) -> tuple[int, int]:
        """Its ready messages, and its consumers."""
        if any(counts := self._count(queue)) or not self.is_cluster:
            return counts
        # A queue whose leader is gone is said to be empty. Only a leader can say so to a `basic_get`.
        channel = Channel(self)
        # It is `Locked` if the queue has a single active consumer.
        with suppress(Locked, Refused):
            channel.call("basic_get", queue, briefly=True)
            channel.close()
        return self._count(queue)

    def _count(self, queue: str) -> tuple[int, int]:
        for _ in range(3):
            in_time = Deadline(_TO_COUNT)
            answer = self.call("queue_declare", queue, passive=True)
            if answer.message_count or answer.consumer_count or in_time.left:
                break
        return answer.message_count, answer.consumer_count

    def ready(self, queue: str) -> int:
        return self.census(queue)[0]

    def wait(self, done: Callable[[], object]) -> None:
        while not done():
            self.check()
            if self.blocked_by:
                problem = f"{self.endpoint} blocks publishers: {self.blocked_by}"
            else:
                hint = "" if self.connection.bytes_received else ". Check the port"
                problem = f"no AMQP answer from {self.endpoint} in time{hint}"
            self.turn(self.deadline.slice(problem))

    def idle(self, timeout: float) -> None:
        """Wait for traffic or `wake`. That may have come earlier, while a command waited for its answer."""
        self.turn(0 if self._woken else timeout)
        self._woken = False

    def turn(self, timeout: float) -> None:
        """Wait for traffic, and deal with it."""
        # pika's timers are dear, so one that is already set for sooner will do.
        if (end := steady_time() + timeout) < self._alarm_at:
            if self._alarm:
                self._loop.remove_timeout(self._alarm)
            self._alarm_at, self._alarm = end, self._loop.call_later(timeout, self._on_alarm)
        try:
            self._loop.poll()
            self._loop.process_timeouts()
        except pika.exceptions.AMQPError as error:
            self._on_end(None, error)
        # pika's own heartbeat check can take twice as long to notice.
        now = steady_time()
        if self.connection.bytes_received != self._heard[0]:
            self._heard = self.connection.bytes_received, now
        elif now - self._heard[1] > self.endpoint.patience:
            self._failure = Unavailable(f"{self.endpoint} has been silent for {self.endpoint.patience:g} s")

    def _on_alarm(self) -> None:
        self._alarm_at, self._alarm = math.inf, None

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wake(self) -> None:
        with suppress(OSError, AttributeError):
            self._loop.add_callback_threadsafe(self._on_wake)

    def _on_wake(self) -> None:
        self._woken = True

    def finish(self) -> None:
        self.check()
        # The broker would finish that command first.
        if not any(channel.is_unanswered for channel in self.held_up):
            self.connection.close()
            self.wait(lambda: self.connection.is_closed)

    def close(self) -> None:
        # pika has no public way to drop a connection whose peer does not answer.
        with suppress(Exception):
            if self.connection and not self.connection.is_closed:
                self.connection._terminate_stream(pika.exceptions.ConnectionClosedByClient(200, "dropped"))
                for _ in range(5):
                    self._loop.process_timeouts()
        with suppress(Exception):
            self._loop.close()
