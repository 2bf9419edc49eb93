"""Stopping on a signal."""

import dis
import inspect
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_STOPS = (signal.SIGINT, signal.SIGTERM)
_RAISES = {dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"]}


def on_main_thread() -> bool:
    """By name, because under eventlet the main thread has two objects."""
    return threading.current_thread().name == threading.main_thread().name


@contextmanager
def on_stop_signals(action: Callable[[], object]) -> Iterator[None]:
    """Afterwards the old handlers are back, so a second signal ends the process without waiting."""
    before = {}
    if on_main_thread():
        # Python refuses a thread that has only the main one's name.
        with suppress(ValueError):
            before = {number: signal.signal(number, lambda *_: action()) for number in _STOPS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def wait_for_stop(listeners: list[Callable[[], object]], has_stopped: Callable[[], bool]) -> None:
    """Return at SIGINT or SIGTERM, or when the listener that this adds is called."""
    # A signal's handler cannot use a lock. A queue would block gevent, if imported before it patches,
    # and would not wake eventlet.
    bell, push = socket.socketpair()

    def ring() -> None:
        with suppress(OSError):
            push.send(b"!")

    with bell, push, on_stop_signals(ring):
        listeners.append(ring)
        if not has_stopped():
            bell.recv(1)


def is_exit_by_signal(error: BaseException) -> bool:
    """Whether a signal's handler raised this to end the program, and not the code that it interrupted."""
    if not isinstance(error, KeyboardInterrupt | SystemExit):
        return False
    step, interrupted = error.__traceback__, None
    while step:
        if interrupted and _was_given(step.tb_frame, interrupted):
            return True
        if not step.tb_next and isinstance(error, KeyboardInterrupt):
            # Python's own handler for Ctrl-C has no frame, so the error seems to come from nowhere.
            return step.tb_frame.f_code.co_code[step.tb_lasti] not in _RAISES
        interrupted = step.tb_frame
        step = step.tb_next
    return False


def _was_given(call: FrameType, interrupted: FrameType) -> bool:
    """A signal's handler gets the frame that it interrupted as an argument."""
    names, rest, _, values = inspect.getargvalues(call)
    given = [*map(values.get, names), *(values.get(rest or "") or ())]
    return any(each is interrupted for each in given)
