"""The local runtime: a real server as a child process, in a temporary folder, on loopback."""

import os
import shutil
import signal
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote, urlencode

from unimq import ConfigError, Error, Unavailable
from unimq.adapter import load
from unimq.port import steady_time
from unimq.testing import ports
from unimq.testing.server import START_TIMEOUT, Node, Options, Server, as_text, ping
from unimq.testing.workspace import Command, Process, Workspace


class LocalNode(Node):
    def __init__(self, process: Process, wait_until_back: Callable[[], None]) -> None:
        self.process = process
        #: Whether `freeze` has suspended it.
        self.frozen = False
        self._wait_until_back = wait_until_back

    def __repr__(self) -> str:
        return f"<node {self.process.name}>"

    @property
    def is_running(self) -> bool:
        """False while it is killed or frozen, when it would be no use to ask it anything."""
        return self.process.exit_code is None and not self.frozen

    def kill(self) -> None:
        self.process.kill()

    def restart(self) -> None:
        self.process.terminate()
        self.relaunch()
        self._wait_until_back()

    def relaunch(self) -> None:
        self.process.relaunch()
        self.frozen = False

    def freeze(self) -> None:
        self.frozen = True
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.frozen = False


class LocalServer(Server):
    """A recipe subclasses this and writes `launch`."""

    #: Whether `launch` honours `options.version`.
    fetches_versions: ClassVar[bool] = False
    #: The working directory of every process. With TLS it holds cafile.pem, certfile.pem and keyfile.pem.
    folder: Path
    #: The port in `url`.
    port: int

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._resources = ExitStack()
        self._nodes: list[LocalNode] = []
        self._ports: dict[Process, int | None] = {}

    @abstractmethod
    def launch(self) -> None:
        """Write the configuration, set `url` and `spawn` the processes."""

    def ping(self) -> None:
        """Raise `unimq.Error` unless a real client gets an answer."""
        ping(self.url)

    def ping_node(self, index: int) -> None:
        """Raise `unimq.Error` unless this node, which has been restarted, has caught up with the others."""
        self.ping()

    @property
    def nodes(self) -> Sequence[LocalNode]:
        return self._nodes

    def start(self) -> None:
        if self.options.version and not self.fetches_versions:
            raise ConfigError(
                f"the local runtime cannot fetch version {self.options.version} of this server. "
                "Unset the version and put that one first on PATH, or set UNIMQ_RUNTIME=docker"
            )
        self._workspace = Workspace()
        self._resources.callback(self._workspace.close)
        self.folder = self._workspace.folder
        self.port = self.reserve_ports()
        self._copy_tls_files()
        self.launch()
        self.wait_until(self.ping)

    def kill(self) -> None:
        for node in self._nodes:
            node.kill()

    def restart(self) -> None:
        for node in self._nodes:
            node.process.terminate()
        for node in self._nodes:
            node.relaunch()
        self.wait_until(self.ping)

    def freeze(self) -> None:
        for node in self._nodes:
            node.freeze()

    def thaw(self) -> None:
        for node in self._nodes:
            node.thaw()

    def memory(self) -> int:
        process = load("psutil:Process", "unimq[compare]")
        sizes = [process(each.pid).memory_info() for each in self._ports if each.exit_code is None]
        # Only Linux tells the mapped files apart.
        return sum(size.rss - getattr(size, "shared", 0) for size in sizes)

    def stop(self) -> None:
        self._resources.close()

    @property
    def pids(self) -> list[int]:
        """The live processes of the server's main program."""
        return [node.process.pid for node in self._nodes if node.process.exit_code is None]

    def reserve_ports(self, count: int = 1) -> int:
        """The first of `count` adjacent ports, which are this server's until it is stopped."""
        return ports.reserve(count, self._resources)

    def make_url(
        self,
        scheme: str,
        tls_scheme: str,
        default_login: tuple[str, str] | None = None,
        *,
        at: Sequence[int] = (),
        path: str = "",
    ) -> str:
        """`at` gives the ports of a URL with several hosts."""
        login = self.options.credentials or default_login
        prefix = ":".join(quote(part, safe="") for part in login) + "@" if login else ""
        address = prefix + ",".join(f"{ports.HOST}:{port}" for port in at or [self.port]) + path
        if not self.options.tls:
            return f"{scheme}://{address}"
        files = {name: os.path.abspath(path) for name, path in asdict(self.options.tls).items()}
        return f"{tls_scheme}://{address}?{urlencode(files, safe='/', quote_via=quote)}"

    def settings(self, *, true: str = "true", false: str = "false") -> dict[str, str]:
        """The caller's settings as text."""
        return as_text(self.options.settings, true=true, false=false)

    def write(self, name: str, *lines: str) -> Path:
        path = self.folder / name
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
        return path

    def environment(self) -> Mapping[str, str]:
        """Nearly empty, so that the caller's variables cannot configure the server."""
        kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
        return {**kept, "HOME": str(self.folder), "TMPDIR": str(self.folder), "LANG": "C.UTF-8"}

    def spawn(
        self,
        name: str,
        command: Command,
        port: int | None,
        *,
        main: bool = True,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Run a program that listens on `port`, or that may not listen at all, as a standby.

        Each main one is a node. `kill` and `restart` touch only those. `env` adds to `environment()`.
        """
        self.launched_at = self.launched_at or steady_time()
        process = Process(self._workspace, name, command, {**self.environment(), **(env or {})})
        self._ports[process] = port
        if main:
            has_caught_up = partial(self.ping_node, len(self._nodes))
            self._nodes.append(LocalNode(process, partial(self.wait_until, has_caught_up)))

    def wait_until(self, check: Callable[[], None] = lambda: None) -> None:
        """Wait until every process listens and `check` no longer raises `unimq.Error`.

        A node that the test has killed is not waited for.
        """
        deadline = steady_time() + START_TIMEOUT
        problem = "it does not listen"
        silent = [port for process, port in self._ports.items() if port and not process.dismissed]
        while steady_time() < deadline:
            for process in self._ports:
                if process.exit_code is not None and not process.dismissed:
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
