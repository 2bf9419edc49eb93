"""Closing the clients that a process leaves open, so that what they have submitted is sent."""

import atexit
import sys
import threading
from collections.abc import Callable

_CLOSER = "unimq-exit"


def close_at_exit(close: Callable[[], None]) -> Callable[[], None]:
    """Returns what cancels it."""
    workers = sys.modules.get("multiprocessing")
    is_forked = workers and workers.parent_process() and workers.get_start_method(allow_none=True) != "spawn"
    if not is_forked or sys.version_info >= (3, 13):
        atexit.register(close)
        return lambda: atexit.unregister(close)
    # A forked worker skips `atexit`. It runs these finalizers instead, and then waits for its threads.
    from multiprocessing.util import Finalize

    closer = threading.Thread(target=_close_last, args=[close], name=_CLOSER, daemon=False)
    return Finalize(None, closer.start, exitpriority=0).cancel


def _close_last(close: Callable[[], None]) -> None:
    """Once every other thread that the process waits for has ended."""
    while others := [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t.name != _CLOSER]:
        others[0].join()
    close()
