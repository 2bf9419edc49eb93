"""The plugin, as a project that has installed unimq meets it."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import unimq
from unimq.testing import Inbox, eventually, start
from unimq.testing.cleanup import cleaning_up
from unimq.testing.inbox import watching_handlers
from unimq_memory.broker import brokers
from unimq_memory.connection import MemoryConnection
from unimq_pytest.targets import isolate

# A broker outside the test's process as far as the plugin can tell, which notes each start and stop.
NOTED_ADAPTER = """
from unimq.adapter import Adapter
from unimq_memory.server import MemoryServer

def note(event):
    with open("events", "a") as file:
        print(event, file=file)

class Noted(MemoryServer):
    in_process = False

    def start(self):
        note("start")

    def stop(self):
        note("stop")

class Broken(Noted):
    def start(self):
        note("start")
        raise OSError("no room")

common = dict(connection="unimq_memory.connection:MemoryConnection", requirement="unimq")
noted = Adapter(schemes={"noted": 1}, tls_schemes={"noteds": 2}, server="noted:Noted", **common)
broken = Adapter(schemes={"broken": 1}, server="noted:Broken", **common)
"""
SAME_NAMES = """
import pytest, unimq
from unimq.testing import Inbox

@pytest.mark.parametrize("n", range(6))
def test_it(mq, n):
    inbox = Inbox()
    unimq.connect().queue("jobs").consume(inbox)
    queue = mq.queue("jobs")
    queue.publish_many([unimq.Outgoing(n, id="same")] * 2 + ["end"])
    inbox.wait_for("end")
    assert inbox.texts == [str(n), "end"]
"""


@pytest.fixture
def project(python, tmp_path):
    """Runs pytest on one test module. Returns the exit status and the output."""
    (metadata := tmp_path / "noted-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: noted\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[unimq.adapters]\nnoted=noted:noted\nbroken=noted:broken\n")
    (tmp_path / "noted.py").write_text(NOTED_ADAPTER)

    def project(code, *options, **variables):
        (tmp_path / "test_project.py").write_text(code)
        done = python("-m", "pytest", "-v", *options, PYTHONPATH=str(tmp_path), **variables)
        return done.returncode, done.stdout + done.stderr

    return project


def test_replicated_run_gets_several_hosts_and_leaves_the_memory_broker_as_it_is(project):
    code = """
def test_it(mq, unimq_url, unimq_dedup_url, unimq_target):
    real = unimq_target.broker != "memory"
    assert ("," in unimq_url, unimq_dedup_url.startswith("redis+sentinel://")) == (real, real)
    mq.queue("jobs").publish("x")
    assert mq.queue("jobs").receive(timeout=30)[0].text == "x"
"""
    status, output = project(code, "--unimq-replicated", "--unimq-broker=activemq", "--unimq-broker=memory")
    assert status == 0 and "2 passed" in output, output


def labels(output):
    return re.findall(r"<Function test_it\[(.*)\]>", output)


@pytest.mark.parametrize("options", [[], ["-n1"]])
def test_project_that_does_not_use_it_imports_nothing_of_unimq(project, options):
    code = """
import sys

def test_it():
    assert [name for name in sys.modules if name.startswith("unimq")] == ["unimq_pytest"]
"""
    status, output = project(code, *options)
    assert status == 0, output
    assert "unimq contract" not in output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "memory"),
        ("--unimq-broker=all", "activemq broken memory noted rabbitmq rocketmq"),
        ("-ounimq_brokers=noted -ounimq_urls=memory://a", "noted memory-url"),
        ("-ounimq_brokers=all --unimq-url=memory://a --unimq-url=memory://b", "memory-url memory-url2"),
        ("--unimq-broker=noted --unimq-broker=memory --unimq-broker=noted", "noted memory"),
    ],
)
def test_options_choose_the_brokers(project, options, expected):
    _, output = project("def test_it(mq): pass", "--collect-only", *options.split())
    assert labels(output) == expected.split()


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        (
            "--unimq-broker=rabbit",
            "unknown broker 'rabbit'. Give a URL as --unimq-url, or one of: all, activemq",
        ),
        ("--unimq-broker=memory://u:hunter2@a", "unknown broker. Give a URL as --unimq-url"),
        ("--unimq-url=memory://u:hunter2@a?colour=red", "unknown URL option 'colour'"),
        ("--unimq-url=memory://a?prefix=too-long", "keep that to 7 characters"),
    ],
)
def test_mistaken_option_is_a_usage_error(project, option, complaint):
    status, output = project("def test_it(mq): pass", option)
    assert status == pytest.ExitCode.USAGE_ERROR
    assert complaint in output
    assert "hunter2" not in output


def test_default_needs_no_server_and_ignores_the_environment(project):
    status, output = project(SAME_NAMES, UNIMQ_URL="wrong://", UNIMQ_DEDUP_URL="wrong://", PATH="")
    assert (status, "6 passed" in output) == (0, True), output


@pytest.mark.parametrize("options", [[], ["-n2"]])
def test_one_server_serves_the_run_and_equal_names_stay_apart(project, tmp_path, options):
    code = SAME_NAMES + "    assert unimq_dedup_url.startswith('redis://')"
    status, output = project(
        code.replace("mq, n", "mq, n, unimq_dedup_url"), "--unimq-broker=noted", *options
    )
    assert (status, "6 passed" in output) == (0, True), output
    assert (tmp_path / "events").read_text() == "start\nstop\n"


def test_no_server_starts_until_a_test_needs_it(project, tmp_path):
    status, _ = project("def test_it(mq): pass\ndef test_plain(): pass", "--unimq-broker=noted", "-kplain")
    assert status == 0
    assert not (tmp_path / "events").exists()


def test_server_that_cannot_start_is_tried_once_and_fails_each_test(project, tmp_path):
    _, output = project(SAME_NAMES, "--unimq-broker=broken", "-n2")
    assert "6 errors" in output
    assert "cannot start broken: OSError: no room" in output
    assert (tmp_path / "events").read_text().count("start") == 1


def test_users_own_broker_is_left_as_it_was_found(project, tmp_path):
    code = """
