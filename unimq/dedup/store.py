"""What a dedup store must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import ClassVar

from unimq.diagnostics import Finding
from unimq.port import Endpoint

#: The mark of a key that was finished with no word of its body.
ANY_BODY = 1
#: How the keys of `Store.witnesses` begin.
WITNESS = b"uq:witness:"


class ClaimState(IntEnum):
    MINE = 0
    #: Another owner holds the key.
    BUSY = 1
    DONE = 2


class Store(ABC):
    """Many threads call it at once. Each key is changed atomically.

    A call ends within about `timeout` seconds, and raises a `unimq.Error` if the store cannot answer.
    """

    #: Whether only this process can reach it.
    in_process: ClassVar[bool] = False
    #: What `unimq doctor` advises when a call fails.
    remedy: ClassVar[str] = "Check the dedup URL"

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        self.endpoints = endpoints
        self.timeout = timeout

    @abstractmethod
    def claim(self, claims: Sequence[tuple[bytes, str]], lease: float) -> list[ClaimState]:
        """Take each key for its owner for `lease` seconds, in order. Its holder renews it."""

    @abstractmethod
    def finish(self, key: bytes, window: float) -> None:
        """Remember the key as done for `window` seconds, whoever holds it."""

    @abstractmethod
    def release(self, claims: Sequence[tuple[bytes, str]]) -> None:
        """Free each key that its owner still holds."""

    @abstractmethod
    def ping(self) -> None:
        """Make a round trip to wherever marks are written."""

    @abstractmethod
    def close(self) -> None:
        """Let go of every socket. A handler that outlives its client still calls `finish`, and then this."""

    def remember(self, key: bytes, mark: int, window: float) -> None:
        """Like `finish`, and keep `mark` with it: a positive number of up to 63 bits, made from the body."""
        self.finish(key, window)

    def marks(self, keys: Sequence[bytes]) -> list[int | None]:
        """For each key its mark, or None unless it is done."""
        claims = [(key, "looking") for key in keys]
        states = self.claim(claims, self.timeout)
        self.release(claims)
        return [ANY_BODY if state is ClaimState.DONE else None for state in states]

    def attend(self, client: str) -> None:
        """Show that this client is alive even while none of its threads runs. It is called every few seconds.

        The store may then keep the claims of the owners `client-N` beyond their leases, up to some bound.
        """
        return

    def witnesses(self, client: str) -> list[bytes]:
        """Keys by which this client notices a loss: one in each part of the store that can be lost alone."""
        return [WITNESS + client.encode()]

    def evicted(self) -> int:
        """How many keys the store has thrown away early so far."""
        return 0

    def checks(self) -> Iterable[Finding]:
        """For `unimq doctor`: the settings under which the store could forget an ID."""
        return ()
