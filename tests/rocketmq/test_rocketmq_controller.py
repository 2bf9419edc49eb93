"""RocketMQ as a master and a replica under a controller."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from rocketmq_rig import Rig, fetch
from test_cli_doctor import doctor

import unimq
from unimq.port import Address
from unimq.record import Record, now_ms
from unimq.testing import eventually, start
from unimq_contract.support import NEVER, dead, fail, listen, until_marker
from unimq_rocketmq import admin, names
from unimq_rocketmq.batching import batches
from unimq_rocketmq.remoting import Code

pytestmark = pytest.mark.xdist_group("rocketmq-controller")

TIMER_CHECKPOINT, UNREGISTER_BROKER = 60, 104


@pytest.fixture(scope="module")
def shared_server():
    with start("rocketmq", replicated=True) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.thaw()
    for node in shared_server.nodes:
        if not node.is_running:
            node.restart()
    shared_server.wait_until(shared_server.ping)
    return shared_server


def step(text, **fields):
    return Record(text, text.encode(), order_key="k", published_at=now_ms(), **fields)


def timers_of_its_master(replica):
    """How far its master has got in the log of timers, as a replica hears every 3 s."""
    return int.from_bytes(replica.call(TIMER_CHECKPOINT).ok().body[24:32])


def await_successor(server, node):
    def has_one():
        with suppress(unimq.Unavailable):
            return server.leader() is not node

    eventually(has_one)


def test_declaring_leaves_no_term_empty(server, port, name):
    """This one comes first, while nothing is stored. The successor of an empty term gets none of its own."""
    (connection := port(server.url)).declare(Address("topic", name))
    log = connection.cluster.channel(*connection.cluster.masters().values()).call(Code.EPOCHS).json()
    assert log["epochList"][-1]["startOffset"] < log["maxOffset"]


def test_doctor_passes_only_a_master_that_waits_for_its_replica(server):
    assert doctor("--url", server.url)[1]["loss of a node"] == "ok"
    with Rig(server).set(allAckInSyncStateSet="false"):
        assert doctor("--url", server.url)[1]["loss of a node"] == "warning"


@pytest.mark.parametrize(("ahead", "status"), [(0, "ok"), (7200, "warning"), (-7200, "warning")])
def test_doctor_reads_the_masters_clock(server, monkeypatch, ahead, status):
    monkeypatch.setattr("unimq.diagnostics.now_ms", lambda: now_ms() + ahead * 1000)
    eventually(lambda: doctor("--url", server.url)[1]["clock of broker-a"] == status)


def test_running_client_keeps_its_master_while_the_name_server_lists_only_the_replica(server, port, name):
    """So it is after a name server's restart, for up to 30 s, if the replica registers first."""
    (connection := port(server.url)).declare(address := Address("queue", name))
    connection.update_note(address, lambda _: "noted")
    cluster = connection.cluster
    [(master, at)] = cluster.masters().items()

    def is_unlisted():
        fields = {"brokerName": master, "brokerAddr": at, "brokerId": 0, "clusterName": "DefaultCluster"}
        cluster.name_servers.ask(UNREGISTER_BROKER, **fields).ok()
        with suppress(unimq.Unavailable):
            return not cluster.masters()
        return True

    # Setting this makes the master register again at the end.
    with Rig(server).set(brokerPermission=6):
        eventually(is_unlisted)
        connection.ping()
        assert connection.note(address) == "noted"
        assert connection.send(address, [step("sent")]) == {}


def test_publish_waits_out_a_frozen_replica_and_is_stored_once(server, name):
    [replica] = [node for node in server.nodes if node is not server.leader()]
    with unimq.connect(server.url, dedup="") as mq:
        queue = mq.queue(name)
        replica.freeze()
        queue.publish("once")
        assert until_marker(listen(queue), queue) == ["once"]


@contextmanager
def confirmation_that_is_heard_afterwards(connection, address):
    """A client cannot tell it from one that the master gave as it thawed, which only a race brings about."""
    connection.declare(address)
    channel = connection.cluster.channel(*connection.cluster.masters().values())
    wait, is_confirmed, may_go_on = channel.wait, threading.Event(), threading.Event()

    def wait_and_stall(request):
        reply = wait(request).ok()
        is_confirmed.set()
        may_go_on.wait()
        return reply

    channel.wait = wait_and_stall
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(connection.send, address, [Record("late", b"late", published_at=now_ms())])
        try:
            eventually(is_confirmed.is_set)
            yield
        finally:
            may_go_on.set()
    with pytest.raises(unimq.Unavailable, match="no longer the master"):
        sent.result()