import threading, unimq
from unimq_memory.broker import brokers

theirs = unimq.connect("memory://own?prefix=ci.")
theirs.queue("jobs").publish("theirs")
before = set(brokers["own"].queues), set(threading.enumerate())

def test_leaves_things_running(mq):
    assert mq.queue("jobs").depth() == 0
    assert "'ci." in repr(mq.queue("jobs"))
    unimq.connect().topic("news").group("g", ordered=True).consume(print)
    theirs.queue("made-meanwhile")

def test_afterwards():
    assert {path for path, _ in set(brokers["own"].queues) ^ before[0]} == {"ci.made-meanwhile"}
    assert set(threading.enumerate()) <= before[1]
    assert theirs.queue("jobs").depth() == 1
"""
    status, output = project(
        code, "--unimq-url=noted://own?prefix=ci.", "--unimq-dedup-url=memory://d", PATH=""
    )
    assert status == 0, output
    assert not (tmp_path / "events").exists()


def test_where_nothing_can_be_deleted_it_is_emptied(monkeypatch):
    def refuse(self, address):
        raise unimq.Unsupported("purge it")

    monkeypatch.setattr(MemoryConnection, "delete", refuse)
    with start("memory") as server:
        url, prefix = isolate(server.url)
        with cleaning_up(url, lambda name: name.startswith(prefix)):
            topic = unimq.connect(url, dedup="").topic("news")
            group = topic.group("g")
            topic.publish_many(["dead", "waiting"])
            group.receive()[0].reject("no")
            eventually(group.dead_letters.depth)
        assert [len(queue.ready) for queue in brokers[urlsplit(url).hostname].queues.values()] == [0, 0]


def test_report_of_a_failure_holds_no_password(project):
    code = "def test_it(unimq_url):\n    print(unimq_url)\n    assert False"
    _, output = project(code, "--unimq-url=memory://user:hunter2@a", "--showlocals")
    assert "memory://user:***@a" in output
    assert "hunter2" not in output


def test_failed_wait_shows_what_arrived_and_every_handlers_exception():
    def applications_own(message):
        raise LookupError("no such user")

    with start("memory") as server, unimq.connect(server.url, dedup="") as mq, watching_handlers():
        inbox, never = Inbox(lambda message: 1 / message.json()), unimq.Retry(times=0)
        for name, handler in [("wrapped", inbox), ("own", applications_own)]:
            mq.queue(name).consume(handler, retry=never)
            mq.queue(name).publish_many([777, 0])
            eventually(mq.queue(name).dead_letters.depth)
        for wait in (lambda: inbox.wait(2, timeout=0), lambda: eventually(list, timeout=0)):
            with pytest.raises(
                AssertionError, match=r"(?s)ZeroDivisionError.*in applications_own.*no such user"
            ):
                wait()
        with pytest.raises(AssertionError, match="b'777'"):
            inbox.wait_for("other", timeout=0)


def test_fixture_shows_the_exception_of_the_applications_handler(project):
    code = """
from unimq.testing import Inbox, eventually

def test_it(mq, caplog):
    mq.queue("jobs").consume(lambda message: {}["absent"])
    mq.queue("jobs").publish("x")
    eventually(lambda: caplog.records)
    Inbox().wait(timeout=0)
