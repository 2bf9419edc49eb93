"""The docker runtime: a recipe's containers, through testcontainers, published on loopback."""

import atexit
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from docker.errors import APIError, DockerException, NotFound
from docker.types import Mount
from testcontainers.core.config import ConnectionMode
from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient

from unimq import Closed, ConfigError, Error, Unavailable
from unimq.port import steady_time
from unimq.record import new_id
from unimq.testing import ports
from unimq.testing.docker_node import DockerNode, engine_errors, status_of
from unimq.testing.recipe import Container, Recipe
from unimq.testing.server import START_TIMEOUT, Options, Server
from unimq.testing.workspace import log_tail

LABEL = "unimq.server"
PROBE_TIMEOUT = 10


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
    #: The first port in `url`.
    port: int
    #: All that it publishes, in the order of the recipe's.
    ports: Sequence[int]

    def __init__(self, options: Options, recipe: Recipe) -> None:
        super().__init__(options)
        self.image = options.image or (recipe.image_of(options.version) if options.version else recipe.image)
        self.fails_over = recipe.fails_over
        self._recipe = recipe
        self._owner = os.getpid()
        self._id = new_id()
        self._resources = ExitStack()
        self._nodes: list[DockerNode] = []
        #: The Docker SDK's object for each container, by its name in the recipe.
        self.containers: dict[str, Any] = {}

    def start(self) -> None:
        atexit.register(self.stop)
        count = len(self._recipe.ports)
        self.port = ports.reserve(count, self._resources)
        self.ports = range(self.port, self.port + count)
        self.url = self._recipe.url_at(self.ports)
        specs = self._recipe.containers(self.ports, self.options.settings)
        self._start_reaper()
        with engine_errors(self.image):
            for spec in specs:
                self._run(spec, is_shared=any(other.data_of == spec.name for other in specs))
                self._wait_until_healthy(spec)
            self._wait_until(self._ping, despite=Error)

    @property
    def nodes(self) -> Sequence[DockerNode]:
        return self._nodes

    def leader(self) -> DockerNode:
        return self._nodes[self._recipe.leader(self)]

    def kill(self) -> None:
        for node in self._nodes:
            node.kill()

    def restart(self) -> None:
        self._restart(self._nodes, self._ping)

    def freeze(self) -> None:
        for node in self._nodes:
            node.freeze()

    def thaw(self) -> None:
        for node in self._nodes:
            node.thaw()

    def memory(self) -> int:
        with engine_errors(self.image), ThreadPoolExecutor() as pool:
            # The engine takes a second or two for each.
            stats = [
                *pool.map(lambda each: each.stats(stream=False)["memory_stats"], self.containers.values())
            ]
        # The first name is cgroup v2's, and the second v1's.
        return sum(each.get("stats", {}).get(name, 0) for each in stats for name in ("anon", "total_rss"))

    def stop(self) -> None:
        if os.getpid() != self._owner:  # a forked child must leave its parent's containers alone
            return
        atexit.unregister(self.stop)
        self.containers.clear()
        for node in self._nodes:
            node.dismissed = True
        with engine_errors(self.image):
            self._resources.close()

    def _start_reaper(self) -> None:
        command = [sys.executable, "-m", "unimq.testing.reaper", str(self._owner), f"{LABEL}={self._id}"]
        reaper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)
        self._resources.enter_context(reaper)
        self._resources.callback(reaper.kill)

    def _run(self, spec: Container, is_shared: bool) -> None:
        options: dict[str, Any] = {"entrypoint": spec.entry_point, "user": spec.user}
        if is_shared:
            # A volume with no name goes with the last container that has it.
            options["mounts"] = [Mount(spec.data, None)]
        if spec.data_of:
            options["volumes_from"] = [self.containers[spec.data_of].id]
        if spec.network_of:
            options["network_mode"] = f"container:{self.containers[spec.network_of].id}"
        container = DockerContainer(self.image, labels={LABEL: self._id}, **options)
        self._resources.callback(_remove, container)
        container.with_command(list(spec.command)).with_envs(**spec.environment)
        # Not with_bind_ports, which takes no address and would publish on every interface.
        bindings: dict[str, Any] = {str(inner): (ports.HOST, outer) for outer, inner in spec.ports.items()}
        container.ports.update(bindings)
        for path, text in spec.files.items():
            container.with_copy_into_container(text.encode(), path)
        self.containers[spec.name] = container.start().get_wrapped_container()
        self.launched_at = self.launched_at or steady_time()
        if spec.main:
            self._nodes.append(DockerNode(spec, self.containers[spec.name], self.image, self._restart_node))

    def _restart_node(self, node: DockerNode) -> None:
        self._restart([node], partial(self._ping_node, self._nodes.index(node)))

    def _restart(self, nodes: Sequence[DockerNode], check: Callable[[], None]) -> None:
        """All at once, since a node may not serve until it has found the others."""
        if not self.containers:
            raise Closed("this server was stopped and its data is gone. Start a new one")
        with engine_errors(self.image):
            with ThreadPoolExecutor(len(nodes)) as pool:
                list(pool.map(DockerNode.terminate, nodes))
            for node in nodes:
                node.relaunch()
            for node in nodes:
                self._wait_until_healthy(node.spec)
            self._wait_until(check, despite=Error)

    def _ping(self) -> None:
        if self._recipe.ping_node:
            for index in range(len(self._nodes)):
                self._recipe.ping_node(self, index)
            self.leader()
        self._recipe.ping(self.url)

    def _ping_node(self, index: int) -> None:
        if self._recipe.ping_node:
            self._recipe.ping_node(self, index)
        else:
            self._recipe.ping(self.url)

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

    def _wait_until(self, check: Callable[[], None], despite: type[Error]) -> None:
        deadline = steady_time() + START_TIMEOUT
        while True:
            dismissed = {node.spec.name for node in self._nodes if node.dismissed}
            for name, container in self.containers.items():
                if name not in dismissed and status_of(container) == "exited":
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


def _remove(container: DockerContainer) -> None:
    with suppress(NotFound):
        container.stop()
