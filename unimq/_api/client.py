"""The client, and `connect`."""

from typing import Self

from unimq._api.dead_letters import DeadLetters
from unimq._api.engines import Engines
from unimq._api.routing import Queue, Topic
from unimq._api.signals import wait_for_stop
from unimq._model.checks import Duration, seconds


def connect(
    url: str | None = None,
    *,
    dedup: str | None = None,
    dedup_window: Duration = 86_400,
    timeout: Duration = 30,
) -> "Client":
    """Connect to the broker at `url`, or else at UNIMQ_URL.

    `dedup` is the URL of a store for message IDs, or else UNIMQ_DEDUP_URL; "" means none. IDs are
    remembered for `dedup_window`. No call waits for the broker longer than `timeout`.
    """
    return Client(Engines.connect(url, dedup, dedup_window, timeout))


class Client:
    """A broker, for any number of threads. Get one from `connect`."""

    def __init__(self, engines: Engines) -> None:
        self._engines = engines

    def queue(self, name: str, ordered: bool = False) -> Queue:
        """Declare a queue."""
        self._engines.current.declare(address := self._engines.queue(name, ordered))
        return Queue(self._engines, address)

    def topic(self, name: str) -> Topic:
        return Topic(self._engines, self._engines.topic(name))

    def dead_letters(self, address: str) -> DeadLetters:
        """The dead letters of the queue "jobs" or the group "signups/sms", without declaring it."""
        return DeadLetters(self._engines, self._engines.source(address).dead_letters)

    def ping(self) -> None:
        """Raise unless the broker and the dedup store both answer."""
        self._engines.current.ping(retry=True)

    def run(self) -> None:
        """Wait for SIGINT, SIGTERM or `close`, then let running handlers finish, and close."""
        wait_for_stop(self._engines.on_close, lambda: self._engines.closed)
        self.close()

    def close(self, timeout: Duration = 30) -> None:
        """Let running handlers finish and acknowledge, return the rest, and confirm what was submitted.

        Inside a handler it returns at once, and the closing goes on behind it.
        """
        self._engines.close(seconds(timeout, "timeout"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client {self._engines!r}>"
