"""`unimq run --workers`: keep that many processes alive."""

import socket
import subprocess
import sys
from contextlib import suppress
from queue import Empty, SimpleQueue

from unimq.admin import on_stop_signals
from unimq.cli.output import note
from unimq.cli.worker import FAILED, READY
from unimq.port import steady_time

_LOOK_EVERY = 0.1
#: Keeps a worker that dies at once from being started in a tight loop.
_LEAST_LIFE = 1.0
#: Longer than a client waits for its handlers.
_TO_STOP = 40.0


class _Worker:
    def __init__(self, target: str) -> None:
        self.line, theirs = socket.socketpair()
        self.line.setblocking(False)
        with theirs:
            # A new interpreter, as threads do not survive a fork. -P keeps local files from shadowing ours.
            command = [sys.executable, "-P", "-m", "unimq.cli.worker", target, str(theirs.fileno())]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
        self.started_at = steady_time()
        self._news = b""

    def news(self) -> bytes:
        with suppress(OSError):
            self._news = self._news or self.line.recv(1)
        return self._news


def supervise(target: str, count: int) -> None:
    workers: list[_Worker] = []
    stop: SimpleQueue[None] = SimpleQueue()
    try:
        with on_stop_signals(lambda: stop.put(None)):
            # The first starts alone, so that a broken application is reported once, and ends the command.
            workers.append(_Worker(target))
            started = False
            while not _comes(stop):
                started = started or workers[0].news() == READY
                if not started and workers[0].news() == FAILED:
                    sys.exit(_wait(workers[0], _TO_STOP) or 1)
                _replace_dead(workers, target, started)
                while started and len(workers) < count:
                    workers.append(_Worker(target))
    finally:
        clean = _stop(workers, stop)
    if not clean:
        sys.exit(1)


def _comes(stop: SimpleQueue[None]) -> bool:
    try:
        stop.get(timeout=_LOOK_EVERY)
    except Empty:
        return False
    return True


def _replace_dead(workers: list[_Worker], target: str, started: bool) -> None:
    for index, worker in enumerate(workers):
        code = worker.process.poll()
        if code is None or steady_time() - worker.started_at < _LEAST_LIFE:
            continue
        if started or worker.news() != FAILED:
            cause = f"signal {-code}" if code < 0 else f"exit code {code}"
            note(f"Process {worker.process.pid} ended with {cause}. Starting another.")
            worker.line.close()
            workers[index] = _Worker(target)


def _wait(worker: _Worker, timeout: float) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        worker.process.wait(timeout)
    return worker.process.returncode


def _stop(workers: list[_Worker], stop: SimpleQueue[None]) -> bool:
    """Whether all ended by themselves, before time ran out or a second signal came."""
    end = steady_time() + _TO_STOP
    with on_stop_signals(lambda: stop.put(None)):
        for worker in workers:
            worker.line.close()
        while alive := [worker.process for worker in workers if worker.process.poll() is None]:
            if _comes(stop) or steady_time() > end:
                break
        for process in alive:
            note(f"Killing process {process.pid}. Its messages will come again.")
            process.kill()
            process.wait()
    return not alive