"""
    assert re.search(r"^E +KeyError: 'absent'", project(code)[1], re.MULTILINE)


def test_examples_in_the_docs_pass(project):
    page = (Path(__file__).parent.parent / "docs/pytest.md").read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))
    status, output = project(code)
    assert (status, f"{code.count('def test_')} passed" in output) == (0, True), output


CONTRACT = ("", "--pyargs", "unimq_contract")


def test_suite_says_what_it_did_not_run_on_a_users_url_and_why(project):
    hosts = ["noted://127.0.0.1:1,b:1", "noteds://127.0.0.1:1", "noted://a:1", "memory://a"]
    selection = "after_a_cut or health_says or confirmed_just_before or (each_group_gets and not asyncio)"
    status, output = project(*CONTRACT, "-n2", "-k", selection, *(f"--unimq-url={url}" for url in hosts))
    assert (status, "= 4 passed in" in output) == (0, True), output
    for reason in ("TLS", "on 127.0.0.1", "over a socket", "never kills or restarts"):
        assert re.search(rf"^\(\d\) .*{reason}", output, re.MULTILINE)
    assert "noted-url: 1 pass, 3 not run" in output


def test_suite_cleans_up_a_users_broker(project, tmp_path):
    check = """
from unimq_memory.broker import brokers

def pytest_unconfigure():
    print("left", brokers["a"].queues)
"""
    (tmp_path / "check.py").write_text(check)
    selection = "killed_consumer or broker_reserves_work or url_prefixes or distinct_names"
    status, output = project(*CONTRACT, "-pcheck", "-k", selection, "--unimq-url=memory://a")
    assert (status, "left {}" in output) == (0, True), output


def test_suite_cleans_up_what_its_child_processes_declare(project):
    """A broker in memory would end with the child."""

    def objects():
        return {*server.ctl("list_queues", "name").split(), *server.ctl("list_exchanges", "name").split()}

    with start("rabbitmq") as server:
        before = objects()
        status, output = project(*CONTRACT, "-k", "after_fork or trace_runs", f"--unimq-url={server.url}")
        assert (status, "4 passed" in output) == (0, True), output
        # All sources share that one.
        assert objects() == before | {"unimq.dropped"}


def test_table_tells_outcomes_apart_and_merges_runs(project, python, tmp_path):
    (tmp_path / "conftest.py").write_text("from unimq_contract.conftest import *")
    code = """
import os, pytest, unimq

def test_works(client): pass

def test_is_refused(client, name, unsupported):
    unsupported(unimq.Unsupported(f"cannot delete {name}"))

@pytest.mark.parametrize("n", [0, 1])
def test_half_works(client, n):
    assert n

def test_ends_its_worker(client):
    os._exit(1)

@pytest.mark.restarts
def test_second_phase(server):
    server.restart()
"""
    project(code, "-n1", "-mnot restarts", "--unimq-results=results.json")
    _, output = project(code, "-mrestarts", "--unimq-results=results.json")
    table = output.partition(" unimq contract ")[2].splitlines()[1:10]
    assert [" ".join(line.split()) for line in table] == [
        "memory PROJECT",
        "FAIL ends its worker",
        "FAIL half works",
        "Unsupported (1) is refused",
        "pass second phase",
        "pass works",
        "",
        "(1) cannot delete NAME",
        "memory: 2 pass, 1 Unsupported, 2 FAIL",
    ]
    script = Path(__file__).parent.parent / "scripts/capabilities"
    assert python(script, "results.json", "page.md").returncode == 0
    assert "| is refused | Unsupported (1) |" in (tmp_path / "page.md").read_text()


@pytest.mark.parametrize(
    ("mark", "options"),
    [("asyncio", []), ("asyncio", ["--asyncio-mode=auto"]), ("anyio", []), ("anyio", ["-pno:asyncio"])],
)
def test_async_test_gets_a_client_on_its_own_loop(project, mark, options):
    code = f"""
import asyncio, pytest, unimq
from unimq.testing import Inbox

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.mark.{mark}
async def test_it(aio_mq):
    async def handler(message):
        assert asyncio.get_running_loop() is loop
        if message.text == "bad":
            raise unimq.Reject

    loop, inbox, queue = asyncio.get_running_loop(), Inbox(handler), aio_mq.queue("jobs")
    await queue.consume(inbox)
    await queue.publish_many([unimq.Outgoing("good", id="same")] * 2 + ["bad", "end"])
    await asyncio.to_thread(inbox.wait_for, "end")
    assert (inbox.texts, len(inbox.failures)) == (["good", "end"], 1)
"""
    status, output = project(code, "--unimq-broker=memory", "--unimq-url=memory://a", *options)
    assert (status, "2 passed" in output) == (0, True), output


def test_async_fixture_names_what_it_needs(project):
    status, output = project("def test_it(aio_mq): pass", "-pno:asyncio")
    assert (status, "install pytest-asyncio" in output) == (1, True), output
