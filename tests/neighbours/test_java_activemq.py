import pytest
from every_broker import EveryBroker, TypedHeaders, before_marker
from java_service import run_java

from unimq.testing import start
from unimq_contract.support import dead, listen

pytestmark = pytest.mark.xdist_group("neighbours")

TEXT = "tea 茶 🍵"


@pytest.fixture(scope="module")
def server():
    with start("activemq") as server:
        yield server


@pytest.fixture(scope="module")
def java(server, tmp_path_factory):
    client = "org.apache.activemq:activemq-client:6.3.3"
    address = f"failover:({server.openwire_url})?maxReconnectDelay=200&timeout=30000"
    with run_java("ActiveMQ", client, address, tmp_path_factory.mktemp("java")) as java:
        yield java


class TestActiveMQ(EveryBroker, TypedHeaders):
    # OpenWire bounds only the whole frame. This is far past what STOMP takes back.
    header_bytes = 1_000_000


@pytest.mark.parametrize("kind", ["text", "compressed text"])
@pytest.mark.parametrize("text", [TEXT, "\0a\0\nb\0"], ids=["emoji", "nul"])
def test_text_message_arrives_as_utf_8(java, group, name, kind, text):
    java.send(text, topic=name, kind=kind)
    [message] = before_marker(java, listen(group), topic=name)
    assert (message.text, message.content_type) == (text, "text/plain; charset=utf-8")
    assert message.id.startswith("ID:")


@pytest.mark.parametrize("kind", ["bytes", "compressed bytes"])
@pytest.mark.parametrize("body", [b"", b"\xc0\x80" + bytes(range(256))], ids=["empty", "binary"])
def test_bytes_message_arrives_exactly(java, group, name, kind, body):
    java.send(body, topic=name, kind=kind)
    [message] = before_marker(java, listen(group), topic=name)
    assert (message.body, message.content_type) == (body, None)


def test_queue_is_shared_with_java_in_both_directions(java, client, name):
    queue = client.queue(name)
    id = queue.publish(TEXT, key="item.update")
    [seen] = java.read(queue=name)
    assert (seen.body.decode(), seen.id, seen.key) == (TEXT, id, "item.update")
    assert seen.detail == "ActiveMQBytesMessage"
    java.send(TEXT, queue=name)
    listen(queue).wait_for(TEXT)


def test_message_whose_content_stomp_omits_is_dead_lettered(java, client, name):
    queue, kinds = client.queue(name), ["map", "object", "stream"]
    for kind in kinds:
        java.send(f"a {kind}", queue=name, kind=kind, key=kind, headers={"test": name})
    assert before_marker(java, listen(queue), queue=name) == []
    letters = dead(queue, 3)
    assert sorted(letter.key for letter in letters) == kinds
    assert all(letter.reason == "rejected" and "MapMessage" in letter.error for letter in letters)


def test_content_that_stomp_omits_is_kept_in_the_brokers_dead_letter_queue(java, group, name):
    kinds = ["map", "object", "stream"]
    for kind in kinds:
        java.send(f"a {kind}", topic=name, kind=kind, headers={"test": name})
    listen(group)
    dead(group, 3)
    kept = java.read(queue="ActiveMQ.DLQ", headers={"test": name}, count=3)
    assert sorted(seen.body.decode() for seen in kept) == [f"a {kind}" for kind in kinds]


def test_emoji_in_metadata_survives_the_brokers_store(server, java, client, name):
    client.queue(name).publish("x", id="i🍵", key="k🍵", headers={"emoji": "🍵", "plain": "茶"})
    client.queue(f"{name}-java").publish("x", key="k🍵", headers={"emoji": "🍵", "plain": "茶"})
    server.restart()
    [message] = listen(client.queue(name)).wait()
    assert (message.id, message.key, message.headers) == ("i🍵", "k🍵", {"emoji": "🍵", "plain": "茶"})
    [seen] = java.read(queue=f"{name}-java")
    assert (seen.key, seen.headers["plain"], seen.headers.get("emoji")) == ("k🍵", "茶", None)


def test_delayed_topic_message_reaches_java_at_once(java, client, name):
    java.declare(topic=name, queue="java")
    client.topic(name).publish("later", delay=3600)
    [seen] = java.read(topic=name, queue="java")
    assert int(seen.headers["unimq_due"]) > int(seen.headers["unimq_published_at"]) + 3_599_000
