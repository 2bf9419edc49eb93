"""The commands that look at and send messages, run in this process."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import pytest

import unimq
from unimq.cli import app
from unimq.testing import Inbox, eventually
from unimq_memory.broker import brokers
from unimq_memory.connection import MemoryConnection

HOSTILE = "\x1b[2J\x9b[red]x[/red]\u202e\r\n\x7f"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


def cli(*arguments, stdin=b""):
    """Typer's runner would go around the part of the app that turns errors into exit codes."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        app(list(arguments), prog_name="unimq")
    return Result(end.value.code or 0, out.getvalue(), err.getvalue())


def tail(*arguments, publish):
    with patch("unimq.cli.tail.note", lambda _: publish()):
        return cli("tail", *arguments)


def take(source, count):
    with source.consume(inbox := Inbox()):
        return inbox.wait(count)


def bury(source, count):
    def reject(message):
        raise unimq.Reject(f"no {message.id}")

    with source.consume(reject):
        eventually(lambda: source.dead_letters.depth() >= count)


def whole(message):
    return message.id, message.key, message.order_key, message.headers, message.content_type, message.body


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setenv("UNIMQ_URL", url := f"memory://cli-{os.urandom(8).hex()}")
    monkeypatch.delenv("UNIMQ_DEDUP_URL", raising=False)
    with unimq.connect(url) as client:
        yield client


@pytest.fixture
def jobs(memory):
    return memory.queue("jobs")


@pytest.fixture
def dead(jobs):
    jobs.publish_many(
        [unimq.Outgoing(HOSTILE, id=id, key=HOSTILE, headers={HOSTILE: HOSTILE}) for id in "abc"]
    )
    bury(jobs, 3)
    return jobs.dead_letters


def test_tail_piped_into_publish_keeps_messages_whole_and_takes_none(mq):
    topic, copies = mq.topic("events"), mq.queue("events", ordered=True)
    group = topic.group("all")
    sent = [
        unimq.Outgoing(body, id=f"m{n}", key="a.b", order_key="k", headers={"n": n, "注 \x1b": HOSTILE})
        for n, body in enumerate([bytes(range(256)), HOSTILE + "注", {"a": 1}, b""])
    ]
    tailed = tail("events", "--json", "--count", "4", publish=lambda: topic.publish_many(sent))
    assert tailed.code == 0, tailed.err
    published = cli("publish", "--queue", "events", "--json", stdin=tailed.out.encode())
    assert (published.code, published.out) == (0, ""), published.err
    assert list(map(whole, take(copies, 4))) == sorted(map(whole, take(group, 4)))


def test_a_groups_messages_are_counted_and_its_dead_letters_recovered(mq):
    group = mq.topic("signups").group("sms", where="n = 1")
    lines = b"".join(b'{"id": "%s", "body": "hello"}\n' % id for id in (b"a", b"b", b"c"))
    assert cli("publish", "--topic", "signups", "--header", "n=1", "--json", stdin=lines).code == 0
    eventually(lambda: group.depth() == 3)
    [row] = cli("depth", "signups/sms", "--json").rows
    assert (row["depth"], row["bound"]) == (3, "unknown" if group.depth().bound == "at least" else "at most")

    bury(group, 3)
    assert sorted(row["id"] for row in cli("dlq", "list", "signups/sms", "--json").rows) == ["a", "b", "c"]
    [row] = cli("dlq", "show", "signups/sms", "b", "--json").rows
    assert (row["body"], row["reason"], row["headers"]) == ("hello", "rejected", {"n": "1"})
    assert cli("dlq", "replay", "signups/sms", "b", "--json").rows[0]["replayed"] == 1
    assert cli("dlq", "purge", "signups/sms", "--all", "--yes", "--json").rows[0]["purged"] == 2
    assert [message.id for message in take(group, 1)] == ["b"]


def test_a_mistyped_address_is_an_error_and_stays_one(mq):
    mq.queue("jobs")
    mq.topic("signups").group("sms")
    for arguments in (
        ["publish", "--queue", "jbos", "hello"],
        ["publish", "--queue", "jbos", "--delay", "5", "hello"],
        ["publish", "--queue", "jbos"],
        ["publish", "--topic", "singups", "hello"],
        ["dlq", "list", "jbos"],
        ["dlq", "replay", "signups/smss", "--all"],
        ["depth", "signups/smss"],
        ["depth", "jbos"],
    ):
        result = cli(*arguments, stdin=b"hello\n")
        assert (result.code, result.out) == (2, ""), arguments
        assert result.err.startswith("unimq: cannot find ")


