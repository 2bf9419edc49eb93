"""`unimq compare`. No test here looks at how large a figure is."""

import codecs
import json
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unimq
from unimq.cli.compare import _workload
from unimq.compare import accounting, behaviour, results
from unimq.compare.accounting import HEAD, Account, Series
from unimq.compare.behaviour import JOBS
from unimq.compare.latency import at_fixed_rate, percentiles
from unimq.compare.trial import Trial
from unimq.testing import start
from unimq.testing.target import Target
from unimq_memory.broker import brokers
from unimq_memory.connection import MemoryConnection
from unimq_pytest import shared_servers

#: Saved by the first release. It never changes, because every later one must open it.
FORMAT_1 = Path(__file__).parent / "saved/comparison-1.json"
SMALL = ("--quick", "--count=40", "--rounds=1", "--rate=50", "--dedup-url=memory://compare")
WORKLOAD = results.Workload(16, 40, 50, 2, rounds=1, warm_up_rounds=0, latency_seconds=1, prefetch=256)
RATED = [
    "single publish",
    "bulk publish",
    "consume",
    "consume with dedup",
    "fanout to 3 groups",
    "fanout to 3 groups with dedup",
]


@pytest.fixture
def compare(python):
    return lambda *arguments: python("-m", "unimq.cli", "compare", *arguments)


def trial(url, dedup_url="memory://compare"):
    target = Target("mine", "memory", url)
    return Trial(target, WORKLOAD, dedup_url, print).run(contract=False, whole_contract=False)


@given(st.lists(st.integers(0, 9)))
def test_account_counts_what_is_missing_repeated_and_late(numbers):
    series = Series(10, 16)
    account, firsts = Account(series), list(dict.fromkeys(numbers))
    for number in numbers:
        account(SimpleNamespace(body=series.body(number)))
    late = sum(number < max(firsts[: place + 1]) for place, number in enumerate(firsts))
    assert (account.missing, account.duplicated, account.reordered) == (
        10 - len(firsts),
        len(numbers) - len(firsts),
        late,
    )


def test_percentiles_go_by_nearest_rank():
    delays = [number / 1000 for number in range(1000, 0, -1)]
    assert percentiles(delays) == {"p50_ms": 500, "p99_ms": 990, "p99.9_ms": 999}
    assert set(percentiles([0.002]).values()) == {2}


def test_sender_that_falls_behind_still_stamps_the_schedule():
    stamps = []
    at_fixed_rate(
        lambda body: stamps.append(HEAD.unpack_from(body)[2]) or time.sleep(0.01), Series(5, 16), 1000
    )
    assert [stamp - stamps[0] for stamp in stamps] == pytest.approx([0, 0.001, 0.002, 0.003, 0.004], abs=1e-6)


def test_broker_that_loses_and_repeats_is_found_out(monkeypatch):
    def send(self, address, records, send=MemoryConnection.send):
        numbered = [(HEAD.unpack_from(record.body)[1], record) for record in records]
        return send(self, address, [replace(r) for n, r in numbered for _ in range({1: 0, 2: 2}.get(n, 1))])

    monkeypatch.setattr(MemoryConnection, "send", send)
    monkeypatch.setattr(accounting, "PATIENCE", 1)
    result = trial("memory://careless")
    counts = {work: (run.lost, run.duplicated) for work, [run] in result.runs.items()}
    assert counts == dict(zip(RATED, [(1, 1), (1, 1), (1, 1), (1, 0), (3, 3), (3, 0)], strict=True))
    assert not result.sound and not any(run.figures for [run] in result.runs.values())


def test_on_a_users_broker_it_touches_only_its_own_objects_and_removes_them():
    with unimq.connect("memory://theirs", dedup="") as client:
        client.queue("orders").publish("precious")
        assert trial("memory://theirs").sound
        assert set(brokers["theirs"].queues) == {("orders", False), ("orders", True)}
        assert client.queue("orders").depth() == 1


