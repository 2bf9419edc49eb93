"""RabbitMQ as three nodes, of the version that is first on PATH. `scripts/test-rabbitmq4` puts 4.x there."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from urllib.parse import urlsplit

import pytest
from test_rabbitmq_delays import fail_once

import unimq
import unimq.aio
from unimq._engine.connections import Connector
from unimq.port import Address, Deadline
from unimq.record import Record, now_ms
from unimq.testing import eventually, start
from unimq_contract.support import bury, dead, listen, until_marker
from unimq_pytest import shared_servers
from unimq_rabbitmq.doctor import checks
from unimq_rabbitmq.locks import turn_at

pytestmark = [pytest.mark.xdist_group("rabbitmq cluster"), pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def shared_cluster():
    with start("rabbitmq", replicated=True) as server:
        yield server


@pytest.fixture
def cluster(shared_cluster):
    """A queue is led by the node that its creator is connected to, which is the URL's first."""
    shared_cluster.thaw()
    if len(down := [node for node in shared_cluster.nodes if not node.is_running]) > 1:
        shared_cluster.restart()
    elif down:
        down[0].restart()
    return shared_cluster


@pytest.fixture
def name():
    return os.urandom(8).hex()


def url_of(server, *order):
    login, _, hosts = (parts := urlsplit(server.url)).netloc.rpartition("@")
    return parts._replace(netloc=f"{login}@{','.join(hosts.split(',')[n] for n in order)}").geturl()


def connect(server, *order, **options):
    return unimq.connect(url_of(server, *order), dedup="", **options)


def connection_to(server, *order):
    return closing(Connector(url_of(server, *order)).open(Deadline(120)))


def findings(url):
    with closing(Connector(url).open(Deadline(60))) as connection:
        return {finding.check: finding.status for finding in checks(connection)}


def test_calls_that_meet_a_dead_leader_wait_for_the_next(cluster, name):
    """Each has a client of its own on another node, so that it meets the election and no lost connection."""
    bodies, address = [str(n) for n in range(200)], Address("queue", f"{name}-deep")
    with connect(cluster, 0, 1, 2) as creator, connection_to(cluster, 0) as noter:
        creator.topic(name).group("g", ordered=True)
        creator.queue(name, ordered=True)
        creator.queue(address.name).publish_many(bodies)
        noter.update_note(address, lambda _: "kept")

    async def publish_in_asyncio():
        async with unimq.aio.connect(cluster.url, dedup="") as aio:
            await aio.topic(name).publish("asyncio")

    with (
        connect(cluster, 1, 2, 0) as one,
        connect(cluster, 1) as behind_one_address,
        connect(cluster, 2, 1, 0) as counter,
        connection_to(cluster, 2, 1, 0) as noter,
        ThreadPoolExecutor(8) as pool,
    ):
        queue, group = one.queue(name, ordered=True), one.topic(name).group("g", ordered=True)
        topic, deep = behind_one_address.topic(name), counter.queue(address.name)
        inboxes = listen(queue), listen(group)
        cluster.nodes[0].kill()
        calls = [
            pool.submit(deep.depth),
            pool.submit(queue.publish_many, bodies),
            pool.submit(topic.publish_many, bodies),
            pool.submit(asyncio.run, publish_in_asyncio()),
        ]
        depth, *_ = [call.result() for call in calls]
        assert depth == len(bodies)
        assert noter.note(address) == "kept"
        for inbox, target in zip(inboxes, (queue, topic), strict=True):
            texts = until_marker(inbox, target)
            assert list(dict.fromkeys(filter(str.isdigit, texts))) == bodies
        assert "asyncio" in texts


def test_nothing_waits_for_what_a_dead_node_had_to_itself(cluster, name):
    """Those are classic queues: for dropped messages, a deep peek's tally, a lock, and once a broadcast."""
    with connect(cluster, 0, 1, 2) as local, connection_to(cluster, 0) as peeker:
        queue = local.queue(name)
        bury(queue, queue, range(101))
        dead(queue, 101)
        broadcast = listen(local.topic(name).broadcast())
        with suppress(unimq.Unavailable), turn_at(peeker.session, Address("queue", name).dead_letters):
            cluster.nodes[0].kill()

        # 4.x takes a minute to give up on such a queue.
        with unimq.connect(f"{cluster.url}?heartbeat=2", dedup="", timeout=20) as mq:
            queue, topic = mq.queue(name), mq.topic(name)
            group = topic.group("new")
            assert until_marker(listen(group), topic) == []
            eventually(lambda: topic.publish("heard") and "heard" in [m.text for m in broadcast.messages])
            inbox = listen(queue)
            assert until_marker(inbox, queue) == until_marker(inbox, queue) == []
            assert inbox.consumer.health()
            inbox.consumer.close()
            assert len(queue.dead_letters.peek(101)) == 101
    found = findings(cluster.url)
    assert (found["loss of a node"], found["dropped messages"]) == ("ok", "not checked")
    group_queue = f'rabbit_amqqueue:lookup(rabbit_misc:r(<<"/">>, queue, <<"{name}/new">>))'
    members = cluster.ctl("eval", f"{{ok, Q}} = {group_queue}, amqqueue:get_type_state(Q).")
    assert members.count("@localhost") == 3


