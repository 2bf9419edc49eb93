"""The port between the core and a broker. An adapter moves bytes, maps names and classifies errors."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

from unimq._model.address import Address
from unimq._model.clock import Clock, steady_time
from unimq._model.errors import ConfigError, Error, Refused, Unavailable, Unsupported
from unimq._model.url import Endpoint
from unimq.record import Record, new_id

__all__ = [
    "OPTIONAL",
    "ORDERED_WINDOW",
    "Address",
    "Clock",
    "ConfigError",
    "Connection",
    "Deadline",
    "Delivery",
    "Depth",
    "Endpoint",
    "Error",
    "Loss",
    "Missing",
    "NoteQueue",
    "Refused",
    "StoredWeakly",
    "TakeWaiting",
    "Unavailable",
    "Unsupported",
    "Wanted",
    "is_stand_in",
    "stand_in",
    "steady_time",
]

F = TypeVar("F")
Wanted = Callable[[Record], bool]
TakeWaiting = Callable[[Sequence[Record]], None]
Bound = Literal["exactly", "at least", "at most"]

#: The prefetch for every reader of an ordered address, on a broker that puts returned messages behind
#: those returned earlier. Order survives there only if each reader takes all that the last one returned.
ORDERED_WINDOW = 256


class Missing(ConfigError):
    """The address does not exist on the broker. The core declares it, if it may, and tries again."""


class StoredWeakly(Unavailable):
    """The broker has the message, but has not flushed or copied it as its settings demand.

    `send` returns it by index. Sending the message again would only add a copy, so the core never does.
    """


class Depth(int):
    """A number of messages. `bound` says how it relates to the true one."""

    bound: Bound

    def __new__(cls, count: int, bound: Bound = "exactly") -> Self:
        depth = super().__new__(cls, count)
        depth.bound = "exactly" if (count, bound) == (0, "at most") else bound
        return depth

    @property
    def exact(self) -> bool:
        return self.bound == "exactly"

    def __repr__(self) -> str:
        return str(self) if self.exact else f"{self.bound} {self}"

    __str__ = int.__repr__


class Deadline:
    """When the call in progress must end. Another thread may bring it forward."""

    def __init__(self, seconds: float) -> None:
        self._at, self._last = steady_time() + seconds, math.inf

    def reset(self, seconds: float) -> None:
        self._at = steady_time() + seconds

    def end_within(self, seconds: float) -> None:
        """Bound this call and every later one."""
        self._last = min(self._last, steady_time() + seconds)

    @property
    def left(self) -> float:
        left = (self._at if self._at < self._last else self._last) - steady_time()
        return left if left > 0 else 0.0

    def slice(self, problem: str) -> float:
        """How long to block before asking again. Raises `Unavailable(problem)` when time is up."""
        if left := self.left:
            return min(left, 0.2)
        raise Unavailable(problem)


class Delivery(NamedTuple):
    record: Record
    #: Whatever the adapter needs back in `ack`.
    receipt: Any
    #: Some consumer may have had it before. None if the broker cannot tell, which makes the core count
    #: crashes for it as for a redelivery, at the cost of three calls.
    redelivered: bool | None = False
    #: It comes out of a waiting place of the adapter's, and only needs sending to its address again.
    in_transit: bool = False


class Loss(NamedTuple):
    """Messages that the broker has thrown away before anybody settled them."""

    #: 0 if the broker does not show how many.
    messages: int
    #: What the broker did, and the remedy.
    cause: str
    #: They were the source's dead letters.
    dead: bool = False


def stand_in(method: F) -> F:
    """Marks an optional method as not implemented: it only refuses, or gives a neutral answer."""
    vars(method)["stands_in"] = True
    return method


def is_stand_in(method: object) -> bool:
    return hasattr(method, "stands_in")


class Connection(ABC):
    """One connection to a broker. It starts no thread and never reconnects.

    One thread at a time calls it, except for `wake`. Every call but `fetch` ends by `self.deadline`.
    After `Unavailable` the core closes it and opens another. The core uses a connection either for
    one subscription or for other calls, never for both at once.

    The first nine methods are required, and the rest are optional.
    """

    #: Why messages that are due do not reach the subscription, though `fetch` works. `health()` shows it.
    problem: str | None = None

    def __init__(self, endpoint: Endpoint, deadline: Deadline) -> None:
        self.endpoint = endpoint
        self.deadline = deadline

    @abstractmethod
    def open(self) -> None:
        """Connect and log in. `close` is called even if this fails."""

    @abstractmethod
    def ping(self) -> None:
        """Make a round trip. The core calls it often enough to keep an idle connection alive."""

    @abstractmethod
    def close(self) -> None:
        """Let go of every socket at once. Never raises."""

    @abstractmethod
    def declare(self, address: Address) -> None:
        """Create a topic, or a queue or group with its dead letters. Keep whatever exists."""

    @abstractmethod
    def send(self, address: Address, records: Sequence[Record]) -> Mapping[int, Error]:
        """Store the records durably, keeping the order of those that share an `order_key`.

        Returns the ones that the broker refused, by index. A record that is not `due` yet should wait
        in the broker, and may arrive early: the core then sends it again.
        """

    @abstractmethod
    def subscribe(self, address: Address, prefetch: int) -> None:
        """Start taking messages. Of an ordered address, no two subscribers hold the same `order_key`."""

    @abstractmethod
    def fetch(self, prefetch: int, timeout: float) -> list[Delivery]:
        """What has arrived, waiting until something does, `wake` is called, or `timeout` passes.

        It may return nothing sooner. Heartbeats and leases are looked after in here. `prefetch` is how
        many unacknowledged messages the core wants now. A rise must be honoured; a fall may be.
        """

    @abstractmethod
    def ack(self, receipts: Sequence[Any]) -> None:
        """Acknowledge deliveries, with no need to wait for the broker."""

    @abstractmethod
    def wake(self) -> None:
        """End the current or next `fetch`. Any thread may call it, even after `close`."""

    @stand_in
    def finish(self) -> None:
        """Before an orderly `close`: see the acknowledgements through, and return what is unsettled."""
        return

    @stand_in
    def taken_back(self) -> Collection[Any]:
        """The receipts of the deliveries that the broker has taken back since the last call.

        The core asks after each `fetch`, about earlier ones, and never acknowledges these. On an ordered
        address, taking back a delivery takes back all that share its `order_key`.
        """
        return ()

    @stand_in
    def give_back(self, keep: Collection[Any]) -> None:
        """Return every unacknowledged delivery to the broker, fetched or not, except the receipts in `keep`.

        The window is then 0: nothing more arrives until `fetch` is called with a `prefetch` above 0, which
        need not count what was kept. The core never calls it for an ordered source's messages or a broadcast.
        """
        raise Unsupported(f"{self.endpoint} cannot take messages back from a consumer")

    @stand_in
    def losses(self) -> Sequence[Loss]:
        """What the subscription has found lost since the last call. Asked after each `fetch`, and `close`."""
        return ()

    @stand_in
    def delete(self, address: Address) -> None:
        """Remove a topic, or a queue or group with its dead letters and its note."""
        raise Unsupported(f"{self.endpoint} cannot delete {address}. purge() empties it")

    @stand_in
    def count(self, address: Address, wanted: Wanted | None) -> Depth:
        """How many messages are ready. If `wanted` cannot be applied, the answer is "at most"."""
        raise Unsupported(f"{self.endpoint} cannot count {address}. Use the broker's own tools")

    @stand_in
    def glance(self, address: Address) -> Depth:
        """Like `count`, but where counting is slow it may stop early, with "at least" one."""
        return self.count(address, None)

    @stand_in
    def browse(self, address: Address, limit: int) -> list[Record]:
        """The oldest dead letters, left where they are."""
        raise Unsupported(f"{self.endpoint} cannot peek at {address}. Use receive()")

    @stand_in
    def tally(self, address: Address, token: str) -> int:
        """A small counter that outlives this process, named by 32 hex digits. 0 until it is set."""
        raise Unsupported(f"{self.endpoint} cannot keep a count")

    @stand_in
    def set_tally(self, address: Address, token: str, count: int) -> None:
        """`count` is 0, or one more than before."""
        raise Unsupported(f"{self.endpoint} cannot keep a count")

    @stand_in
    def note(self, address: Address) -> str:
        """A queue's or group's note, or "". It is as durable as a message, and its source need not exist."""
        raise Unsupported(f"{self.endpoint} cannot keep a note")

    @stand_in
    def update_note(self, address: Address, change: Callable[[str], str]) -> None:
        """Replace the note by what `change` makes of it, with no other update in between.

        `change` may be called more than once, and may have taken effect though `Unavailable` is raised,
        so it must be safe to apply twice. A note of 100,000 bytes must fit.
        """
        raise Unsupported(f"{self.endpoint} cannot keep a note")

    @stand_in
    def take_waiting(self, address: Address, take: TakeWaiting) -> int:
        """For `unimq move`: hand over the records that are not due yet, and remove each batch after that.

        `take` renews the deadline, even for an empty batch. Returns how many messages that `count` leaves
        out are in a consumer's hands, or one for each consumer if the broker cannot tell.
        """
        raise Unsupported(f"{self.endpoint} cannot hand over its delayed messages")

    @stand_in
    def time_to_return(self, address: Address) -> float:
        """For `unimq move`: how long `count` can leave out the messages of a consumer that has died."""
        return 0

    @stand_in
    def describe(self) -> tuple[str, str]:
        """For `unimq compare`: the broker's version, and when it confirms a message."""
        return "unknown", "unknown"


