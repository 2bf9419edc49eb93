"""A container that a test can take away."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from docker.errors import DockerException

from unimq import Unavailable
from unimq.testing.recipe import Container
from unimq.testing.server import Node
from unimq.testing.workspace import SHUTDOWN_TIMEOUT

KILLED = 128 + signal.SIGKILL


@contextmanager
def engine_errors(image: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        raise Unavailable(
            f"Docker failed with the image {image}: {error}. "
            "Check the engine and the image's name, or set UNIMQ_RUNTIME=local"
        ) from None


def status_of(container: Any) -> str:
    container.reload()
    return str(container.status)


class DockerNode(Node):
    def __init__(
        self, spec: Container, container: Any, image: str, restart: Callable[["DockerNode"], None]
    ) -> None:
        self.spec = spec
        #: The Docker SDK's object.
        self.container = container
        #: Whether `freeze` has suspended it.
        self.frozen = False
        #: Whether it was told to end, and has not been run again since.
        self.dismissed = False
        self._image = image
        self._restart = restart

    def __repr__(self) -> str:
        return f"<node {self.spec.name}>"

    @property
    def is_running(self) -> bool:
        """False while it is killed or frozen, when it would be no use to ask it anything."""
        return not (self.dismissed or self.frozen)

    def kill(self) -> None:
        with engine_errors(self._image):
            was_there, self.dismissed, self.frozen = self._is("running", "paused"), True, False
            if was_there:
                self.container.kill()
                self.container.wait()

    def restart(self) -> None:
        self._restart(self)

    def terminate(self) -> None:
        self.thaw()
        was_there, self.dismissed = self._is("running"), True
        if was_there:
            self.container.stop(timeout=SHUTDOWN_TIMEOUT)
            if self.container.wait()["StatusCode"] == KILLED:
                raise Unavailable(
                    f"{self._image} still ran {SHUTDOWN_TIMEOUT} s after SIGTERM, and was killed. "
                    "Call restart() again to start it"
                )

    def relaunch(self) -> None:
        self.container.start()
        self.dismissed = False

    def freeze(self) -> None:
        with engine_errors(self._image):
            if self._is("running"):
                self.frozen = True
                self.container.pause()

    def thaw(self) -> None:
        with engine_errors(self._image):
            if self._is("paused"):
                self.container.unpause()
            self.frozen = False

    def run(self, *command: str) -> str:
        with engine_errors(self._image):
            status, output = self.container.exec_run(list(command))
        printed: str = output.decode(errors="replace")
        if status != 0:
            raise Unavailable(f"a question to {self} ended with status {status}: {printed}")
        return printed

    def log(self) -> bytes:
        with engine_errors(self._image):
            self.container.reload()
            began = datetime.fromisoformat(self.container.attrs["State"]["StartedAt"])
            return bytes(self.container.logs(since=began.timestamp()))

    def _is(self, *statuses: str) -> bool:
        return not self.dismissed and status_of(self.container) in statuses
