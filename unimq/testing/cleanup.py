"""Removing what a test made on a broker, and nothing else."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from unimq import Unsupported
from unimq.admin import Admin, Observer, observing
from unimq.port import Address, Missing

_TO_CLOSE = 10


class _Made(Observer):
    """The clients and addresses that a test `owns`."""

    def __init__(self, owns: Callable[[str], bool]) -> None:
        self._owns = owns
        self.clients = ExitStack()
        self.addresses: dict[tuple[str, str, str], Address] = {}

    def opened(self, prefix: str, close: Callable[[float], None]) -> None:
        if self._owns(prefix):
            self.clients.callback(close, _TO_CLOSE)

    def declared(self, address: Address) -> None:
        if self._owns(address.name):
            if address.kind != "queue":
                self.addresses["topic", address.name, ""] = Address("topic", address.name)
            if address.kind in ("queue", "group"):
                self.addresses[address.identity] = address


@contextmanager
def cleaning_up(
    url: str, owns: Callable[[str], bool], *, strict: bool = False, throwaway: bool = False
) -> Iterator[Callable[[Address], None]]:
    """Afterwards, remove what this process declared under a queue or topic name that the test `owns`.

    It gives a function to call with whatever another process declares. If `strict`, it raises
    `Unsupported` in the end where the broker let it only empty them. For `throwaway`, see `remove`.
    """
    made = _Made(owns)
    try:
        # The clients are closed first: a consumer that was left running would declare its queue again.
        with observing(made), made.clients:
            yield made.declared
    finally:
        if made.addresses:
            _remove_all(url, list(made.addresses.values()), strict, throwaway)


def _remove_all(url: str, addresses: list[Address], strict: bool, throwaway: bool) -> None:
    def remove_one(address: Address) -> None:
        with suppress(Missing) if strict else suppress(Missing, Unsupported):
            remove(admin, address, throwaway=throwaway)

    # The stack goes on after an error, and in reverse, so that a topic outlasts its groups.
    with Admin(url) as admin, ExitStack() as stack:
        for address in sorted(addresses, key=lambda address: address.kind != "topic"):
            stack.callback(remove_one, address)


def remove(admin: Admin, address: Address, *, throwaway: bool = False) -> None:
    """Where the broker cannot delete, it is emptied before `Unsupported` is raised.

    Looking for delayed messages is slow, so a `throwaway` server keeps those.
    """
    try:
        admin.delete(address)
    except Unsupported:
        if not throwaway:
            with suppress(Unsupported):
                admin.purge_waiting(address)
        if address.kind != "topic":
            admin.purge(address)
            admin.purge(address.dead_letters)
        raise
