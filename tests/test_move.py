"""`unimq move` between every pair of real brokers, and the story in docs/switching.md."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import pytest

import unimq
from unimq import Outgoing
from unimq.testing import Inbox, eventually
from unimq_contract import checker
from unimq_contract.relay import Relay
from unimq_contract.support import bury, dead, fail, listen, until_marker
from unimq_contract.worker import Ledger, Worker
from unimq_pytest import shared_servers

pytestmark = pytest.mark.xdist_group("move")

#: Long enough for a delay to be still running when it is moved.
WAIT = 10
BROKERS = ["activemq", "rabbitmq", "rocketmq"]


@pytest.fixture
def url(request):
    """A shared server's URL, under a prefix of this test's own."""
    prefix = os.urandom(5).hex()
    return lambda name: shared_servers(request.config).url(name) + f"?heartbeat=2&prefix={prefix}"


@pytest.fixture
def redis_url(request):
    return shared_servers(request.config).url("redis")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(stack):
    return lambda url, dedup="": stack.enter_context(unimq.connect(url, dedup=dedup))


@pytest.fixture
def move(stack):
    def start(old, new, *arguments):
        command = [
            sys.executable,
            "-m",
            "unimq.cli",
            "move",
            "--from",
            old,
            "--to",
            new,
            "--json",
            *arguments,
        ]
        process = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        return process

    return start


def counts(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return {(line := json.loads(text))["address"]: line for text in output.splitlines()}


def whole(message):
    return message.id, message.body, message.key, message.headers, message.order_key, message.published_at


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(BROKERS, 2)))
def test_everything_arrives_as_it_was_even_if_the_move_is_killed_halfway(
    url, redis_url, connect, move, old, new
):
    before, after = connect(url(old)), connect(url(new), redis_url)
    topic, jobs = before.topic("signups"), before.queue("jobs", ordered=True)
    sms = topic.group("sms")
    bury(sms, topic, [Outgoing(b"\0dead", key="k", headers={"TAGS": "🙂"})])
    [letter] = dead(sms)
    before_failing = time.time()
    with sms.consume(failing := Inbox(fail), retry=unimq.Retry(delay=WAIT)):
        topic.publish("retried", key="a.b", headers={"h": ""})
        eventually(lambda: failing.failures)
    topic.publish("delayed", delay=WAIT)
    topic.publish("next month", delay=29 * 86_400)
    topic.publish("expired", ttl=0.001)
    topic.publish("ready")
    jobs.publish_many(Outgoing(n // 10, order_key=str(n % 10)) for n in range(2000))

    new_topic, new_jobs = after.topic("signups"), after.queue("jobs", ordered=True)
    new_sms, bystander = new_topic.group("sms"), listen(new_topic.group("email"))
    arrived_at = {}
    texts = listen(new_sms, lambda message: arrived_at.setdefault(message.text, time.time()))
    numbers = listen(new_jobs, concurrency=4)
    with Relay(url(new)) as relay:
        relay.freeze_after(120_000)
        killed = move(url(old), relay.url, "jobs")
        eventually(lambda: relay.frozen, timeout=90)
        killed.kill()
    assert 0 < len(numbers.wait(1)) < 2000
    moved = counts(move(url(old), url(new), "jobs", "signups/sms"))
    assert moved["signups/sms"]["messages"] + moved["signups/sms"]["waiting"] == 5
    assert (moved["signups/sms"]["dead_letters"], jobs.depth(), sms.dead_letters.depth()) == (1, 0, 0)

    for key in range(10):
        until_marker(numbers, new_jobs, order_key=str(key))
        seen = [m.text for m in numbers.messages if m.order_key == str(key) and m.text != "marker"]
        assert seen == [*map(str, range(200))]
    retried, delayed = texts.wait_for("retried"), texts.wait_for("delayed")
    assert (whole(retried), retried.attempt) == (whole(failing.failures[0][0]), 2)
    assert (
        arrived_at["retried"] >= before_failing + WAIT
        and arrived_at["delayed"] >= delayed.published_at.timestamp() + WAIT
    )
    assert sorted(until_marker(texts, new_topic)) == ["delayed", "ready", "retried"]
    expired, same = sorted(dead(new_sms, 2), key=lambda letter: letter.reason)
    assert (expired.text, expired.reason) == ("expired", "expired")
    assert (whole(same), same.error, same.failed_at) == (whole(letter), letter.error, letter.failed_at)
    assert until_marker(bystander, new_topic) == []


@pytest.mark.parametrize("broker", BROKERS)
def test_moving_a_source_onto_itself_is_refused_under_any_name(url, connect, move, broker):
    queue = connect(url(broker)).queue("jobs")
    queue.publish("stays")
    process = move(url(broker), url(broker).replace("127.0.0.1", "localhost"), "jobs")
    assert "onto itself" in process.communicate(timeout=60)[1]
    assert (process.returncode, queue.depth()) == (2, 1)


def test_missing_target_is_made_like_its_source_and_a_mistyped_source_makes_nothing(url, connect, move):
    connect(url("rabbitmq")).queue("jobs", ordered=True).publish("x")
    assert move(url("rabbitmq"), url("rocketmq"), "jobs", "jbos").wait(60) == 2
    with pytest.raises(unimq.ConfigError):
        connect(url("rocketmq")).dead_letters("jobs").depth()
    assert counts(move(url("rabbitmq"), url("rocketmq"), "jobs"))["jobs"]["messages"] == 1
    assert connect(url("rocketmq")).queue("jobs", ordered=True).depth() == 1

    connect(url("activemq")).queue("unknown").publish("x")
    assert "--ordered" in move(url("activemq"), url("rabbitmq"), "unknown").communicate(timeout=60)[1]
    assert (
        counts(move(url("activemq"), url("rabbitmq"), "unknown", "--unordered"))["unknown"]["messages"] == 1
    )


def test_mistyped_activemq_source_makes_nothing_but_an_empty_one_is_moved(url, connect, move):
    old, new = url("activemq"), url("rabbitmq")
    connect(old).queue("jobs")
    connect(old).topic("signups").group("sms")
    for typo in ("jbos", "jbos", "signups/smss"):
        process = move(old, new, "jobs", typo, "--unordered")
        assert f"{typo}'. Check the name" in process.communicate(timeout=60)[1]
        assert process.returncode == 2
    for path in ("jobs", "jbos", "signups/smss"):
        with pytest.raises(unimq.ConfigError):
            connect(new).dead_letters(path).depth()
    moved = counts(move(old, new, "jobs", "signups/sms", "--unordered"))
    assert [(line["left"], connect(new).dead_letters(path).depth()) for path, line in moved.items()] == [
        (0, 0)
    ] * 2


def test_what_was_handled_on_the_old_broker_is_not_handled_again_on_the_new(url, redis_url, connect, move):
    before, after = (connect(url(broker), redis_url).queue("jobs") for broker in ("activemq", "rabbitmq"))
    with before.consume(handled := Inbox()):
        before.publish("once", id="1")
        handled.wait(1)
    before.publish_many([Outgoing("once", id="1"), "new"])
    inbox = listen(after)
    assert counts(move(url("activemq"), url("rabbitmq"), "jobs"))["jobs"]["messages"] == 2
    assert until_marker(inbox, after) == ["new"]


def test_live_application_switches_twice_under_load_and_loses_nothing(
    url, redis_url, connect, move, stack, tmp_path
):
    ledger, confirmed, stop = Ledger(tmp_path / "ledger"), [], threading.Event()

    def consumer(broker):
        worker = Worker(
            ledger, False, url=url(broker), dedup=redis_url, source="signups/sms", retry={"delay": 2}
        )
        stack.callback(worker.discard)
        return worker

    def publish():
        for number in itertools.takewhile(lambda _: not stop.wait(0.005), itertools.count()):
            with publishing:
                confirmed.append(topic.publish({"fail": int(number % 20 == 0)}, delay=3 * (number % 25 == 1)))

    def more_are_handled():
        ledger.wait("done", [id := topic.publish({})])
        confirmed.append(id)
        count = len(ledger.entries("done"))
        eventually(lambda: len(ledger.entries("done")) > count + 100)

    running, topic, publishing = (
        consumer("activemq"),
        connect(url("activemq")).topic("signups"),
        threading.Lock(),
    )
    publisher = threading.Thread(target=publish)
    publisher.start()
    stack.callback(publisher.join)
    stack.callback(stop.set)
    for old, new in [("activemq", "rabbitmq"), ("rabbitmq", "rocketmq")]:
        more_are_handled()
        previous, running = running, consumer(new)
        assert previous.terminate() == 0
        following = move(url(old), url(new), "signups/sms", "--follow")
        more_are_handled()
        with publishing:
            topic = connect(url(new)).topic("signups")
        following.send_signal(signal.SIGINT)
        following.wait(60)
        assert counts(move(url(old), url(new), "signups/sms"))["signups/sms"]["left"] == 0
    more_are_handled()
    stop.set()
    publisher.join()
    ledger.wait("done", confirmed)
    assert checker.faults(confirmed, ledger.entries()) == []
    assert len({entry.worker for entry in ledger.entries("done")}) == 3


def test_move_does_not_succeed_while_a_consumer_may_hold_messages(url, connect, move):
    queue = connect(url("rabbitmq")).queue("jobs")
    queue.publish("held")
    may_end = threading.Event()
    with queue.consume(lambda _: may_end.wait(60)):
        process = move(url("rabbitmq"), url("activemq"), "jobs")
        errors = process.communicate(timeout=60)[1]
        may_end.set()
    assert (process.returncode, "consumers that may hold some" in errors) == (1, True)


def test_move_waits_for_the_leases_of_one_that_was_killed(url, redis_url, connect, move):
    connect(url("rocketmq")).queue("jobs").publish_many(range(2000))
    arrived = connect(url("rabbitmq"), redis_url).queue("jobs")
    with Relay(url("rabbitmq")) as relay:
        relay.freeze_after(120_000)
        killed = move(url("rocketmq"), relay.url, "jobs")
        eventually(lambda: relay.frozen, timeout=90)
        killed.kill()
    counts(move(url("rocketmq"), url("rabbitmq"), "jobs"))
    assert sorted(map(int, until_marker(listen(arrived), arrived))) == [*range(2000)]