def test_every_kind_of_contender_in_one_report(compare, request, tmp_path):
    """One that fails, one that it starts, and one that is the user's."""
    theirs = shared_servers(request.config).url("rabbitmq")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"amqp://ann:hunter2@127.0.0.1:{closed.getsockname()[1]}"
        done = compare(down, "activemq", theirs, *SMALL, "--json=r.json", "--html=r.html", "--svg=r.svg")
    assert done.returncode == 1, done.stderr
    failed, started, running = results.load(tmp_path / "r.json").brokers
    assert "cannot reach" in failed.failure and f"{failed.name} FAILED" in done.stdout
    assert started.sound and running.sound, done.stdout
    assert list(started.runs) == [*RATED, "latency", "recovery"]
    assert set(started.server) == {"start_s", "idle_mb", "loaded_mb"} and all(started.server.values())
    assert (list(running.runs), running.server) == ([*RATED, "latency"], {})
    assert {job.outcome for job in running.jobs.values()} == {"pass"} and list(running.jobs) == list(JOBS)
    assert (running.jobs["delay"].done_by, started.jobs["delay"].done_by) == ("both", "unimq")
    assert started.jobs["delete"].outcome == "Unsupported"
    assert started.version[0].isdigit() and running.version[0].isdigit()
    assert "activemq: round 1 of 1" in done.stderr
    page = (tmp_path / "r.html").read_text()
    assert page.count("<svg") == 3 and "<script" not in page and 'href="http' not in page
    written = done.stdout + done.stderr + "".join(path.read_text() for path in tmp_path.glob("r.*"))
    assert "hunter2" not in written and "guest:guest" not in written


def test_replicated_broker_is_measured_beside_one_node_and_through_a_failover(compare, tmp_path):
    done = compare("activemq", "--replicated", "--no-contract", *SMALL, "--json=r.json")
    assert done.returncode == 0, done.stderr
    single, replicated = results.load(tmp_path / "r.json").brokers
    assert (single.name, replicated.name) == ("activemq", "activemq, replicated")
    assert list(replicated.runs) == [*RATED, "latency", "failover"]
    [failover] = replicated.runs["failover"]
    alone, together = (each.runs["consume"][0].figures["per_second"] for each in (single, replicated))
    table = done.stdout.partition("Replication")[2]
    assert re.search(rf"pause at a failover, s +\| - +\| {failover.figures['seconds']:.1f}\n", table)
    assert re.search(rf"consume +\| - +\| {together / alone:.0%}\n", table)


def test_results_saved_in_format_1_open_whole(compare, tmp_path):
    (tmp_path / "windows.json").write_bytes(codecs.BOM_UTF8 + FORMAT_1.read_bytes().replace(b"\n", b"\r\n"))
    done = compare("--load=windows.json", "--json=again.json")
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(FORMAT_1.read_bytes())
    assert all(work in done.stdout for work in RATED)


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e999", '"nan"'])
@pytest.mark.parametrize("field", ["per_second", "latency_seconds", "start_s"])
def test_figure_that_is_not_finite_is_refused_by_name(tmp_path, field, number):
    text = re.sub(rf'("{field}": )[\d.]+', rf"\g<1>{number}", FORMAT_1.read_text("utf-8"), count=1)
    (tmp_path / "odd.json").write_text(text, "utf-8")
    with pytest.raises(unimq.ConfigError, match=f"{field}: .*finite"):
        results.load(tmp_path / "odd.json")


