"""A temporary folder and the processes that run in it. Neither outlives the process that made them."""

import atexit
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from unimq import Closed, ConfigError, Unavailable
from unimq.port import Deadline

Command = Sequence[str | Path]

LOG_TAIL_LINES = 70  # Erlang follows the cause with some 50 lines of crash reports
SHUTDOWN_TIMEOUT = 60


def find_program(name: str, package: str) -> Path:
    if path := shutil.which(name):
        return Path(path).absolute()
    raise ConfigError(
        f"the program {name!r} is not on PATH. "
        f"On Debian or Ubuntu, install it with: sudo apt-get install {package}"
    )


def log_tail(name: str, log: bytes) -> str:
    lines = log.decode(errors="replace").splitlines()
    # Java's stack frames would push the cause out of sight.
    telling = [line for line in lines if line.strip() and not line.startswith(("\tat ", "\t... "))]
    return "\n".join([f"The end of {name}:", *telling[-LOG_TAIL_LINES:]])


class Process:
    """A program that can be run again after it has ended. Its output collects in `log`."""

    def __init__(self, workspace: "Workspace", name: str, command: Command, env: Mapping[str, str]) -> None:
        self.name = name
        self.log = workspace.folder / f"{name}.log"
        #: Whether it was told to end, and has not been run again since.
        self.dismissed = False
        self._workspace = workspace
        self._command = command
        self._env = env
        self._child = workspace.spawn(command, env, self.log)

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def exit_code(self) -> int | None:
        """None while it runs."""
        return self._child.poll()

    def wait(self) -> int:
        return self._child.wait()

    def kill(self) -> None:
        self.dismissed = True
        self._child.kill()
        self._child.wait()

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)

    def terminate(self) -> None:
        self.dismissed = True
        self._child.terminate()
        self._child.send_signal(signal.SIGCONT)  # a test may have paused it

    def relaunch(self) -> None:
        """Run the program again, once it has ended."""
        # A wait with a timeout would never end in a test that freezes the time.
        deadline = Deadline(SHUTDOWN_TIMEOUT)
        problem = f"{self.name} still runs {SHUTDOWN_TIMEOUT} s after SIGTERM. Use kill() to end it"
        while self._child.poll() is None:
            time.sleep(min(0.02, deadline.slice(problem)))
        self._child = self._workspace.spawn(self._command, self._env, self.log)
        self.dismissed = False

    def log_tail(self) -> str:
        return log_tail(self.log.name, self.log.read_bytes())


class Workspace:
    """Its processes have a group of their own, which a terminal's Ctrl-C does not reach."""

    def __init__(self, parent: Path | None = None) -> None:
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._children: list[subprocess.Popen[bytes]] = []
        janitor = Path(__file__).with_name("janitor.py")
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor, str(self._owner), parent or tempfile.gettempdir()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )
        assert self._janitor.stdout
        if not (report := self._janitor.stdout.readline()):
            self._janitor.communicate()
            raise Unavailable("could not make a temporary folder. The cause is on standard error")
        folder, self._group = json.loads(report)
        self.folder = Path(folder)
        atexit.register(self.close)

    def spawn(self, command: Command, env: Mapping[str, str], log: Path) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._janitor.returncode is not None:
                raise Closed("this server was stopped and its data is gone. Start a new one")
            with log.open("ab") as output:
                child = subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._group,
                )
            self._children.append(child)
            return child

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked child must leave its parent's processes alone
            return
        with self._lock:
            for child in self._children:
                child.kill()
                child.wait()
            if self._janitor.returncode is None:
                self._janitor.communicate(b"\n")
        atexit.unregister(self.close)