def test_the_demo_runs_on_a_url(unimq_url, unimq_env):
    rows = cli("demo", unimq_url, "--json").rows
    assert [row["ok"] for row in rows] == [True] * 8


def test_an_argument_is_sent_with_its_options(jobs):
    options = ["--key", "a.b", "--header", "x=1=2", "--header", "y=", "--id", "7", "--order-key", "k"]
    assert cli("publish", "--queue", "jobs", "注", *options).err.endswith("with the ID 7\n")
    [message] = take(jobs, 1)
    assert whole(message) == (
        "7",
        "a.b",
        "k",
        {"x": "1=2", "y": ""},
        "text/plain; charset=utf-8",
        "注".encode(),
    )


def test_delay_holds_a_message_back_and_ttl_expires_it(jobs):
    assert cli("publish", "--queue", "jobs", "--delay", "1000", "late").code == 0
    assert jobs.depth() == 0
    assert cli("publish", "--queue", "jobs", "--delay", "1000", "--ttl", "0.01", "gone").code == 0
    with jobs.consume(Inbox()):
        eventually(jobs.dead_letters.depth)
    assert [(letter.text, letter.reason) for letter in jobs.dead_letters.peek()] == [("gone", "expired")]


def test_a_queue_is_created_only_on_request(memory):
    assert "--create" in cli("publish", "--queue", "new", "x").err
    assert not brokers[os.environ["UNIMQ_URL"].removeprefix("memory://")].queues
    assert cli("publish", "--queue", "new", "--create", "--ordered", "x").code == 0
    assert memory.queue("new", ordered=True).depth() == 1


@pytest.mark.parametrize(
    "data",
    ["a \n注\n", "a \n注", "\ufeffa \r\n注\r\n", "a \r注\r", "\n\na \n \t\n注\n\n", "\ufeffa \n\ufeff注\n"],
    ids=ascii,
)
def test_lines_are_the_same_however_they_were_saved(jobs, tmp_path, data):
    (file := tmp_path / "lines.txt").write_bytes(data.encode())
    assert cli("publish", "--queue", "jobs", "--file", str(file)).code == 0
    assert cli("publish", "--queue", "jobs", stdin=data.encode()).code == 0
    assert [message.text for message in jobs.receive(int(jobs.depth()))] == ["a ", "注"] * 2


