"""gevent and eventlet work if they patch threads and sockets alike. Half patched, unimq would hang."""

import sys
from typing import Literal

from unimq._model.errors import ConfigError


def check_patching(waits_in: Literal["select", "socket"]) -> None:
    """For a connection that several threads take turns with, and that waits in that module's calls."""
    if gevent := sys.modules.get("gevent.monkey"):
        is_patched = gevent.is_module_patched
        if is_patched("threading"):
            fine = is_patched("select") and is_patched("socket")
        else:
            # Its objects belong to the thread that made them.
            fine = not is_patched(waits_in)
        if not fine:
            raise _half_patched("gevent", "monkey.patch_all()")
    if eventlet := sys.modules.get("eventlet.patcher"):
        is_patched = eventlet.is_monkey_patched
        if is_patched("thread") and not (is_patched("select") and is_patched("socket")):
            raise _half_patched("eventlet", "eventlet.monkey_patch()")


def _half_patched(library: str, call: str) -> ConfigError:
    return ConfigError(
        f"{library} has patched only some of thread, socket and select, and unimq's threads share sockets. "
        f"Call {call} with none of the three turned off"
    )
