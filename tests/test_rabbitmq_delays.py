"""On RabbitMQ, a due message depends neither on the broker's dead-letter workers alone, nor on a consumer."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pika
import pytest
from earlier_release import environment_for

import unimq
from unimq import Outgoing
from unimq.testing import eventually, start
from unimq_contract.support import fail, listen, until_marker
from unimq_rabbitmq import delays, keeper, parking

pytestmark = [
    pytest.mark.xdist_group("rabbitmq delays"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

FORMAT_2 = "87fdc41"
SOON = unimq.Retry(delay=0.3)


@pytest.fixture(scope="module")
def rabbitmq():
    with start("rabbitmq") as server:
        yield server


@pytest.fixture
def mq(rabbitmq):
    with unimq.connect(rabbitmq.url, dedup="") as mq:
        yield mq


@pytest.fixture
def foreign(rabbitmq):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as connection:
        yield connection.channel()


@pytest.fixture
def name():
    return os.urandom(8).hex()


def fail_once(message):
    if message.text == "retried" and message.attempt == 1:
        fail(message)


def ready(foreign, queue):
    return foreign.queue_declare(queue, passive=True).method.message_count


def lying_in(server, foreign, name):
    queues = [each for each in server.ctl("list_queues", "name").split() if "unimq.note:" not in each]
    return {queue: count for queue in queues if name in queue and (count := ready(foreign, queue))}


def park_a_retry(source, target, delay):
    inbox = listen(source, fail, retry=unimq.Retry(delay=delay))
    target.publish("retried")
    eventually(lambda: inbox.failures)
    inbox.consumer.close()


def until_delayed_marker(inbox, target, delay):
    """It takes the same way as earlier messages with that delay. The plain one follows it out."""
    id = target.publish("marker", delay=delay)
    inbox.wait_for(lambda message: message.id == id)
    return sorted(text for text in until_marker(inbox, target) if text != "marker")


@contextmanager
def stalled_workers(server):
    def tell(what):
        is_worker = "element(1, proc_lib:translate_initial_call(P)) =:= rabbit_fifo_dlx_worker"
        return int(server.ctl("eval", f"length([sys:{what}(P) || P <- processes(), {is_worker}])."))

    assert tell("suspend")
    try:
        yield
    finally:
        tell("resume")


def test_due_messages_pass_stalled_workers_and_do_not_come_again_when_those_go_on(rabbitmq, mq, name):
    queue, topic = mq.queue(name), mq.topic(name)
    pairs = [(queue, queue), (topic, topic.group("g"))]
    inboxes = [listen(source, fail_once, retry=SOON) for _, source in pairs]
    for (target, _), inbox in zip(pairs, inboxes, strict=True):
        until_delayed_marker(inbox, target, 1)
    with stalled_workers(rabbitmq):
        for target, _ in pairs:
            target.publish_many([Outgoing("delayed", delay=1), "retried"] * 300)
        for inbox in inboxes:
            eventually(lambda inbox=inbox: sum(each.text != "marker" for each in inbox.messages) == 600)
            inbox.consumer.close()
        # The next keeper must know what this one sent.
        inboxes = [listen(source) for _, source in pairs]
    for (target, _), inbox in zip(pairs, inboxes, strict=True):
        assert until_delayed_marker(inbox, target, 1) == []


def test_spares_of_what_the_broker_delivered_are_dropped_by_a_later_consumer(rabbitmq, mq, foreign, name):
    queue, topic = mq.queue(name), mq.topic(name)
    pairs = [(queue, queue), (topic, topic.group("g"))]
    for target, _ in pairs:
        target.publish_many(Outgoing(n, delay=0.5) for n in range(600))
    overdue = time.time() + 0.5 + parking.SPARE_AFTER_MS / 1000
    eventually(lambda: all(source.depth() == 600 for _, source in pairs) and time.time() > overdue)
    inboxes = [listen(source) for _, source in pairs]
    eventually(lambda: not lying_in(rabbitmq, foreign, name))
    for (target, _), inbox in zip(pairs, inboxes, strict=True):
        assert until_delayed_marker(inbox, target, 0.5) == sorted(map(str, range(600)))


def test_spares_and_receipts_expire_where_no_consumer_is_unimq(rabbitmq, foreign, name, monkeypatch):
    monkeypatch.setattr(parking, "SPARE_KEPT_MS", 1000)
    monkeypatch.setitem(delays._RECEIPTS, "x-message-ttl", 1000)
    with unimq.connect(rabbitmq.url, dedup="") as mq:
        mq.queue(name).publish_many(Outgoing(n, delay=1) for n in range(50))
    eventually(lambda: lying_in(rabbitmq, foreign, name) == {name: 50, f"unimq.keeper:{name}": 1})


def test_keeper_that_ends_its_term_neither_loses_nor_repeats(mq, name, monkeypatch):
    monkeypatch.setattr(keeper, "_TERM", 0.2)
    queue = mq.queue(name)
    inboxes = [listen(queue, fail_once, retry=SOON) for _ in range(2)]
    ids = queue.publish_many(
        Outgoing(text, delay=n / 50) for n in range(100) for text in ("retried", "delayed")
    )
    # It is due after the last spare.
    ids.append(queue.publish("last", delay=4.5))
    eventually(lambda: {each.id for inbox in inboxes for each in inbox.messages} == set(ids))
    assert sum(len(inbox.messages) for inbox in inboxes) == len(ids)


def test_due_retry_is_counted_and_purged_with_no_consumer_and_a_waiting_one_is_not(mq, name):
    queue, topic = mq.queue(name), mq.topic(name)
    for target, source in [(queue, queue), (topic, topic.group("g"))]:
        park_a_retry(source, target, 300)
        park_a_retry(source, target, 1)
        eventually(source.depth)
        assert (source.depth(), source.purge(), source.depth()) == (1, 1, 0)


def test_retry_comes_though_a_policy_expires_it_and_the_keepers_notices(rabbitmq, mq, foreign, name):
    rabbitmq.ctl("set_policy", name, f"^unimq.*{name}$", json.dumps({"message-ttl": 200}))
    park_a_retry(queue := mq.queue(name), queue, 2)
    eventually(lambda: ready(foreign, name))
    assert listen(queue).wait()[0].attempt == 2


def test_retry_comes_though_the_keepers_queue_was_deleted(mq, foreign, name):
    park_a_retry(queue := mq.queue(name), queue, 1)
    foreign.queue_delete(f"unimq.keeper:{name}")
    assert listen(queue).wait()[0].attempt == 2


def test_health_is_false_while_a_full_queue_refuses_a_due_retry(rabbitmq, mq, name):
    rabbitmq.ctl("set_policy", name, f"^{name}$", json.dumps({"max-length": 1}))
    park_a_retry(queue := mq.queue(name), queue, 2)
    with pytest.raises(unimq.Refused):
        for _ in range(20):
            queue.publish("filler")
    rabbitmq.ctl("set_policy", name, f"^{name}$", json.dumps({"max-length": 0}))
    may_go_on = []
    inbox = listen(queue, lambda _: eventually(lambda: may_go_on), prefetch=1)
    try:
        eventually(lambda: "cannot be sent on" in str(inbox.consumer.health()))
        assert not inbox.consumer.health()
    finally:
        may_go_on.append(True)
    rabbitmq.ctl("clear_policy", name)
    inbox.wait_for("retried")
    eventually(inbox.consumer.health)


def test_alarm_holds_up_no_count_and_repeats_nothing(rabbitmq, mq, name):
    park_a_retry(queue := mq.queue(name), queue, 3)
    queue.publish("delayed", delay=3)
    rabbitmq.ctl("set_vm_memory_high_watermark", "0.0000001")
    try:
        eventually(queue.depth)
        inbox = listen(queue)
        inbox.wait_for("delayed")
        # The retry is held up too, unless the alarm was slow to come.
        eventually(lambda: "blocks publishers" in str(inbox.consumer.health()) or len(inbox.messages) == 2)
    finally:
        rabbitmq.ctl("set_vm_memory_high_watermark", "0.4")
    assert until_delayed_marker(inbox, queue, 2.5) == ["delayed", "retried"]
    assert inbox.consumer.health()


def test_consumer_that_may_not_publish_does_not_become_the_keeper(rabbitmq, mq, name):
    queue, topic = mq.queue(name), mq.topic(name)
    topic.group("g")
    rabbitmq.ctl("add_user", name, "pw")
    url = urlsplit(rabbitmq.url)._replace(netloc=f"{name}:pw@127.0.0.1:{rabbitmq.port}").geturl()
    for target, may_write in [(queue, "^$"), (topic, "^amq.default$|/g$")]:
        rabbitmq.ctl("set_permissions", name, "^$", may_write, ".*")
        target.publish("delayed", delay=1)
        with unimq.connect(url, dedup="") as reader:
            inbox = listen(reader.queue(name) if target is queue else reader.topic(name).group("g"))
            assert until_delayed_marker(inbox, target, 2.5) == ["delayed"]
            assert inbox.consumer.health()


def test_consumer_that_starts_after_a_killed_one_repeats_nothing(rabbitmq, mq, name):
    queue = mq.queue(name)
    queue.publish("delayed", delay=0.5)
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as killed:
        next(killed.channel().consume(f"unimq.keeper:{name}"))
    overdue = time.time() + 0.5 + parking.SPARE_AFTER_MS / 1000
    eventually(lambda: queue.depth() and time.time() > overdue)
    assert until_delayed_marker(listen(queue), queue, 0.5) == ["delayed"]


def test_keeper_holds_few_large_messages_and_many_small_ones(mq, foreign, name):
    for size, held in [(1_000_000, 16), (10, 256)]:
        queue = mq.queue(f"{name}.{size}")
        queue.publish_many([Outgoing(bytes(size), delay=25)] * (held + 4))
        until_delayed_marker(listen(queue), queue, 0.3)
        eventually(lambda size=size: ready(foreign, f"unimq.spare.16000:{name}.{size}") == 4)


_EARLIER = """
import sys, unimq
from unimq.testing import Inbox

