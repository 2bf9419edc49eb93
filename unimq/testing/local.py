"""The local runtime: a real server as a child process, in a temporary folder, on loopback."""

import os
import shutil
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote, urlencode

from unimq.client import connect
from unimq.errors import ConfigError, Error, Unavailable
from unimq.testing import ports
from unimq.testing.server import Options, Server
from unimq.testing.workspace import Command, Process, Workspace

START_TIMEOUT = 120


class LocalServer(Server):
    """A recipe subclasses this and writes `launch`."""

    #: The working directory of every process. With TLS it holds cafile.pem, certfile.pem and keyfile.pem.
    folder: Path
    #: The port in `url`.
    port: int

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._resources = ExitStack()
        self._main: list[Process] = []
        self._ports: dict[Process, int] = {}

    @abstractmethod
    def launch(self) -> None:
        """Write the configuration, set `url` and `spawn` the processes."""

    def ping(self) -> None:
        """Raise `unimq.Error` unless a real client gets an answer."""
        with connect(self.url, timeout=2, dedup="") as client:
            client.ping()

    def start(self) -> None:
        self._workspace = Workspace()
        self._resources.callback(self._workspace.close)
        self.folder = self._workspace.folder
        self.port = self.reserve_ports()
        self._copy_tls_files()
        self.launch()
        self.wait_until(self.ping)

    def kill(self) -> None:
        for process in self._main:
            process.kill()

    def restart(self) -> None:
        for process in self._main:
            process.terminate()
        for process in self._main:
            process.relaunch()
        self.wait_until(self.ping)

    def stop(self) -> None:
        self._resources.close()

    @property
    def pids(self) -> list[int]:
        """The live processes of the server's main program."""
        return [process.pid for process in self._main if process.exit_code is None]

    def reserve_ports(self, count: int = 1) -> int:
        """The first of `count` adjacent ports, which are this server's until it is stopped."""
        return ports.reserve(count, self._resources)

    def make_url(self, scheme: str, tls_scheme: str, default_login: tuple[str, str] | None = None) -> str:
        login = self.options.credentials or default_login
        prefix = ":".join(quote(part, safe="") for part in login) + "@" if login else ""
        address = f"{prefix}{ports.HOST}:{self.port}"
        if not self.options.tls:
            return f"{scheme}://{address}"
        files = {name: os.path.abspath(path) for name, path in asdict(self.options.tls).items()}
        return f"{tls_scheme}://{address}?{urlencode(files, safe='/', quote_via=quote)}"

    def settings(self, *, true: str = "true", false: str = "false") -> dict[str, str]:
        """The caller's settings as text."""
        texts = {
            name: true if value is True else false if value is False else str(value)
            for name, value in self.options.settings.items()
        }
        for name, text in texts.items():
            if {"\n", "\r"} & {*name, *text}:
                raise ConfigError(f"the setting {name!r} has a line break. Give each setting its own entry")
        return texts

    def write(self, name: str, *lines: str) -> Path:
        path = self.folder / name
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return path

    def environment(self) -> Mapping[str, str]:
        """Nearly empty, so that the caller's variables cannot configure the server."""
        kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        return {**kept, "HOME": str(self.folder), "TMPDIR": str(self.folder), "LANG": "C.UTF-8"}

    def spawn(self, name: str, command: Command, port: int, *, main: bool = True) -> None:
        """Run a program that listens on `port`. `kill` and `restart` touch only the main ones."""
        process = Process(self._workspace, name, command, self.environment())
        self._ports[process] = port
        if main:
            self._main.append(process)

    def wait_until(self, check: Callable[[], None] = lambda: None) -> None:
        """Wait until every process listens and `check` no longer raises `unimq.Error`."""
        deadline = time.monotonic() + START_TIMEOUT
        problem = "it does not listen"
        silent = list(self._ports.values())
        while time.monotonic() < deadline:
            for process in self._ports:
                if process.exit_code is not None:
                    raise self._failure(f"{process.name} ended with status {process.exit_code}", process)
            silent = [port for port in silent if not ports.is_listening(port)]
            if not silent:
                try:
                    return check()
                except Error as error:
                    problem = str(error)
            time.sleep(0.05)
        raise self._failure(f"the server was not ready after {START_TIMEOUT} s: {problem}", *self._ports)

    def _failure(self, summary: str, *processes: Process) -> Unavailable:
        logs = "\n".join(process.log_tail() for process in processes)
        if self.options.credentials and (password := self.options.credentials[1]):
            logs = logs.replace(password, "***")
        return Unavailable(f"{summary}. {logs}")

    def _copy_tls_files(self) -> None:
        """Plain names need no quoting in a configuration file."""
        for name, path in asdict(self.options.tls).items() if self.options.tls else ():
            try:
                shutil.copyfile(path, self.folder / f"{name}.pem")
            except OSError as error:
                raise ConfigError(f"cannot read the TLS {name}: {error}") from None