def test_retries_and_delays_go_on_in_every_queue_past_a_dead_leader(cluster, name):
    """The broker's workers stall in only some queues: those in which they first send during the election."""

    def targets(mq):
        return [*(mq.queue(f"{name}-{n}") for n in range(5)), mq.topic(name)]

    def send(mq):
        return [
            set(each.publish_many([unimq.Outgoing("delayed", delay=1), "retried"] * 40))
            for each in targets(mq)
        ]

    def have_come(sent):
        handled = ({message.id for message in inbox.messages} for inbox in inboxes)
        return all(ids <= got for ids, got in zip(sent, handled, strict=True))

    with connect(cluster, 0, 1, 2) as mq:
        *queues, topic = targets(mq)
        inboxes = [
            listen(each, fail_once, retry=unimq.Retry(delay=1)) for each in (*queues, topic.group("g"))
        ]
        first = send(mq)
        eventually(lambda: have_come(first))
        before = send(mq)
        cluster.nodes[0].kill()
        with connect(cluster, 1, 2) as other:
            after = send(other)
        eventually(lambda: have_come(before) and have_come(after))
        eventually(lambda: all(inbox.consumer.health() for inbox in inboxes))


def test_client_leaves_a_frozen_follower_and_goes_on(cluster, name):
    """Until the cluster gives up on that node, it sends it a window of messages."""
    with connect(cluster, 0, 1, 2) as creator:
        listen(creator.topic(name).group("g"))
    with connect(cluster, 2, 0, 1, timeout=25) as mq, connection_to(cluster, 0, 1, 2) as elsewhere:
        topic, _ = mq.topic(name), mq.queue(led_there := f"{name}-led")
        inbox = listen(topic.group("g"), prefetch=1)
        cluster.nodes[2].freeze()
        # This channel would go on waiting after the election, so the core is told to try another.
        with pytest.raises(unimq.Unavailable, match="waits for a node"):
            elsewhere.send(Address("queue", led_there), [Record("id", b"", published_at=1)])
        ids = topic.publish_many(range(50))
        eventually(lambda: inbox.messages, timeout=25)
        cluster.nodes[2].thaw()
        eventually(lambda: {message.id for message in inbox.messages} == set(ids))


def test_full_queue_or_group_is_still_a_refusal_and_is_not_tried_for_each_message(cluster, name):
    cluster.ctl("set_policy", name, f"^{name}(/full)?$", json.dumps({"max-length": 2}))
    with connect(cluster, 0, 1, 2) as mq:
        queue, topic = mq.queue(name), mq.topic(name)
        topic.group("full")
        for target in (queue, topic):
            with pytest.raises(unimq.Refused, match="length limit"):
                for number in range(20):
                    target.publish(number)
        other = topic.group("other")
        with pytest.raises(unimq.Refused, match="length limit"):
            topic.publish("once")
        for source in (queue, topic.group("full")):
            source.purge()
        assert until_marker(listen(other), topic) == ["once"]
        assert until_marker(listen(queue), queue) == []


def test_doctor_counts_only_different_nodes_of_one_cluster(cluster, request):
    another = urlsplit(shared_servers(request.config).url("rabbitmq")).netloc.rpartition("@")[2]
    verdicts = {
        cluster.url: "ok",
        url_of(cluster, 0): "not checked",
        url_of(cluster, 0, 0): "not checked",
        url_of(cluster, 0).removesuffix("/") + f",{another}": "warning",
    }
    assert {url: findings(url)["loss of a node"] for url in verdicts} == verdicts


@pytest.mark.parametrize(("ahead", "status"), [(0, "ok"), (7200, "warning"), (-7200, "warning")])
def test_doctor_reads_the_brokers_clock(cluster, monkeypatch, ahead, status):
    monkeypatch.setattr("unimq.diagnostics.now_ms", lambda: now_ms() + ahead * 1000)
    assert findings(cluster.url)["clock of RabbitMQ"] == status


def test_topic_outwaits_a_longer_refusal_while_a_node_is_down(cluster, name):
    """A client cannot tell this from a slow election."""
    cluster.ctl("set_policy", name, f"^{name}/full$", json.dumps({"max-length": 1}))
    with connect(cluster, 0, 1, 2) as mq, connect(cluster, 1) as other, ThreadPoolExecutor() as pool:
        topic, full = mq.topic(name), other.topic(name).group("full")
        inbox = listen(other.topic(name).group("other"))
        # A quorum queue takes one more than its limit.
        for _ in range(2):
            topic.publish("filling")
        cluster.nodes[2].kill()
        publishing = pool.submit(topic.publish, "held")
        eventually(lambda: inbox.texts.count("held") >= 4 or publishing.done())
        full.purge()
        assert publishing.result() == inbox.wait_for("held").id


def test_without_a_majority_nothing_is_called_full_or_empty(cluster, name):
    with connect(cluster, 0, 1, 2) as creator:
        creator.topic(name).group("g")
        creator.queue(name).publish("there")
    with connect(cluster, 2, 1, 0, timeout=6) as mq, ThreadPoolExecutor() as pool:
        queue, topic = mq.queue(name), mq.topic(name)
        for index in (1, 0):
            cluster.nodes[index].kill()
        for call in [pool.submit(queue.depth), pool.submit(topic.publish, "x")]:
            assert isinstance(call.exception(), unimq.Unavailable)