def fail_once(message):
    assert message.attempt > 1

assert unimq.__file__.startswith(sys.argv[2])
with unimq.connect(dedup="") as mq:
    queue, topic = mq.queue(sys.argv[1]), mq.topic(sys.argv[1])
    for target, source in [(queue, queue), (topic, topic.group("g"))]:
        with source.consume(inbox := Inbox(fail_once), retry=unimq.Retry(delay=0.3)):
            print(*(f"{each.text} {each.headers}" for each in inbox.wait()))
        target.publish("from format 2", delay=1.5)
"""


def test_this_release_and_format_2_get_each_others_delayed_messages_once(rabbitmq, mq, name, tmp_path):
    queue, topic = mq.queue(name), mq.topic(name)
    pairs = [(queue, queue), (topic, topic.group("g"))]
    for target, _ in pairs:
        target.publish("from format 3", delay=1.5)
    environment = environment_for(FORMAT_2, tmp_path) | {"UNIMQ_URL": rabbitmq.url}
    output = subprocess.check_output(
        [sys.executable, "-c", _EARLIER, name, tmp_path], env=environment, cwd=tmp_path, text=True
    )
    assert output.splitlines() == ["from format 3 {}"] * 2
    for (target, _), inbox in [(pair, listen(pair[1])) for pair in pairs]:
        inbox.wait_for("from format 2")
        assert until_delayed_marker(inbox, target, 1.5) == ["from format 2"]
