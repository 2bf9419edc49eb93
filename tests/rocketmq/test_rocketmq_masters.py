"""RocketMQ with two masters that have no replicas, and with a second cluster."""

import itertools
from contextlib import contextmanager

import pytest
from rocketmq_rig import Rig

import unimq
from unimq.port import Address
from unimq.testing import eventually, start
from unimq_contract.support import listen, until_marker
from unimq_rocketmq import names, sending
from unimq_rocketmq.remoting import Code, Status

pytestmark = pytest.mark.xdist_group("rocketmq-masters")

KEYS = [str(number) for number in range(16)]


@pytest.fixture(scope="module")
def server():
    with start("rocketmq", replicated="masters", settings={"brokerRole": "SYNC_MASTER"}) as server:
        yield server


def refusing(server):
    """It demands a replica that it does not have."""
    return Rig(server).set(enableSlaveActingMaster="true", totalReplicas=2, inSyncReplicas=2)


@contextmanager
def frozen(server):
    server.nodes[0].freeze()
    try:
        yield
    finally:
        server.nodes[0].thaw()


@contextmanager
def killed(server):
    server.nodes[0].kill()
    try:
        yield
    finally:
        server.nodes[0].restart()


def noted_on_the_first_master(connection, topic):
    def is_noted_there(group):
        connection.declare(address := Address("group", topic, group, ordered=True))
        connection.update_note(address, lambda _: "")
        connection.note(address)
        return connection.endpoint.memory["home", address.identity][0] == "broker-a"

    return next(filter(is_noted_there, (f"g{number}" for number in itertools.count())))


@pytest.mark.parametrize("absence", [refusing, frozen, killed])
def test_work_goes_on_without_one_master_and_its_share_follows(server, port, name, absence, monkeypatch):
    monkeypatch.setattr(sending, "_MESSAGES_PER_TURN", 1)
    group = noted_on_the_first_master(port(server.url), name)
    confirmed = {key: [] for key in KEYS}

    def publish_keyed(text):
        futures = {key: topic.submit(text, key="wanted", order_key=key) for key in KEYS}
        for key in (taken := [key for key in KEYS if not futures[key].exception()]):
            confirmed[key].append(futures[key].result())
        return taken

    def await_keyed(keys):
        eventually(lambda: {id for key in keys for id in confirmed[key]} <= {it.id for it in steps.messages})

    with unimq.connect(server.url, dedup=f"memory://{name}") as mq:
        topic, queue, unread = mq.topic(name), mq.queue(name), mq.queue(f"{name}-unread")
        jobs, steps = listen(queue), listen(topic.group(group, ordered=True, keys=["wanted"]))
        waiting = {unread.publish(number) for number in range(4)}
        assert publish_keyed("before") == KEYS
        with absence(server):
            sent = {queue.publish(number) for number in range(4)}
            sent |= set(queue.publish_many(unimq.Outgoing("unordered", order_key=key) for key in KEYS))
            eventually(lambda: sent <= {it.id for it in jobs.messages})
            spared = publish_keyed("during")
            assert 0 < len(spared) < len(KEYS)
            # To pass over these, the consumer must read the group's note.
            topic.publish_many(unimq.Outgoing("unwanted", key="other", order_key=key) for key in spared)
            assert publish_keyed("during") == spared
            await_keyed(spared)
            with unimq.connect(server.url, dedup="") as newcomer:
                newcomer.topic(name).group("late")
                newcomer.topic(name).publish("for late")
        eventually(lambda: publish_keyed("after") == KEYS)
        await_keyed(KEYS)
        for key, ids in confirmed.items():
            assert [it.id for it in steps.messages if it.id in ids] == ids, key
        assert {it.id for it in listen(unread).wait(4)} == waiting

        inbox = listen(topic.group("late"))
        eventually(lambda: {it.order_key for it in inbox.messages if it.text == "after"} == set(KEYS))
        assert "before" not in (texts := until_marker(inbox, topic)) and "for late" in texts


def test_client_keeps_to_one_cluster(server, name):
    """This one comes last, as it leaves the name server with two clusters."""

    def clusters_with_the_queue():
        def has_it(cluster):
            lookup = {"topic": names.target(Address("queue", name)), "lo": "false"}
            with Rig(server, f"?cluster={cluster}").masters() as channels:
                return any(it.call(Code.GET_TOPIC, lookup).status == Status.OK for it in channels)

        return list(filter(has_it, ["DefaultCluster", "Other"]))

    with unimq.connect(server.url, dedup="") as running:
        server.add_master(brokerClusterName="Other")
        running.queue(name).publish("ours")
        assert clusters_with_the_queue() == ["DefaultCluster"]
        with pytest.raises(unimq.ConfigError, match=r"several clusters: DefaultCluster, Other.*cluster=NAME"):
            unimq.connect(server.url, dedup="")
        with pytest.raises(unimq.ConfigError, match=r"'Typo'.*one of: DefaultCluster, Other"):
            unimq.connect(f"{server.url}?cluster=Typo", dedup="")

        with unimq.connect(f"{server.url}?cluster=Other", dedup="") as other:
            other.queue(name).publish_many(["theirs", "too"])
            assert (running.queue(name).depth(), other.queue(name).depth()) == (1, 2)
            other.queue(name).delete()
        assert clusters_with_the_queue() == ["DefaultCluster"]
        assert running.queue(name).depth() == 1