def test_a_lines_own_fields_come_before_the_options(jobs):
    lines = b'{"body": {"a": 1}, "key": "own", "headers": {"x": 2}}\n{"body": "text"}\n'
    cli(
        "publish",
        "--queue",
        "jobs",
        "--json",
        "--key",
        "k",
        "--header",
        "x=1",
        "--header",
        "y=1",
        stdin=lines,
    )
    assert [(message.body, message.key, message.headers) for message in take(jobs, 2)] == [
        (b'{"a":1}', "own", {"x": "2", "y": "1"}),
        (b"text", "k", {"x": "1", "y": "1"}),
    ]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"{", "not JSON at column 2"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"user": 7}', "Without --json"),
        (b'{"body": "", "header": {}}', "unknown field 'header'"),
        (b'{"body": "", "headers": []}', "headers must be an object"),
        (b'{"body": "", "id": 7}', "id must be text"),
        (b'{"body": "", "content_type": "\\ud800"}', "content_type"),
        (b'{"body_base64": "!"}', "not Base64"),
        (b'{"body": "caf\xe9"}', "not UTF-8"),
        ('{"body": ""}'.encode("utf-16-le"), "not UTF-8"),
        (b'{"body": "%s"}' % (b"x" * 4_000_001), "the limit is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_with_how_many_were_sent(jobs, line, problem):
    good = b'{"body": "fine"}\n'
    result = cli("publish", "--queue", "jobs", "--json", stdin=good + b"\n" + good + line + b"\n" + good)
    assert (result.code, jobs.depth()) == (1, 2)
    assert result.err.startswith("unimq: line 4: ")
    assert result.err.endswith(". Sent: 2 messages\n")
    assert problem in result.err


def test_a_line_that_the_broker_refuses_is_named_and_not_counted(jobs, monkeypatch):
    def send(self, address, records, send=MemoryConnection.send):
        send(self, address, [record for record in records if record.body != b"b"])
        return {n: unimq.Refused("full") for n, record in enumerate(records) if record.body == b"b"}

    monkeypatch.setattr(MemoryConnection, "send", send)
    result = cli("publish", "--queue", "jobs", stdin=b"a\nb\nc\n")
    assert result.code == 1
    assert result.err.startswith(f"unimq: line 2: full. Sent: {jobs.depth()} message")


def test_tail_applies_every_filter(memory):
    def publish():
        for key, x, n in [("b", 1, 9), ("a.b", 2, 9), ("a.b", 1, 1), ("a.b", 1, 9)]:
            memory.topic("t").publish("x", key=key, headers={"x": x, "n": n})

    filters = ["--key", "a.*", "--header", "x=1", "--where", "n > 5"]
    [row] = tail("t", "--json", "--count", "1", *filters, publish=publish).rows
    assert (row["key"], row["headers"]) == ("a.b", {"x": "1", "n": "9"})


def test_message_text_is_shown_and_never_obeyed(memory, dead):
    topic = memory.topic("t")
    for result, lines in [
        (tail("t", "--count", "1", publish=lambda: topic.publish(HOSTILE, id=HOSTILE, key=HOSTILE)), 1),
        (cli("dlq", "list", "jobs"), 3),
        (cli("dlq", "list", "jobs", "--json"), 3),
        (cli("dlq", "show", "jobs", "a"), 10),
    ]:
        assert result.out.count("\n") == lines
        assert result.out.replace("\n", "").isprintable()
        assert "[red]x[/red]" in result.out


def test_depth_says_how_far_it_can_be_trusted(memory, jobs, monkeypatch):
    memory.topic("t").group("g", keys=["none"])
    for target in (jobs, memory.topic("t")):
        target.publish("x")
    assert cli("depth", "jobs", "t/g").out == "jobs  1\nt/g   at most 1\n"
    assert cli("depth", "t/g", "--dead").out == "t/g  0\n"
    monkeypatch.setattr(MemoryConnection, "count", lambda *_: unimq.Depth(5, "at least"))
    assert cli("depth", "jobs", "t/g").out.startswith("jobs  at least 5\nt/g   about 5 (")


@pytest.mark.parametrize(
    ("answer", "code", "left"), [(b"", 1, 3), (b"\n", 1, 3), (b"n\n", 1, 3), (b"Y\n", 0, 0)]
)
def test_purging_asks_first(dead, answer, code, left):
    result = cli("dlq", "purge", "jobs", "--all", stdin=answer)
    assert (result.code, dead.depth()) == (code, left)
    assert result.err.startswith("Purge all the dead letters of jobs (it has 3)? [y/N]")


@pytest.mark.parametrize(("command", "left"), [("show", "abc"), ("replay", "bc"), ("purge --yes", "bc")])
def test_an_unknown_id_fails_the_command_and_the_known_one_is_dealt_with(dead, command, left):
    result = cli("dlq", *command.split(), "jobs", "a", "z")
    assert result.code == 1
    assert result.out
    assert "".join(letter.id for letter in dead.peek()) == left


def test_show_looks_past_what_list_shows(jobs):
    ids = jobs.publish_many(map(str, range(101)))
    bury(jobs, 101)
    listed = cli("dlq", "list", "jobs", "--json")
    assert (len(listed.rows), "--limit" in listed.err) == (100, True)
    assert [row["body"] for row in cli("dlq", "show", "jobs", ids[-1], "--json").rows] == ["100"]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("publish x", "either --queue NAME or --topic NAME"),
        ("publish --queue jobs --topic jobs x", "either --queue NAME or --topic NAME"),
        ("publish --topic t/g x", "bad topic name"),
        ("publish --queue jobs --ordered x", "--create"),
        ("publish --queue jobs --id 1", "--id needs BODY"),
        ("publish --queue jobs --file x x", "either BODY or --file"),
        ("publish --queue jobs --file missing.txt", "cannot read --file"),
        ("publish --queue jobs --header x x", "NAME=VALUE"),
        ("publish --queue jobs --delay nan", "delay must be"),
        ("tail t --where =", "where"),
        ("tail memory://me:hunter2@x", "wrong place"),
        ("depth jobs --url memory://me:hunter2/@x", "malformed URL"),
        ("depth jobs --url=", "give --url"),
        ("dlq purge jobs --yes", "either message IDs or --all"),
        ("dlq replay jobs a --all", "either message IDs or --all"),
        ("up memory", "inside one process"),
        ("up kafka", "unknown server 'kafka'"),
    ],
)
def test_bad_usage_gets_one_line_and_changes_nothing(jobs, dead, arguments, problem):
    result = cli(*arguments.split(), stdin=b"x\n")
    [line] = result.err.splitlines()
    assert (result.code, result.out, jobs.depth(), dead.depth()) == (2, "", 0, 3)
    assert problem in line
    assert "hunter2" not in line