def test_text_in_results_stays_text(compare, tmp_path):
    saved = json.loads(FORMAT_1.read_bytes())
    saved["brokers"][0] |= {"name": "<b>$\\x$[/]", "version": "\x1b[31m", "failure": "<script>"}
    (tmp_path / "odd.json").write_text(json.dumps(saved))
    done = compare("--load=odd.json", "--html=odd.html")
    page = (tmp_path / "odd.html").read_text()
    assert "<b>$\\x$[/]" in done.stdout and "\x1b" not in done.stdout + done.stderr
    assert "&lt;script&gt;" in page and "<script>" not in page and "<b>" not in page


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("rabbit", "unknown broker 'rabbit'"),
        ("memory://a?prefix=ci", "--no-contract"),
        ("memory --replicated", "no replicated form"),
        ("amqp://ann:hunter2@host --replicated", "and no URL"),
        ("memory --size=8", "--size"),
        ("memory --html=nowhere/page.html", "cannot write"),
        ("memory --html=saved.json/page.html", "cannot write"),
        ("--json amqp://ann:hunter2@host", "was given a URL"),
        ("--load amqp://ann:hunter2@host", "does not exist"),
        ("memory --html=same --json=same", "a file each"),
        ("--load=saved.json --html=saved.json", "write over"),
        ("--load=saved.json memory", "measures nothing"),
        ("--load=saved.json", "format"),
    ],
)
def test_mistake_is_named_before_anything_is_measured(compare, tmp_path, arguments, complaint):
    (tmp_path / "saved.json").write_text('{"format": 2}')
    done = compare(*arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert complaint in done.stderr and "hunter2" not in done.stderr


def test_objects_that_stay_behind_are_named_and_spoil_no_result(monkeypatch, capsys):
    def refuse(self, address):
        raise unimq.Unsupported("ask an administrator")

    monkeypatch.setattr(MemoryConnection, "delete", refuse)
    assert trial("memory://keeps-everything").sound
    assert re.search(r"unimq-compare-\w+ in their names stay behind: ask an", capsys.readouterr().out)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_what_was_measured_before_a_signal_is_saved(compare, tmp_path, number):
    # Under -m, Python replaces the exit code with a SIGINT if the interruption passed through an exec().
    command = [Path(sys.executable).with_name("unimq"), "compare", "memory", *SMALL, "--json=r.json"]
    # The tests themselves may run under nohup.
    heeding = partial(signal.signal, number, signal.SIG_DFL)
    with subprocess.Popen(
        command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=heeding
    ) as process:
        assert any("contract suite" in line for line in process.stderr)
        process.send_signal(number)
    [result] = results.load(tmp_path / "r.json").brokers
    assert (process.returncode, result.failure, list(result.runs)) == (130, "it was interrupted", RATED)
    assert compare("--load=r.json").returncode == 1


def test_redis_that_fills_up_is_not_taken_for_a_broker_that_loses(compare, monkeypatch):
    monkeypatch.setattr(accounting, "PATIENCE", 1)
    with start("redis", settings={"maxmemory": 1}) as store:
        result = trial("memory://blameless", store.url)
        done = compare("memory", f"--dedup-url={store.url}")
    assert "consuming has stopped" in result.failure and "maxmemory" in result.failure
    assert list(result.runs) == RATED[:3] and not any(run.lost for [run] in result.runs.values())
    assert (done.returncode, done.stdout) == (1, "") and "maxmemory" in done.stderr


def test_failed_contract_test_is_told_with_its_cause(tmp_path, monkeypatch, capsys):
    (tmp_path / "sabotage.py").write_text("import unimq\ndel unimq.Topic.broadcast")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTEST_PLUGINS", "sabotage")
    behaviour.check(result := results.BrokerResult("m"), "memory", "", "memory://d", print, whole=False)
    assert (result.jobs["broadcast"].outcome, result.jobs["fanout"].outcome) == ("FAIL", "pass")
    assert re.search(rf"{JOBS['broadcast']}.* - AttributeError", capsys.readouterr().out)


def test_table_is_printed_even_if_the_disk_is_full(compare):
    done = compare(f"--load={FORMAT_1}", "--json=/dev/full")
    assert done.returncode == 1 and "No space left" in done.stderr
    assert all(work in done.stdout for work in RATED)


def test_large_messages_are_fewer_unless_a_count_is_given():
    largest = _workload(False, {"size": 4_000_000, "concurrency": None, "count": None})
    assert (largest.count, largest.rate) == (125, 12)
    assert _workload(False, {"size": 4_000_000, "concurrency": None, "count": 999}).count == 999
