import time

import pytest
from every_broker import EveryBroker, TypedHeaders, before_marker
from java_service import run_java

import unimq
from unimq.testing import start
from unimq_contract.support import dead, fail, listen

pytestmark = pytest.mark.xdist_group("neighbours")


@pytest.fixture(scope="module")
def server():
    with start("rabbitmq") as server:
        yield server


@pytest.fixture(scope="module")
def java(server, tmp_path_factory):
    client = "com.rabbitmq:amqp-client:5.25.0"
    with run_java("RabbitMQ", client, server.url, tmp_path_factory.mktemp("java")) as java:
        yield java


class TestRabbitMQ(EveryBroker, TypedHeaders):
    header_bytes = 130_950


def test_amqp_values_and_properties_arrive_as_text_headers(java, group, name):
    java.send("{}", topic=name, kind="amqp")
    [message] = listen(group).wait()
    assert message.content_type == "application/json"
    assert message.headers == {
        "null": "",
        "bytes": "a\\xff",
        "decimal": "-1.50",
        "date": "1970-01-02T00:00:00+00:00",
        "table": '{"list": [1, "é"]}',
        "correlation_id": "c-1",
        "reply_to": "answers",
    }


@pytest.mark.parametrize("kind", ["far date", "early date"])
def test_date_that_python_cannot_hold_stops_nothing(java, group, name, kind):
    java.send("dated", topic=name, kind=kind)
    [message] = before_marker(java, listen(group), topic=name)
    assert message.text == "dated"


def test_classic_queue_from_java_is_used_as_it_is(java, client, name):
    java.declare(queue=name)
    queue = client.queue(name)
    id = queue.publish({"to": "java"}, key="item.update")
    [seen] = java.read(queue=name)
    assert (seen.id, seen.headers["unimq_key"], seen.detail) == (id, "item.update", "application/json")

    inbox = listen(queue, fail, retry=unimq.Retry(times=1, delay=0.05))
    java.send("to python", queue=name)
    [letter] = dead(queue)
    assert (letter.text, letter.key, len(inbox.failures)) == ("to python", "", 2)
    # The broker refuses this if the queue's type or arguments have changed.
    java.declare(queue=name)


def test_classic_queue_from_java_cannot_be_ordered(java, client, name):
    java.declare(queue=name)
    with pytest.raises(unimq.ConfigError, match="ordered=True"):
        client.queue(name, ordered=True).publish("x")


@pytest.mark.parametrize(
    ("kind", "keys"), [("topic", ["item.*"]), ("fanout", ["item.*"]), ("direct", ["item.update"])]
)
def test_exchange_from_java_is_used_as_it_is(java, client, name, kind, keys):
    java.declare(topic=name, kind=kind)
    topic = client.topic(name)
    inbox = listen(topic.group("python", keys=keys))
    topic.publish("from python", key="item.update")
    java.send("unwanted", topic=name, key="order.update")
    java.send("from java", topic=name, key="item.update")
    messages = before_marker(java, inbox, topic=name, key="item.update")
    assert [message.text for message in messages] == ["from python", "from java"]
    java.declare(topic=name, kind=kind)


@pytest.mark.parametrize("keys", [["item.*"], ["item.update", "#"], None])
def test_wildcards_on_a_direct_exchange_are_unsupported(java, client, name, keys):
    java.declare(topic=name, kind="direct")
    with pytest.raises(unimq.Unsupported, match="direct exchange"):
        client.topic(name).group("python", keys=keys)
    with pytest.raises(unimq.Unsupported, match="direct exchange"):
        client.topic(name).broadcast(keys=keys)


def test_delayed_topic_message_reaches_java_when_due(java, client, group, name):
    java.declare(topic=name, queue=name)
    client.topic(name).publish("later", key="k", delay=2)
    client.topic(name).publish("now", key="k")
    now, later = java.read(queue=name, count=2)
    assert (now.body, later.body) == (b"now", b"later")
    assert time.time() * 1000 >= int(later.headers["unimq_due"])


def test_a_thousand_delays_make_at_most_49_queues(server, client, name):
    # Spread evenly in ratio, from a tenth of a second to 30 days, to reach every wait queue.
    delays = [0.1 * (30 * 86400 / 0.1) ** (index / 1000) for index in range(1000)]
    client.queue(name).publish_many(unimq.Outgoing("later", delay=delay) for delay in delays)
    queues = server.ctl("list_queues", "--silent", "name").split()
    others = {queue for queue in queues if name in queue} - {name, f"unimq.dead:{name}"}
    assert 1 < len({queue for queue in others if not queue.startswith("unimq.dropped:")}) <= 49
