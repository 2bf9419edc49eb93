"""Faults that take a broker's own tools to cause: blocked publishers, and objects removed by an operator."""

import os
import subprocess
import time
from contextlib import closing
from unittest.mock import patch

import pika
import pytest

import unimq
from unimq._engine.connections import Connector
from unimq.admin import Admin
from unimq.port import Deadline
from unimq.testing import Inbox, eventually, maven, start
from unimq.testing.cleanup import cleaning_up
from unimq_activemq.server import VERSION, jars
from unimq_contract.support import bury, listen, until_marker
from unimq_pytest import shared_servers
from unimq_rocketmq import admin as rocketmq_admin
from unimq_rocketmq import names
from unimq_rocketmq.remoting import Code

pytestmark = [pytest.mark.xdist_group("security"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(scope="module")
def rabbitmq():
    with start("rabbitmq") as server:
        yield server


def check_blocked_publishing(url, block, unblock, error, cause):
    """A timely error, consumers go on draining, and publishing recovers."""
    with unimq.connect(url, dedup="", timeout=3) as mq:
        queue = mq.queue("blocked")
        ids = queue.publish_many(range(200))
        block(queue)
        # A broker may take some more before it blocks.
        end = time.monotonic() + 30
        with pytest.raises(error, match=cause):
            while (began := time.monotonic()) < end:
                queue.publish("during")
        assert time.monotonic() - began < 3 + 3
        queue.consume(inbox := Inbox())
        eventually(lambda: set(ids) <= {message.id for message in inbox.messages})
        unblock()

        def recovered():
            try:
                return queue.publish("after")
            except error:
                return False

        eventually(recovered, timeout=90)
        inbox.wait_for("after")


def test_rabbitmq_memory_alarm(rabbitmq):
    check_blocked_publishing(
        rabbitmq.url,
        lambda _: rabbitmq.ctl("set_vm_memory_high_watermark", "0.0000001"),
        lambda: rabbitmq.ctl("set_vm_memory_high_watermark", "0.4"),
        unimq.Unavailable,
        "blocks publishers: low on memory",
    )


def test_rabbitmq_message_that_pika_would_discard_becomes_a_dead_letter(rabbitmq):
    nested = {}
    for _ in range(40):
        nested = {"in": nested}
    with unimq.connect(rabbitmq.url, dedup="") as mq:
        queue = mq.queue("nested")
        with (
            patch("pika.data._MAX_FIELD_NESTING_DEPTH", 100),
            pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as foreign,
        ):
            (channel := foreign.channel()).confirm_delivery()
            channel.basic_publish("", "nested", b"precious", pika.BasicProperties(headers=nested))
        assert until_marker(listen(queue), queue) == []
        eventually(queue.dead_letters.depth)
        [letter] = queue.dead_letters.peek()
    assert (letter.body, letter.reason) == (b"precious", "rejected")
    assert "nest more than 32 deep" in letter.error


def test_rabbitmq_queue_that_is_deleted_and_back_at_once_keeps_its_consumer_and_publisher(rabbitmq):
    with unimq.connect(rabbitmq.url, dedup="") as mq, unimq.connect(rabbitmq.url, dedup="") as operator:
        inbox = listen(queue := mq.queue("reborn"))
        theirs = operator.queue("reborn")
        # The three race, so once might be luck.
        for _ in range(10):
            theirs.delete()
            until_marker(inbox, queue)
        assert len(inbox.messages) >= 20


def test_rabbitmq_queue_that_takes_nothing_is_a_refusal(rabbitmq):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as foreign:
        arguments = {"x-max-length": 0, "x-overflow": "reject-publish"}
        foreign.channel().queue_declare("shut", durable=True, arguments=arguments)
    with unimq.connect(rabbitmq.url, dedup="") as mq, pytest.raises(unimq.Refused, match="length limit"):
        mq.queue("shut").publish("x")


def test_rabbitmq_delete_leaves_no_queue_after_a_deep_peek(rabbitmq):
    with unimq.connect(rabbitmq.url, dedup="") as mq:
        queue = mq.queue("peeked")
        bury(queue, queue, range(101))
        assert len(queue.dead_letters.peek(101)) == 101
        queue.delete()
    assert "peeked" not in rabbitmq.ctl("list_queues", "name")


def test_activemq_cleanup_leaves_no_delayed_message(request):
    url = shared_servers(request.config).url("activemq")
    with cleaning_up(url, "left-waiting".__eq__), unimq.connect(url, dedup="") as mq:
        (queue := mq.queue("left-waiting")).publish_many(unimq.Outgoing("", delay=3600) for _ in range(250))
    left = []
    with closing(Connector(url).open(Deadline(30))) as connection:
        connection.take_waiting(queue._address, left.extend)
    assert left == []


def test_activemq_full_store():
    def fill(queue):
        with pytest.raises(unimq.Unavailable):
            for _ in range(100):
                queue.publish(bytes(500_000))

    settings = {
        "systemUsage.storeUsage.limit": 8_000_000,
        "persistenceAdapter.journalMaxFileLength": 1_000_000,
        "persistenceAdapter.cleanupInterval": 1000,
    }
    with start("activemq", settings=settings) as server:
        check_blocked_publishing(server.url, fill, lambda: None, unimq.Unavailable, "store or memory is full")


def test_activemq_that_refuses_part_of_a_batch_confirms_none_of_it():
    settings = {"systemUsage.sendFailIfNoSpace": True, "systemUsage.storeUsage.limit": 4_000_000}
    with (
        start(
            "activemq", settings=settings | {"persistenceAdapter.journalMaxFileLength": 1_000_000}
        ) as server,
        unimq.connect(server.url, dedup="") as mq,
    ):
        queue = mq.queue("tight")
        futures = [queue.submit(bytes(20_000)) for _ in range(600)]
        outcomes = [type(future.exception(60)) for future in futures]
        assert set(outcomes) == {type(None), unimq.Refused}
        assert queue.depth() == outcomes.count(type(None))


def test_rocketmq_closed_for_writing():
    """A full disk does the same, but its threshold cannot be set low enough for a test."""

    def set_permission(permission):
        connection = Connector(server.url).open(Deadline(30))
        [share] = connection.cluster.route(topic := "unimq%queue%blocked")
        queues = {"readQueueNums": share.read_queues, "writeQueueNums": share.read_queues}
        settings = {
            "topic": topic,
            "defaultTopic": "TBW102",
            "topicFilterType": "SINGLE_TAG",
            "perm": permission,
        }
        connection.cluster.channel(share.address).call(Code.CREATE_TOPIC, settings | queues).ok()
        connection.close()

    with start("rocketmq") as server:
        check_blocked_publishing(
            f"{server.url}?heartbeat=1",
            lambda _: set_permission(4),
            lambda: set_permission(6),
            unimq.Refused,
            "forbidden|not writable",
        )


def test_rabbitmq_queue_at_its_length_limit_refuses(rabbitmq):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as admin:
        arguments = {"x-max-length": 2, "x-overflow": "reject-publish"}
        admin.channel().queue_declare("short", durable=True, arguments=arguments)
    with unimq.connect(rabbitmq.url, dedup="") as mq:
        futures = [mq.queue("short").submit(n) for n in range(4)]
        assert [type(future.exception(30)) for future in futures] == [type(None)] * 2 + [unimq.Refused] * 2


def check_group_comes_back(url, remove):
    with unimq.connect(f"{url}?heartbeat=1", dedup="") as mq:
        topic = mq.topic("removed")
        topic.group("g").consume(inbox := Inbox())
        remove()
        eventually(lambda: topic.publish("after") and inbox.messages)


def test_group_comes_back_when_its_rabbitmq_exchange_is_deleted(rabbitmq):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as admin:
        check_group_comes_back(rabbitmq.url, lambda: admin.channel().exchange_delete("removed"))


def test_group_comes_back_when_its_activemq_queue_is_deleted(tmp_path):
    source = tmp_path / "Remove.java"
    source.write_text("""
        import org.apache.activemq.*;
        import org.apache.activemq.command.*;
        class Remove {
            public static void main(String[] args) throws Exception {
                var factory = new ActiveMQConnectionFactory(args[0]);
                try (var connection = (ActiveMQConnection) factory.createConnection()) {
                    connection.start();
                    var removal = new DestinationInfo();
                    removal.setConnectionId(connection.getConnectionInfo().getConnectionId());
                    removal.setOperationType(DestinationInfo.REMOVE_OPERATION_TYPE);
                    removal.setDestination(new ActiveMQQueue("Consumer.g.VirtualTopic.removed"));
                    removal.setTimeout(1000);  // as the console does, to remove it despite its consumers
                    connection.syncSendPacket(removal);
                }
            }
        }
    """)
    with start("activemq") as server:
        local = ["-Dactivemq.idgenerator.hostname=localhost", "-Dactivemq.idgenerator.localport=1"]
        command = ["java", *local, "-cp", maven.classpath(*jars(VERSION)), source, server.openwire_url]
        check_group_comes_back(server.url, lambda: subprocess.run(command, check=True))


def test_rocketmq_keeps_a_count_of_crashes_from_the_neighbours_that_share_its_slots(request):
    """Tokens that end alike have the same two slots."""
    killer, second, third = (digit * 16 + "0" * 14 + "07" for digit in "abc")
    name = os.urandom(8).hex()
    with Admin(shared_servers(request.config).url("rocketmq")) as admin:
        admin.client.queue(name)
        address = admin.address(name)

        def store_as_format_1_did(connection):
            topic, group = names.target(address.dead_letters), names.consumer_group(address)
            channel = connection.cluster.channel(connection.cluster.route(topic)[0].address)
            rocketmq_admin.set_offset(channel, group, topic, 1007, 0xAAAAAAAAAAAA * 256 + 2)

        def counts_after(token, count):
            admin.call(lambda connection: connection.set_tally(address, token, count))
            return admin.call(lambda it: [it.tally(address, each) for each in (killer, second, third)])

        admin.call(store_as_format_1_did)
        assert counts_after(second, 1) == [2, 1, 0]
        assert counts_after(third, 1) == [2, 0, 1]
        assert counts_after(second, 0) == [2, 0, 1]
        assert counts_after(killer, 3) == [3, 0, 1]
        assert counts_after(killer, 0) == [0, 0, 1]
        assert counts_after(third, 2) == [0, 0, 2]
        assert counts_after(third, 0) == [0, 0, 0]
        admin.call(lambda connection: connection.set_tally(address, killer, 1))
        assert counts_after(third, 1) == [1, 0, 1]
