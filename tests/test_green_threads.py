"""Applications that patch the standard library with gevent or eventlet."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from unimq_pytest import shared_servers

pytestmark = pytest.mark.timeout(120)

GEVENT = "from gevent import monkey; monkey.patch_all()"
EVENTLET = "import warnings; warnings.simplefilter('ignore'); import eventlet; eventlet.monkey_patch()"
# The last message's handler lasts until its client begins to close, so the stop meets a running one.
APP = """
import logging, os, signal, unimq
from unimq.testing import eventually

def say(text):
    os.write(1, f"{text}\\n".encode())

def setup(mq):
    def handle(message):
        if message.attempt == 1:
            raise unimq.Error("once")
        say("handling")
        eventually(lambda: mq._engines.closed, timeout=100)
        say("handled")

    logging.getLogger("unimq").setLevel("ERROR")
    jobs = mq.queue(f"jobs-{os.getpid()}")
    jobs.publish_many([unimq.Outgoing("x", id="same")] * 2)
    jobs.consume(handle, concurrency=2, retry=unimq.Retry(delay=0.05))

def signalled_early(mq):
    def handle(message):
        say("handling")
        signal.raise_signal(signal.SIGTERM)
        eventually(lambda: mq._engines.closed, timeout=100)
        say("handled")

    mq.queue("jobs").publish("x")
    mq.queue("jobs").consume(handle)
    eventually(bool, timeout=100)

if __name__ == "__main__":
    mq = unimq.connect()
    setup(mq)
    mq.run()
"""
RUN = ("-P", "-m", "unimq.cli", "run", "app:setup")


@pytest.fixture
def check_orderly_stop(request, tmp_path):
    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def check(patch, arguments, url="memory://green", workers=1):
        (tmp_path / "app.py").write_text(patch + APP)
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=os.environ
            | {"UNIMQ_URL": url, "UNIMQ_DEDUP_URL": shared_servers(request.config).url("redis")},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        stack.enter_context(process)
        stack.callback(end, process)
        for _ in range(workers):
            assert process.stdout.readline() == "handling\n", process.stderr.read()
        process.terminate()
        assert process.stdout.read() == "handled\n" * workers
        assert [line for line in process.stderr if not line.startswith("Running")] == []
        assert process.wait() == 0

    with ExitStack() as stack:
        yield check


def test_unimq_run_takes_a_module_that_patches_with_gevent(check_orderly_stop, unimq_url):
    check_orderly_stop(GEVENT, RUN, unimq_url)


@pytest.mark.parametrize("patch", [GEVENT, EVENTLET], ids=["gevent", "eventlet"])
class TestEitherLibrary:
    def test_several_workers(self, check_orderly_stop, patch):
        check_orderly_stop(patch, [*RUN, "--workers", "2"], workers=2)

    def test_plain_program(self, check_orderly_stop, patch):
        check_orderly_stop(patch, ["app.py"])

    def test_signal_that_lands_in_a_handler_during_setup(self, python, tmp_path, patch):
        (tmp_path / "app.py").write_text(patch + APP)
        result = python(*RUN[:-1], "app:signalled_early", UNIMQ_URL="memory://green")
        assert (result.returncode, result.stdout) == (0, "handling\nhandled\n"), result.stderr


@pytest.mark.parametrize(
    ("patch", "urls"),
    [
        (GEVENT.replace("()", "(thread=False)"), "'amqp://127.0.0.1:1', dedup=''"),
        (GEVENT.replace("()", "(thread=False, select=False)"), "'memory://a', dedup='redis://127.0.0.1:1'"),
        (EVENTLET.replace("()", "(thread=True)"), "'amqp://127.0.0.1:1', dedup=''"),
    ],
    ids=["gevent without threads", "gevent's sockets alone", "eventlet's threads alone"],
)
def test_patching_by_halves_is_refused(python, patch, urls):
    result = python("-c", f"{patch}; import unimq; unimq.connect({urls})")
    assert "ConfigError" in result.stderr and "none of the three turned off" in result.stderr
