import json
import os
import socket

import pytest

DEMO = ("-m", "unimq.cli", "demo")
REPORT = [
    "alice sent once sms handled",
    "alice sent once email handled",
    "bob sent twice sms handled",
    "bob sent twice email handled",
    "carol fails once sms attempt 1 failed, handled",
    "carol fails once email handled",
    "dave always fails sms attempt 1 failed, attempt 2 failed, attempt 3 failed, "
    "dead letter (failed: GatewayDown: no signal)",
    "dave always fails email handled",
]
NO_EXTRAS = "import sys; sys.modules.update(dict.fromkeys(['pika', 'stomp', 'lz4', 'zstandard', 'redis']))"


@pytest.fixture
def demo_after(python):
    """Runs the command in a process that some code has first tampered with."""
    return lambda code, *arguments: python(
        "-c", f"{code}\nfrom unimq.cli import app\napp()", "demo", *arguments
    )


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_with_no_argument_it_runs_in_memory_whatever_the_environment_says(python):
    result = python(*DEMO, UNIMQ_URL="wrong", UNIMQ_DEDUP_URL="wrong")
    assert (result.returncode, lines(result.stdout)) == (0, REPORT)
    assert len(lines(result.stderr)) == 2, "the staged failures must not be logged"


def test_memory_needs_no_extra(demo_after):
    result = demo_after(NO_EXTRAS)
    assert (result.returncode, lines(result.stdout)) == (0, REPORT)


def test_json_is_one_object_a_line(python):
    rows = [json.loads(line) for line in python(*DEMO, "--json").stdout.splitlines()]
    assert ["{message} {case} {group} {observed}".format(**row) for row in rows] == REPORT
    assert all(row["ok"] for row in rows)


def test_on_a_url_it_removes_its_groups_and_leaves_the_users_alone(demo_after):
    code = """
import atexit, unimq
from unimq_memory.broker import brokers
mine = unimq.connect("memory://mine").topic("signups")
mine.group("sms")
mine.publish("keep")
queues = brokers["mine"].queues
atexit.register(lambda: print({name: len(queue.ready) for name, queue in queues.items()}))
"""
    result = demo_after(code, "memory://mine")
    left = "{('signups/sms', False): 1, ('signups/sms', True): 0}"
    assert (result.returncode, lines(result.stdout)) == (0, [*REPORT, left])


def test_on_a_url_it_uses_the_dedup_store_of_the_environment(python, closed_port):
    result = python(*DEMO, "memory://mine", UNIMQ_DEDUP_URL=f"redis://:hunter2@127.0.0.1:{closed_port}")
    assert result.returncode == 1
    assert "no answer from Redis" in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("fault", "wrong"),
    [
        (
            "import os, unimq._engine.claims as claims; claims.key_for = lambda *_, **__: os.urandom(16)",
            "bob sent twice email handled, handled WRONG",
        ),
        (
            "import unimq._engine.settlement as s; s.decide = lambda *_: s.GiveUp('failed', 'early')",
            "carol fails once sms attempt 1 failed, dead letter (failed: early) WRONG",
        ),
        (
            "import unimq, unimq.cli.story as s; s.PATIENCE = 0.1; unimq.Topic.publish = lambda *_, **__: ''",
            "alice sent once sms unseen WRONG",
        ),
    ],
    ids=["no dedup", "no retry", "lost"],
)
def test_a_wrong_outcome_is_shown_and_fails_the_command(demo_after, fault, wrong):
    result = demo_after(fault)
    assert result.returncode == 1
    assert any(line.startswith(wrong) for line in lines(result.stdout)), result.stdout
    assert result.stderr.endswith("outcomes are wrong\n")


@pytest.mark.parametrize(
    ("arguments", "code", "problem"),
    [
        (["kafka"], 2, "unknown broker 'kafka'. Give a URL, or one of: activemq, memory"),
        ([""], 2, "unknown broker ''"),
        (["kafka://me:hunter2@HOST"], 2, "unknown URL scheme 'kafka'"),
        (["me:hunter2@HOST"], 2, "malformed URL"),
        (["amqp://me:hunter2/@HOST"], 2, "malformed URL"),
        (["memory://x?\x1b[2J=1"], 2, "URL"),
        (["memory", "amqp://me: hunter2@HOST"], 2, "unexpected extra argument"),
        (["--url=amqp://me:hunter2@HOST"], 2, "--url"),
        (["amqp://me:hunter2@HOST"], 1, "cannot reach amqp://127.0.0.1"),
    ],
)
def test_a_bad_argument_gets_one_line_with_no_password(python, closed_port, arguments, code, problem):
    result = python(*DEMO, *(text.replace("HOST", f"127.0.0.1:{closed_port}") for text in arguments))
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (code, "")
    assert problem in line
    assert "hunter2" not in line
    assert line.isprintable()


@pytest.mark.parametrize("missing", ["pika", "redis"])
def test_a_missing_extra_is_named_before_any_server_starts(demo_after, missing):
    code = f"import sys, unimq.testing; sys.modules[{missing!r}] = None; unimq.testing.start = None"
    result = demo_after(code, "rabbitmq")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2
    assert line.endswith("pip install 'unimq[rabbitmq]' 'unimq[redis]'")


def test_a_closed_pipe_ends_it_quietly(python):
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as pipe:
        result = python(*DEMO, stdout=pipe)
    assert [line.split()[0] for line in lines(result.stderr)] == ["Publishing"]


def test_help_lists_the_command_without_importing_it(python):
    result = python("-X", "importtime", "-m", "unimq.cli", "--help")
    assert result.returncode == 0
    assert "demo" in result.stdout
    assert "unimq.cli.demo" not in result.stderr
