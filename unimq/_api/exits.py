"""Closing the clients that a process leaves open, so that what they have submitted is sent."""

import atexit
import os
import sys
import threading
from collections.abc import Callable

_CLOSER = "unimq-exit"
#: By process, for the workers of `multiprocessing`.
_open: dict[int, set[Callable[[], None]]] = {}


def close_at_exit(close: Callable[[], None]) -> None:
    processes = sys.modules.get("multiprocessing.process")
    if not (processes and processes.parent_process()):
        atexit.unregister(close)
        atexit.register(close)
        return
    # A forked worker skips `atexit`, but it does wait for its threads.
    closes = _open.setdefault(os.getpid(), fresh := {close})
    closes.add(close)
    if closes is fresh:
        threading.Thread(target=_close_last, args=[closes], name=_CLOSER, daemon=False).start()


def cancel_close_at_exit(close: Callable[[], None]) -> None:
    atexit.unregister(close)
    _open.get(os.getpid(), set()).discard(close)


def _close_last(closes: set[Callable[[], None]]) -> None:
    """Once the main thread, and every other that the process waits for, has ended."""
    threading.main_thread().join()
    while others := [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t.name != _CLOSER]:
        others[0].join()
    for close in closes.copy():
        close()