def test_running_client_leaves_a_frozen_master_and_loses_nothing_when_it_thaws(server, port, name):
    with unimq.connect(server.url, dedup=f"memory://{name}") as mq:
        queue, topic = mq.queue(name, ordered=True), mq.topic(name)
        inbox, heard = listen(queue), listen(topic.broadcast())
        # This one does not notice the failover, and talks to the old master when that thaws.
        (sleeper := port(server.url)).send(Address("queue", name), [step("1")])
        with confirmation_that_is_heard_afterwards(port(server.url), Address("queue", f"{name}-late")):
            (old := server.leader()).freeze()
            topic.publish("meanwhile")
            queue.publish("2", order_key="k")
        inbox.wait_for("2")
        heard.wait_for("meanwhile")
        old.thaw()

        def is_confirmed():
            with suppress(unimq.Unavailable):
                return sleeper.send(Address("queue", name), [step("3")]) == {}

        eventually(is_confirmed)
        assert until_marker(inbox, queue, order_key="k") == ["1", "2", "3"]


@contextmanager
def timers_that_the_replica_has_skipped(server, port, name):
    address, old = Address("queue", name), server.leader()
    (connection := port(server.url)).declare(address)
    channel, topic = connection.cluster.channel(*connection.cluster.masters().values()), names.target(address)
    old.freeze()
    # It takes these when it thaws, and then discards them.
    for batch in batches([step("doomed", due=now_ms() + 60_000)] * 200, range(200)):
        batch.send(channel, topic, 0)
    await_successor(server, old)
    with unimq.connect(server.url, dedup="") as mq:
        ids = (queue := mq.queue(name)).publish_many(unimq.Outgoing(n, delay=11) for n in range(20))
        inbox = listen(queue)
        old.thaw()
        server.wait_until(server.ping)
        eventually(lambda: timers_of_its_master(channel) == admin.max_offset(channel, names.TIMERS))
        yield
        inbox.wait(len(ids))
        assert sorted(until_marker(inbox, queue), key=int) == [str(n) for n in range(20)]


@contextmanager
def what_is_declared_and_confirmed_at_the_last_moment(server, port, name):
    leased = Address("queue", f"{name}-leased")
    with unimq.connect(server.url, dedup="") as mq:
        topic = mq.topic(name)
        failing = topic.group("failing")
        with listen(failing, fail, retry=NEVER).consumer:
            topic.publish("buried")
            dead(failing)
        topic.group("unused")
        topic.publish("kept")
        mq.queue(name, ordered=True).publish_many(unimq.Outgoing(text, order_key="k") for text in "123")
        mq.queue(leased.name).publish("leased")
        (holder := port(f"{server.url}?heartbeat=1")).subscribe(leased, 1)
        fetch(holder, 1, 1)
        holder.update_note(leased, lambda _: "noted")
        mq.queue(f"{name}-later").publish("delayed", delay=1)
    yield
    assert port(server.url).note(leased) == "noted"
    with unimq.connect(server.url, dedup="") as mq:
        topic, queue = mq.topic(name), mq.queue(name, ordered=True)
        topic.publish("after")
        assert [letter.text for letter in dead(topic.group("failing"))] == ["buried"]
        (unused := listen(topic.group("unused"))).wait(2)
        assert sorted(until_marker(unused, topic)) == ["after", "kept"]
        assert until_marker(listen(queue), queue, order_key="k") == ["1", "2", "3"]
        listen(mq.queue(f"{name}-later")).wait_for("delayed")
        listen(mq.queue(leased.name)).wait_for("leased")


def test_nothing_is_lost_with_a_killed_master(server, port, name):
    """One kill serves both, as a restart takes a quarter of a minute."""
    with (
        timers_that_the_replica_has_skipped(server, port, f"{name}-timers"),
        what_is_declared_and_confirmed_at_the_last_moment(server, port, name),
    ):
        (old := server.leader()).kill()
        await_successor(server, old)
    assert doctor("--url", server.url)[1]["loss of a node"] == "warning"
