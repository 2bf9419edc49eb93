"""RocketMQ under what an operator sets: rights, replicas and several masters."""

import os
import signal

import pytest
from rocketmq_rig import fetch

import unimq
from unimq.port import Address, StoredWeakly
from unimq.record import Record
from unimq.testing import eventually
from unimq_contract.support import dead, listen, until_marker
from unimq_rocketmq import names
from unimq_rocketmq.remoting import Code

pytestmark = pytest.mark.xdist_group("rocketmq")


def test_everything_works_with_the_documented_rights_and_nothing_created_by_the_broker(rig, port, caplog):
    with unimq.connect(rig.admin_url, dedup="") as mq:
        mq.queue("jobs")
        mq.queue("steps", ordered=True)
        for group in ("sms", "sms_signups"):
            mq.topic("signups").group(group)

    def fail_on_poison(message):
        assert message.text != "poison" or cured

    with unimq.connect(f"{rig.url}?heartbeat=1", dedup="memory://rights") as mq:
        queue, topic, cured = mq.queue("jobs"), mq.topic("signups"), False
        pairs = [(queue, queue), (topic, topic.group("sms", keys=["user.*"]))]
        heard = listen(topic.broadcast())
        inboxes = [listen(it, fail_on_poison, retry=unimq.Retry(times=1, delay=0.1)) for _, it in pairs]
        topic.publish("unwanted", key="other")
        for target, _ in pairs:
            for text, delay in [("twice", 0), ("twice", 0), ("late", 0.2), ("poison", 0)]:
                target.publish(text, id=text, key="user.new", delay=delay)
        assert [[(it.text, it.attempt) for it in dead(source)] for _, source in pairs] == [
            [("poison", 2)]
        ] * 2
        cured = True
        for (target, source), inbox in zip(pairs, inboxes, strict=True):
            assert source.dead_letters.replay() == 1
            inbox.wait(3)
            assert sorted(until_marker(inbox, target, key="user.new")) == ["late", "poison", "twice"]
            assert (source.depth(), source.dead_letters.depth()) == (0, 0)
        heard.wait_for("unwanted")

        steps = mq.queue("steps", ordered=True)
        steps.publish_many(unimq.Outgoing(n, order_key="k") for n in range(5))
        assert [step.json() for step in listen(steps).wait(5)] == list(range(5))
        with pytest.raises(unimq.Refused, match="must create the RocketMQ topic 'unimq%queue%missing'"):
            mq.queue("missing")
    with unimq.connect(rig.url, dedup="") as mq, pytest.raises(unimq.ConfigError, match="ordered=True"):
        mq.queue("steps")
    assert "retention" not in caplog.text

    connection = port(rig.url)
    for address in (Address("queue", "steps"), Address("group", "signups", "sms_signups")):
        connection.update_note(address, lambda _: "noted")
        connection.set_tally(address, "a" * 32, 1)
        assert (connection.note(address), connection.tally(address, "a" * 32)) == ("noted", 1)

    # A lease is renewed, runs out, and is renewed and acknowledged in the broker's topic for such messages.
    connection.send(address := rig.declare("lapses"), [Record("held", b"held")])
    for _ in range(2):
        consumer = port(f"{rig.url}?heartbeat=1")
        consumer.subscribe(address, 1)
        lease = (delivery := fetch(consumer, 1, 1)[0]).receipt
        eventually(
            lambda it=consumer, lease=lease, terms=lease.terms: it.fetch(1, 0.05) or lease.terms != terms
        )
        if delivery.redelivered:
            consumer.ack([lease])
            consumer.finish()
        consumer.close()
    assert lease.acked


def test_move_needs_only_the_one_further_right(rig, port, name):
    address, taken = rig.declare(name), []
    with rig.masters() as [channel]:
        rig.add_user(channel, "mover", ("Topic:rmq_sys_wheel_timer", "Sub"))
    connection = port(rig.url.replace("app:", "mover:"))
    connection.send(address, [Record("later", b"later", due=1 << 42)])
    connection.take_waiting(address, taken.extend)
    assert [record.id for record in taken] == ["later"]


