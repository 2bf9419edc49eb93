"""The docker runtime: a recipe's containers, through testcontainers, published on loopback."""

import atexit
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from docker.errors import APIError, DockerException, NotFound
from testcontainers.core.config import ConnectionMode
from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient

from unimq import Closed, ConfigError, Error, Unavailable
from unimq.port import steady_time
from unimq.record import new_id
from unimq.testing import ports
from unimq.testing.recipe import Container, Recipe
from unimq.testing.server import START_TIMEOUT, Options, Server
from unimq.testing.workspace import SHUTDOWN_TIMEOUT, log_tail

LABEL = "unimq.server"
PROBE_TIMEOUT = 10
KILLED = 128 + signal.SIGKILL


def check_engine() -> None:
    """Raise `ConfigError` unless an engine answers whose loopback is also ours."""
    remedy = "Start Docker on this machine, or set UNIMQ_RUNTIME=local"
    try:
        engine = DockerClient(timeout=PROBE_TIMEOUT)
        with closing(engine.client):
            engine.client.ping()
            is_here = engine.get_connection_mode() == ConnectionMode.docker_host and engine.host() in (
                "localhost",
                ports.HOST,
            )
    except (DockerException, OSError) as error:
        raise ConfigError(f"no Docker engine answers: {error}. {remedy}") from None
    if not is_here:
        raise ConfigError(
            f"the Docker engine is on another host or outside this container, so the ports that it "
            f"publishes on loopback are out of reach. {remedy}"
        )


class DockerServer(Server):
    #: The port in `url`.
    port: int

    def __init__(self, options: Options, recipe: Recipe) -> None:
        super().__init__(options)
        self.image = options.image or (recipe.image_of(options.version) if options.version else recipe.image)
        self._recipe = recipe
        self._owner = os.getpid()
        self._id = new_id()
        self._resources = ExitStack()
        self._specs: list[Container] = []
        #: The Docker SDK's object for each container, by its name in the recipe.
        self.containers: dict[str, Any] = {}

    def start(self) -> None:
        atexit.register(self.stop)
        count = len(self._recipe.ports)
        self.port = ports.reserve(count, self._resources)
        self.url = self._recipe.url.format(address=f"{ports.HOST}:{self.port}")
        self._specs = [*self._recipe.containers(range(self.port, self.port + count), self.options.settings)]
        self._start_reaper()
        with self._engine():
            for spec in self._specs:
                self._run(spec)
                self._wait_until_healthy(spec)
            self._wait_for_answer()

    def kill(self) -> None:
        with self._engine():
            for container in self._main("running", "paused"):
                container.kill()
                container.wait()

    def restart(self) -> None:
        if not self.containers:
            raise Closed("this server was stopped and its data is gone. Start a new one")
        self.thaw()
        with self._engine():
            for container in self._main("running"):
                container.stop(timeout=SHUTDOWN_TIMEOUT)
                if container.wait()["StatusCode"] == KILLED:
                    raise Unavailable(
                        f"{self.image} still ran {SHUTDOWN_TIMEOUT} s after SIGTERM, and was killed. "
                        "Call restart() again to start it"
                    )
            for spec in self._specs:
                if spec.main:
                    self.containers[spec.name].start()
                    self._wait_until_healthy(spec)
            self._wait_for_answer()

    def freeze(self) -> None:
        with self._engine():
            for container in self._main("running"):
                container.pause()

    def thaw(self) -> None:
        with self._engine():
            for container in self._main("paused"):
                container.unpause()

    def memory(self) -> int:
        with self._engine():
            stats = [each.stats(stream=False)["memory_stats"] for each in self.containers.values()]
        # The first name is cgroup v2's, and the second v1's.
        return sum(each.get("stats", {}).get(name, 0) for each in stats for name in ("anon", "total_rss"))

    def stop(self) -> None:
        if os.getpid() != self._owner:  # a forked child must leave its parent's containers alone
            return
        atexit.unregister(self.stop)
        self.containers.clear()
        with self._engine():
            self._resources.close()

    def _start_reaper(self) -> None:
        command = [sys.executable, "-m", "unimq.testing.reaper", str(self._owner), f"{LABEL}={self._id}"]
        reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
        self._resources.enter_context(reaper)
        self._resources.callback(reaper.kill)

    def _run(self, spec: Container) -> None:
        options: dict[str, Any] = {"entrypoint": spec.entry_point, "user": spec.user}
        if spec.network_of:
            options["network_mode"] = f"container:{self.containers[spec.network_of].id}"
        container = DockerContainer(self.image, labels={LABEL: self._id}, **options)
        self._resources.callback(_remove, container)
        container.with_command(list(spec.command))
        # Not with_bind_ports, which takes no address and would publish on every interface.
        bindings: dict[str, Any] = {str(inner): (ports.HOST, outer) for outer, inner in spec.ports.items()}
        container.ports.update(bindings)
        for path, text in spec.files.items():
            container.with_copy_into_container(text.encode(), path)
        self.containers[spec.name] = container.start().get_wrapped_container()
        self.launched_at = self.launched_at or steady_time()

    def _main(self, *statuses: str) -> list[Any]:
        main = [self.containers[spec.name] for spec in self._specs if spec.main and self.containers]
        return [container for container in main if _status(container) in statuses]

    def _wait_until_healthy(self, spec: Container) -> None:
        """Asked from the inside, because the engine's proxy accepts connections before the server does."""

        def check() -> None:
            with suppress(APIError):  # it has just ended, which the next round reports
                status, output = self.containers[spec.name].exec_run(list(spec.health))
                if status == 0:
                    return
                if re.search(rb"executable file .*not found", output):
                    raise ConfigError(
                        f"the image {self.image} has no {spec.health[0]}, which its health check needs. "
                        f"Use one that is laid out like {self._recipe.image}"
                    )
            raise Unavailable(f"{spec.name} does not listen")

        self._wait_until(check, despite=Unavailable)

    def _wait_for_answer(self) -> None:
        self._wait_until(lambda: self._recipe.ping(self.url), despite=Error)

    def _wait_until(self, check: Callable[[], None], despite: type[Error]) -> None:
        deadline = steady_time() + START_TIMEOUT
        while True:
            for name, container in self.containers.items():
                if _status(container) == "exited":
                    status = container.attrs["State"]["ExitCode"]
                    raise self._failure(f"{name} ended with status {status}", name)
            try:
                return check()
            except despite as error:
                if steady_time() > deadline:
                    summary = f"the server was not ready after {START_TIMEOUT} s: {error}"
                    raise self._failure(summary, *self.containers) from None
            time.sleep(0.2)

    def _failure(self, summary: str, *names: str) -> Unavailable:
        logs = (log_tail(f"{name}'s log", self.containers[name].logs()) for name in names)
        return Unavailable(f"{summary}. " + "\n".join(logs))

    @contextmanager
    def _engine(self) -> Iterator[None]:
        try:
            yield
        except (DockerException, OSError) as error:
            raise Unavailable(
                f"Docker failed with the image {self.image}: {error}. "
                "Check the engine and the image's name, or set UNIMQ_RUNTIME=local"
            ) from None


def _status(container: Any) -> str:
    container.reload()
    return str(container.status)


def _remove(container: DockerContainer) -> None:
    with suppress(NotFound):
        container.stop()
