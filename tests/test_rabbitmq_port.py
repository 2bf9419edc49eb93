"""The RabbitMQ adapter's connection, on the shared server."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pika
import pytest

import unimq
from unimq._engine.connections import Connector
from unimq.port import Address, Deadline
from unimq.record import Record
from unimq.testing import eventually
from unimq_contract.support import listen, until_marker
from unimq_pytest import shared_servers

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def url(request):
    return shared_servers(request.config).url("rabbitmq")


@pytest.fixture
def open_connection(url):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(Connector(url).open(Deadline(60))))


@pytest.fixture
def name():
    return os.urandom(8).hex()


@pytest.fixture
def mq(url):
    with unimq.connect(url, dedup="") as mq:
        yield mq


@pytest.fixture
def foreign(url):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        yield connection.channel()


def fetch(connection, prefetch, count):
    deliveries = []
    eventually(lambda: deliveries.extend(connection.fetch(prefetch, 0.05)) or len(deliveries) >= count)
    return deliveries


def test_wake_that_meets_a_command_still_ends_the_next_fetch(open_connection, name, monkeypatch):
    address, connection, waits = Address("queue", name), open_connection(), []
    connection.declare(address)
    connection.subscribe(address, 1)
    connection.wake()
    connection.ping()
    monkeypatch.setattr(connection.session, "turn", waits.append)
    for _ in range(2):
        connection.fetch(1, 5)
    assert waits == [0, 5]


@pytest.mark.parametrize("dead", [False, True])
def test_what_is_given_back_goes_to_others_and_what_is_kept_stays_ours(open_connection, name, dead):
    address, busy, admin = Address("queue", name, dead=dead), open_connection(), open_connection()
    admin.declare(address.source)
    admin.send(address, [Record(str(n), b"x", published_at=1) for n in range(12)])
    busy.subscribe(address, 4)
    receipts = [delivery.receipt for delivery in fetch(busy, 8, 8)]
    # These make room for two more, which are never fetched.
    busy.ack([receipts[0], receipts[3]])
    busy.give_back({receipts[1], receipts[5]})
    eventually(lambda: busy.fetch(0, 0.01) == [] and admin.count(address, None) == 8)
    busy.ack([receipts[5]])
    assert busy.fetch(0, 0.01) == []

    [resumed] = fetch(busy, 1, 1)
    assert admin.count(address, None) == 7
    rest = fetch(busy, 20, 7)
    assert sorted(int(each.record.id) for each in (resumed, *rest)) == [2, 4, 6, 7, 8, 9, 10, 11]
    busy.ack([each.receipt for each in (resumed, *rest)])
    busy.finish()
    assert [record.id for record in admin.browse(address, 10)] == ["1"]
    admin.delete(address.source)


def test_delay_is_on_time_for_a_consumer_that_is_not_unimq(mq, foreign, name):
    queue, topic, delays = mq.queue(name), mq.topic(name), (2.7, 1.6, 1, 0.05)
    # More than the broker forwards at once, and nobody wants them.
    topic.publish_many(unimq.Outgoing("", key="unwanted", delay=1) for _ in range(40))
    foreign.queue_declare(theirs := f"{name}.theirs", exclusive=True)
    foreign.queue_bind(theirs, name, "user.*")
    arrivals = []

    def note(_, method, properties, body):
        arrivals.append(
            (method.routing_key, float(body), time.time() - int(properties.headers["unimq_due"]) / 1000)
        )

    def publish():
        for target in (queue, topic):
            target.publish_many(unimq.Outgoing(delay, key="user.new", delay=delay) for delay in delays)

    for each in (name, theirs):
        foreign.basic_consume(each, note, auto_ack=True)
    with ThreadPoolExecutor() as pool:
        pool.submit(publish)
        eventually(lambda: foreign.connection.process_data_events(0.05) or len(arrivals) == 8)
    assert {arrival[:2] for arrival in arrivals} == {(key, d) for key in (name, "user.new") for d in delays}
    assert [late for *_, late in arrivals if not 0 <= late < 1.5] == []


def test_delay_works_after_another_client_has_deleted_all_that_it_used(mq, open_connection, name):
    topic, operator = mq.topic(name), open_connection()
    topic.publish("deleted", delay=1.5)
    operator.delete(Address("topic", name))
    inbox = listen(topic.group("g"))
    topic.publish("kept", delay=2.5, key="k", headers={"h": "v"})
    [message] = inbox.wait(1)
    assert (message.text, message.key, message.headers) == ("kept", "k", {"h": "v"})


def test_topics_delayed_message_is_taken_once_for_each_group_and_left_for_the_others(
    mq, open_connection, name
):
    topic = mq.topic(name)
    inboxes = {group: listen(topic.group(group)) for group in ("a", "b", "stays")}
    topic.publish_many(unimq.Outgoing(n, key=f"k.{n}", delay=3600) for n in range(600))
    topic.publish("soon", key="k.soon", delay=6)

    def take(group):
        taken = []
        open_connection().take_waiting(Address("group", name, group), taken.extend)
        return sorted((record.key, record.headers) for record in taken)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(take, "ab")) == [sorted((f"k.{n}", {}) for n in [*range(600), "soon"])] * 2
    assert take("a") == []
    assert inboxes["stays"].wait_for("soon").headers == {}
    assert [until_marker(inbox, topic) for inbox in inboxes.values()] == [[], [], ["soon"]]


@pytest.mark.parametrize("ordered", [False, True])
def test_queue_of_format_1_or_of_today_is_opened_only_as_what_it_is(mq, foreign, name, ordered):
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
    arguments |= {"x-single-active-consumer": True} if ordered else {}
    foreign.queue_declare(old := f"{name}.old", durable=True, arguments=arguments)
    for each in (old, name):
        mq.queue(each, ordered=ordered)
        with pytest.raises(unimq.ConfigError, match="x-single-active-consumer"):
            mq.queue(each, ordered=not ordered)


def test_note_that_an_operator_has_purged_is_empty_and_can_be_written_again(open_connection, foreign, name):
    connection, address = open_connection(), Address("queue", name)
    connection.update_note(address, lambda _: "old")
    eventually(lambda: foreign.queue_purge(f"unimq.note:{name}").method.message_count)
    connection.update_note(address, lambda old: old + "new")
    assert connection.note(address) == "new"


def test_peeks_and_counts_at_the_same_time_each_see_all_dead_letters(open_connection, name):
    letters, first = Address("queue", name, dead=True), open_connection()
    first.declare(letters.source)
    first.send(letters, [Record(str(n), b"x", published_at=1) for n in range(50)])

    def look(connection):
        return {(len(connection.browse(letters, 50)), connection.count(letters, None)) for _ in range(4)}

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(look, [first, open_connection(), open_connection()])) == [{(50, 50)}] * 3