def test_missing_group_is_named(rig, port):
    with pytest.raises(unimq.Refused, match="must create the RocketMQ consumer group 'unimq%group%missing'"):
        port(rig.url).update_note(Address("queue", "missing"), lambda _: "noted")
    with unimq.connect(rig.admin_url, dedup="") as mq, rig.masters() as [channel]:
        mq.topic("signups")
        channel.call(Code.DELETE_GROUP, {"groupName": names.BROADCAST_GROUP}).ok()
        with unimq.connect(rig.url, dedup="") as app, pytest.raises(unimq.Refused, match="'unimq%broadcast'"):
            app.topic("signups").broadcast()
        inbox = listen(mq.topic("signups").broadcast())
        assert until_marker(inbox, mq.topic("signups")) == []


def test_message_that_reaches_no_replica_fails_once_and_is_stored_once(rig, port, name):
    address = rig.declare(name)
    with unimq.connect(rig.url, dedup="", timeout=5) as mq, rig.set(totalReplicas=2, inSyncReplicas=2):
        for number in range(3):
            with pytest.raises(StoredWeakly, match="could not copy it to a replica"):
                mq.queue(name).publish(number)
        assert mq.queue(name).depth() == 3
        (connection := port(rig.url)).update_note(address, lambda old: old + "once")
        assert connection.note(address) == "once"


def test_part_of_a_batch_that_was_stored_is_not_sent_again_with_the_rest(rig, port, name):
    address, connection = rig.declare(name), port(rig.url)
    records = [Record("now", b"now"), Record("later", b"later", due=1 << 42)]
    with rig.set(timerCongestNumEachSlot=-1):
        for _ in range(3):
            with pytest.raises(unimq.Unavailable, match="flow control"):
                connection.send(address, records)
    assert connection.send(address, records) == {}
    assert connection.count(address, None) == 1
    with rig.set(timerWheelEnable="false"):
        [(index, error)] = connection.send(address, records).items()
    assert index == 1 and isinstance(error, unimq.Refused) and "timerWheelEnable=true" in str(error)


def test_master_that_is_down_stops_only_its_own_order_keys_and_notes(rig, port):
    """This one comes last, as it leaves the broker with a master that is down."""

    def refused_keys():
        records = [Record(str(n), b"x", order_key=str(n)) for n in range(40)]
        return set(port(rig.url).send(addresses[0], records))

    def note(address):
        return port(rig.url).note(address)

    def can_update(address):
        try:
            return not port(rig.url).update_note(address, lambda old: old + "b")
        except unimq.Unavailable as error:
            assert "needs the master 'broker-b'" in str(error)

    single = rig.declare("single", ordered=True)
    rig.server.add_master()
    with rig.masters() as [_, second]:
        rig.add_user(second)
    addresses = [rig.declare(f"spread-{n}", ordered=True) for n in range(6)]
    for address in [single, *addresses]:
        port(rig.url).update_note(address, lambda old: old + "a")
    keyed = port(rig.url)
    assert refused_keys() == set() == set(keyed.send(addresses[0], [Record("", b"x", order_key="k")]))

    os.kill(rig.server.pids[1], signal.SIGKILL)
    eventually(lambda: len(keyed.cluster.masters()) == 1)
    assert 0 < len(refused_keys()) < 40
    assert can_update(single) and note(single) == "ab"
    stuck = [address for address in addresses if not can_update(address)]
    assert 0 < len(stuck) < len(addresses)
    assert list(map(note, addresses)) == ["a" if address in stuck else "ab" for address in addresses]
    away = stuck[0]

    # The manual's steps for a master that is gone for good.
    with rig.masters() as [channel]:
        channel.call(Code.DELETE_TOPIC, {"topic": names.note_topic(away)}).ok()
        channel.call(Code.DELETE_GROUP, {"groupName": names.ORDER_GROUP, "cleanOffset": "true"}).ok()
    assert (note(away), refused_keys()) == ("", set())
