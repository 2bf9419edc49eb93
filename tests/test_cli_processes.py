"""What only a real process shows: signals, workers and pipes."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

import unimq
from unimq.cli.up import variables
from unimq.testing import eventually

# Each handler lasts until its client begins to close, so a stop always meets a running one.
APP = """
import asyncio, os, signal, threading, unimq, weakref
from unimq.testing import eventually

def say(text):
    os.write(1, f"{text} {os.getpid()}\\n".encode())

def setup(mq):
    def handle(message):
        say("handling")
        eventually(lambda: mq._engines.closed, timeout=120)
        say("handled")
    mq.queue("jobs").publish("x")
    mq.queue("jobs").consume(handle)

async def setup_async(mq):
    async def handle(message):
        say("handling")
        await asyncio.to_thread(eventually, lambda: mq._state.closing, timeout=120)
        say("handled")
    await mq.queue("jobs").publish("x")
    await mq.queue("jobs").consume(handle)

def broken(mq):
    raise KeyError("db://me:hunter2@db")

def crashes_once(mq):
    if not os.path.exists("crashed"):
        open("crashed", "w").close()
        os._exit(1)

def loud(mq):
    mq.queue("jobs").publish("\\x1b[2J")
    mq.queue("jobs").consume(lambda message: exec("raise ValueError(message.text)"))

def signalled_in_a_finalizer(mq):
    weakref.finalize(set(), int, "a finalizer's own error")
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
    threading.Event().wait()

wrapped = lambda mq: setup_async(mq)
"""


@pytest.fixture
def spawn(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("UNIMQ_")}

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def spawn(*arguments):
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "unimq.cli", *arguments],
            env=inherited | {"UNIMQ_RUNTIME": "local", "UNIMQ_URL": "memory://cli"},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        stack.enter_context(process)
        stack.callback(end, process)
        return process

    with ExitStack() as stack:
        yield spawn


def pids(stream, word, count):
    """From the next `count` lines that start with the word."""
    found = (int(re.findall(r"\d+", line)[-1]) for line in stream if line.startswith(word))
    return {next(found) for _ in range(count)}


def wait_for_run(process, count):
    pids(process.stderr, "Running", count)
    return pids(process.stdout, "handling", count)


@pytest.mark.parametrize(("setup", "number"), [("setup", signal.SIGTERM), ("setup_async", signal.SIGINT)])
def test_run_lets_a_handler_finish_after_a_signal(spawn, setup, number):
    process = spawn("run", f"app:{setup}")
    wait_for_run(process, 1)
    process.send_signal(number)
    assert (process.stdout.read(), process.stderr.read()) == (f"handled {process.pid}\n", "")
    assert process.wait() == 0


def test_signal_that_lands_in_a_finalizer_still_stops_a_command(spawn):
    process = spawn("run", "app:signalled_in_a_finalizer")
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 0
    assert "a finalizer's own error" in errors and "KeyboardInterrupt" not in errors


@pytest.mark.parametrize(("setup", "kill"), [("setup", os.killpg), ("setup_async", os.kill)])
def test_a_dead_worker_is_replaced_and_a_signal_lets_all_finish(spawn, setup, kill):
    process = spawn("run", f"app:{setup}", "--workers", "2")
    victim, survivor = wait_for_run(process, 2)
    os.kill(victim, signal.SIGKILL)
    [newcomer] = wait_for_run(process, 1)
    kill(process.pid, signal.SIGTERM)
    assert pids(process.stdout, "handled", 2) == {survivor, newcomer}
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_a_crash_during_setup_is_survived_and_no_worker_outlives_the_supervisor(spawn):
    process = spawn("run", "app:crashes_once", "--workers", "1")
    assert "exit code 1" in process.stderr.readline()
    [worker] = pids(process.stderr, "Running", 1)
    process.kill()
    # The pipe ends when its last writer does.
    assert process.stderr.read() == ""
    with suppress(psutil.NoSuchProcess):
        eventually(lambda: psutil.Process(worker).status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(
    ("arguments", "code", "problem"),
    [
        ("app.py", 2, "write MODULE:FUNCTION"),
        ("ap:setup --workers 3", 2, "no module 'ap'"),
        ("app:set_up", 2, "no function 'set_up'"),
        ("app:wrapped", 2, "returned before its body ran"),
        ("app:broken --workers 3", 1, "app.py:25: KeyError: 'db://me:***@db'"),
    ],
)
def test_an_application_that_cannot_start_gets_one_line(spawn, arguments, code, problem):
    process = spawn("run", *arguments.split())
    [line] = process.stderr.readlines()
    assert process.wait() == code
    assert problem in line


def test_a_handlers_error_is_logged_without_terminal_escapes(spawn):
    lines = spawn("run", "app:loud").stderr
    assert next(line for line in lines if line.startswith("ValueError")) == "ValueError: \\x1b[2J\n"


@pytest.mark.parametrize(
    ("arguments", "scheme"),
    [("redis", "redis"), ("--replicated redis", "redis+sentinel"), ("redis=cluster", "redis+cluster")],
)
def test_up_serves_until_ctrl_c(spawn, arguments, scheme):
    process = spawn("up", *arguments.split())
    url = re.fullmatch(r"export UNIMQ_DEDUP_URL=(\S+)\n", process.stdout.readline())[1]
    assert url.startswith(f"{scheme}://")
    unimq.connect("memory://up", dedup=url).close()
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 0
    with pytest.raises(unimq.Unavailable):
        unimq.connect("memory://up", dedup=url)


def test_up_names_a_wrong_form_before_it_starts_anything(python):
    done = python("-m", "unimq.cli", "up", "rabbitmq", "redis=ring")
    assert done.returncode == 2 and "Starting" not in done.stderr
    assert "redis cannot be replicated as 'ring'. It takes True or 'cluster'" in done.stderr


def test_up_gives_each_of_several_brokers_a_variable():
    assert variables({"a": "1"}) == {"UNIMQ_URL": "1"}
    assert variables({"redis": "0", "a": "1", "b": "2"}) == {
        "UNIMQ_URL": "1",
        "UNIMQ_DEDUP_URL": "0",
        "UNIMQ_A_URL": "1",
        "UNIMQ_B_URL": "2",
    }


def test_a_closed_pipe_ends_tail_quietly(python):
    code = """
import unimq, unimq.cli.tail
unimq.cli.tail.note = lambda _: unimq.connect().topic("t").publish("x")
unimq.cli.app(["tail", "t"])
"""
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as pipe:
        result = python("-c", code, stdout=pipe, UNIMQ_URL="memory://cli")
    assert (result.returncode, result.stderr) == (141, "")


def test_help_imports_no_command_and_no_heavy_library(python):
    result = python("-X", "importtime", "-m", "unimq.cli", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert not imported & {"rich", "asyncio", "lark", "pydantic", "opentelemetry", "unimq.testing"}
    assert {name.split(".")[2] for name in imported if name.startswith("unimq.cli.")} == {
        "app",
        "options",
        "output",
    }
