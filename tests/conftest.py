import os
import subprocess
import sys

import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")

# Sends SIGTERM at the moment that the program starts to listen for it, so nothing has to be timed.
_STOPPER = """
import os, signal

def before_sigterm():
    pass

def _listen(number, handler, install=signal.signal):
    before = install(number, handler)
    if number == signal.SIGTERM and callable(handler):
        before_sigterm()
        os.kill(os.getpid(), signal.SIGTERM)
    return before

signal.signal = _listen
"""


@pytest.fixture(scope="module", autouse=True)
def local_runtime():
    """These tests reach into servers as only the local runtime allows, even where an engine answers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNIMQ_RUNTIME", "local")
        yield


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder, with no UNIMQ_ variable but the runtime and those given."""

    def python(*arguments, stdout=subprocess.PIPE, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("UNIMQ_")}
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=inherited | {"UNIMQ_RUNTIME": "local"} | variables,
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
            timeout=120,
        )

    return python


@pytest.fixture
def run_until_sigterm(python):
    """Runs code whose every `mq.run()` gets a real SIGTERM, after its `before_sigterm()` if it has one."""
    return lambda code, **variables: python("-c", _STOPPER + code, **variables)