#: The names of the methods that an adapter may leave out.
OPTIONAL = tuple(name for name, method in vars(Connection).items() if is_stand_in(method))


class NoteQueue(ABC):
    """Keeps a note on a broker that has no lock, but has a queue that serves one consumer at a time.

    Subscribe to that queue before `update`, and unsubscribe after it. Being served is the lock. A message in
    the queue is either a note, as a version number, a line feed and the text, or a marker with no line feed.
    """

    def __init__(self, deadline: Deadline) -> None:
        self.deadline = deadline
        self._version, self._newest = 0, b""
        self._receipt: Any = None

    @abstractmethod
    def send(self, body: bytes) -> None:
        """Store it durably."""

    @abstractmethod
    def fetch(self, timeout: float) -> list[tuple[bytes, Any]]:
        """The bodies that have arrived, each with its receipt."""

    @abstractmethod
    def ack(self, receipt: Any) -> None: ...

    def update(self, change: Callable[[str], str]) -> str:
        """Returns the new note. Reading is an update too, so that no old message pins the broker's log."""
        arrivals = self._arrivals()
        self._sift(*next(arrivals))
        # It is our turn, so all that earlier consumers left is ahead of what is sent from now on.
        self._send_and_catch_up(new_id().encode(), arrivals)
        while True:
            text = change(self._newest.partition(b"\n")[2].decode())
            self._send_and_catch_up(note := b"%d\n%s" % (self._version + 1, text.encode()), arrivals)
            # A consumer that was cut off can still have a note on its way. The first of a version counts.
            if self._newest == note:
                return text

    def _send_and_catch_up(self, own: bytes, arrivals: Iterator[tuple[bytes, Any]]) -> None:
        self.send(own)
        for body, receipt in arrivals:
            self._sift(body, receipt)
            if body == own:
                return

    def _sift(self, body: bytes, receipt: Any) -> None:
        """Only the newest note stays in the queue."""
        number, is_note, _ = body.partition(b"\n")
        if is_note and int(number) > self._version:
            if self._version:
                self.ack(self._receipt)
            self._version, self._newest, self._receipt = int(number), body, receipt
        else:
            self.ack(receipt)

    def _arrivals(self) -> Iterator[tuple[bytes, Any]]:
        arrived: list[tuple[bytes, Any]] = []
        knock_again = Deadline(0)
        while not arrived:
            if not knock_again.left:
                # An empty queue would not show that our turn has come.
                self.send(b"knock")
                knock_again.reset(1)
            arrived = self.fetch(self.deadline.slice("another client holds the note"))
        while True:
            yield from arrived
            arrived = self.fetch(self.deadline.slice("the note's queue has stopped"))
