import random
import time

import pytest
from every_broker import EveryBroker, assert_retried_and_buried_whole, before_marker
from java_service import run_java

import unimq
from unimq.testing import start
from unimq_contract.support import dead, listen

pytestmark = pytest.mark.xdist_group("neighbours")

MASTERS = {"broker-a", "broker-b"}
METHODS = ["zlib", "lz4", "zstd"]
#: Java compresses a body of 4 KiB or more.
LARGE = random.Random(0).randbytes(50_000).hex().encode()


@pytest.fixture(scope="module")
def server():
    with start("rocketmq") as server:
        server.add_master()
        yield server


@pytest.fixture(scope="module")
def java(server, tmp_path_factory):
    client = "org.apache.rocketmq:rocketmq-client:5.5.1"
    address = server.url.removeprefix("rocketmq://")
    with run_java("RocketMQ", client, address, tmp_path_factory.mktemp("java")) as java:
        yield java


class TestRocketMQ(EveryBroker):
    header_bytes = 32_600


def test_tags_filter_in_both_directions(java, client, name):
    topic = client.topic(name)
    inbox = listen(topic.group("python", keys=["TagA", "TagB"]))
    for tag in ("TagA", "TagC", "", "TagB"):
        java.send("from java", topic=name, key=tag)
    assert [m.key for m in before_marker(java, inbox, topic=name, key="TagA")] == ["TagA", "TagB"]

    topic.publish_many(unimq.Outgoing(key, key=key) for key in ("item.create", "item.update"))
    [seen] = java.read(topic=name, queue=name, key="item.update || item.delete")
    assert seen.body == b"item.update"


def test_compressed_bodies_arrive_as_java_gave_them(java, group, name):
    for method in METHODS:
        java.send(LARGE, topic=name, kind=method, key=method)
    messages = before_marker(java, listen(group), topic=name)
    assert [(message.key, message.body == LARGE) for message in messages] == [(m, True) for m in METHODS]


def test_corrupt_compressed_bodies_are_dead_lettered_whole_and_stop_nothing(java, group, name):
    kinds = [f"{method} {damage}" for method in METHODS for damage in ("cut short", "garbled")]
    for kind in kinds:
        java.send(LARGE, topic=name, kind=kind, id=kind)
    assert before_marker(java, listen(group), topic=name) == []
    letters = {letter.id: letter for letter in dead(group, len(kinds))}
    assert all("cannot be decompressed" in letters[kind].error for kind in kinds)
    assert {letters[f"{method} garbled"].body for method in METHODS} == {b"not compressed"}
    # These are each format's first bytes, which shows that Java did use all three.
    starts = [letters[f"{method} cut short"].body[:1] for method in METHODS]
    assert starts == [b"\x78", b"\x04", b"\x28"]


def test_tag_near_the_brokers_limit_survives_retry_and_dead_letters(java, group, name):
    assert_retried_and_buried_whole(java, group, name, b"body", {}, key="k" * 32_650)


def test_largest_body_with_the_largest_headers_survives_retry_and_dead_letters(java, group, name):
    assert_retried_and_buried_whole(java, group, name, b"x" * 4 * 1024 * 1024, {"h": "x" * 32_600})


def test_topic_on_two_masters_is_read_from_both(java, client, name):
    java.declare(topic=name)
    topic = client.topic(name)
    inboxes = listen(topic.group("python")), listen(topic.broadcast())
    for master in MASTERS:
        java.send(master, topic=name, master=master)
    for inbox in inboxes:
        assert {message.text for message in inbox.wait(2)} == MASTERS


def test_topic_on_two_masters_is_published_to_both(java, client, name):
    java.declare(topic=name)
    # A publisher changes master after each thousand messages.
    ids = [id for _ in range(2) for id in client.topic(name).publish_many(["x"] * 1000)]
    seen = java.read(topic=name, queue=name, count=len(ids))
    assert {each.id for each in seen} == set(ids)
    assert {each.detail for each in seen} == MASTERS


def test_delayed_topic_message_reaches_java_when_due(java, client, name):
    client.topic(name).publish("later", delay=2)
    [seen] = java.read(topic=name, queue=name)
    assert time.time() * 1000 >= int(seen.headers["unimq_due"]) - 2
