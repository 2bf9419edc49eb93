"""Servers that start when a test first needs them, and last for the run."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

import pytest

#: A URL, or else why the server did not start.
Outcome = tuple[str, str]


class Servers:
    def __init__(self, replicates: Callable[[str], bool], controller: Any = None) -> None:
        self._replicates = replicates
        #: On a pytest-xdist worker, a channel to the process that runs the servers.
        self._controller = controller
        self._outcomes: dict[str, Outcome] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._stack = ExitStack()

    def url(self, name: str) -> str:
        from unimq.testing.runtime import is_in_process

        if self._controller and name not in self._outcomes and not is_in_process(name):
            self._controller.send(name)
            # An answer may be left over from a test that timed out while it waited.
            while name not in self._outcomes:
                self._outcomes.update([cast("tuple[str, Outcome]", self._controller.receive())])
        url, problem = self.outcome(name)
        if problem:
            pytest.fail(f"cannot start {name}: {problem}", pytrace=False)
        return url

    def outcome(self, name: str) -> Outcome:
        """A failure is remembered too, or every test would wait for the same one."""
        from unimq.testing import start

        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._outcomes:
                try:
                    server = self._stack.enter_context(start(name, replicated=self._replicates(name)))
                    self._outcomes[name] = server.url, ""
                except Exception as error:
                    self._outcomes[name] = "", f"{type(error).__name__}: {error}"
            return self._outcomes[name]

    def close(self) -> None:
        self._stack.close()
