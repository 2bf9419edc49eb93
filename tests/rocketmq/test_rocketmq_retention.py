"""What RocketMQ's retention must not take, and the report of what it has taken."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from rocketmq_rig import fetch

import unimq
from unimq.port import Deadline
from unimq.record import Record
from unimq.testing import eventually
from unimq_contract.support import bury, dead, fail
from unimq_rocketmq import admin, doctor, names
from unimq_rocketmq.leases import Reader
from unimq_rocketmq.remoting import Code

pytestmark = pytest.mark.xdist_group("rocketmq")

HAD_IN_TIME = range(4000, 4008)


def test_note_outlasts_retention_and_a_writer_that_dies(rig, port, name):
    address, connection, text = rig.declare(name), port(rig.url), os.urandom(300).hex()
    for note in ("old", text):
        connection.update_note(address, lambda _, note=note: note)
    with rig.masters() as [channel]:
        topic, group = names.note_topic(address), names.note_group(address)
        # The first offset that the next version would write.
        admin.set_offset(channel, group, topic, 2_000_000, 3 << 40 | 20)
        rig.expire(connection)
        eventually(
            lambda: channel.call(Code.MIN_OFFSET, {"topic": topic, "queueId": 0}).fields["offset"] == "2"
        )
    assert port(rig.url).note(address) == text
    connection.update_note(address, lambda old: old + "!")
    assert port(rig.url).note(address) == text + "!"


def losses_of(connection, address, prefetch=32):
    connection.subscribe(address, prefetch)
    for _ in range(3):
        connection.ack([delivery.receipt for delivery in connection.fetch(prefetch, 0.01)])
    connection.finish()
    return [(loss.messages, loss.dead) for loss in connection.losses()]


def test_what_retention_took_is_reported_once_with_its_size(rig, port, name):
    def findings():
        found = doctor.checks(port(rig.admin_url))
        return [(it.check, it.status, it.detail.split()[0]) for it in found if name in it.check]

    with unimq.connect(rig.admin_url, dedup="") as mq:
        topic, queue = mq.topic(name), mq.queue(name)
        topic.publish_many(range(4))
        group = topic.group("g")
        bury(queue, queue, range(3))
        queue.publish_many(range(5))
        topic.publish_many(range(7))
        rig.expire(port(rig.url), queue._address, queue._address.dead_letters)
        eventually(lambda: group.depth() == 0)
        queue.publish("survives")
        late = topic.group("late")

    checks = [f"retention of {it}" for it in (queue._address, queue._address.dead_letters, group._address)]
    assert findings() == list(zip(checks, ["failed"] * 3, "537", strict=True))
    with ThreadPoolExecutor() as pool:
        reports = pool.map(losses_of, [port(rig.url) for _ in range(4)], [queue._address] * 4)
        assert sorted(loss for report in reports for loss in report) == [(3, True), (5, False)]
    assert [losses_of(port(rig.admin_url), it._address) for it in (queue, group, late, group)] == [
        [],
        [(7, False)],
        [],
        [],
    ]
    assert findings() == list(zip(checks, ["warning"] * 3, "537", strict=True))


def skip(rig, address):
    """Poll, which takes the group past what has been deleted."""
    with rig.masters() as [channel]:
        reader = Reader(channel, names.consumer_group(address), names.target(address), "")
        channel.wait(reader.pop(1, 5, 0, ordered=False))


def oldest(rig, address):
    with rig.masters() as [channel]:
        place = {"topic": names.target(address), "queueId": 0}
        return int(channel.call(Code.MIN_OFFSET, place).fields["offset"])


def test_loss_is_reported_though_a_poll_has_skipped_it(rig, port, name):
    address, consumer = rig.declare(name), port(f"{rig.url}?heartbeat=1")
    port(rig.url).send(address, [Record(str(n), b"x") for n in range(10)])
    eventually(lambda: port(rig.url).count(address, None) == 10)
    consumer.subscribe(address, 2)
    consumer.ack([delivery.receipt for delivery in fetch(consumer, 2, 2)])
    consumer.give_back([])
    rig.expire(connection := port(rig.url), address)
    skip(rig, address)
    assert connection.count(address, None) == 0
    consumer.ping()
    [loss] = eventually(lambda: consumer.fetch(0, 0.05) or consumer.losses())
    assert loss.messages == 8


def test_no_loss_is_reported_of_what_others_took_during_a_slow_look(rig, port, name):
    address, slow = rig.declare(name), port(rig.url)
    port(rig.url).send(address.dead_letters, [Record(str(n), b"x") for n in range(10)])
    eventually(lambda: slow.count(address.dead_letters, None) == 10)
    slow.subscribe(address, 0)
    slow.fetch(0, 0)
    with unimq.connect(rig.url, dedup="") as mq:
        assert mq.queue(name).dead_letters.purge() == 10
    rig.expire(slow)
    eventually(lambda: oldest(rig, address.dead_letters) == 10)
    slow.finish()
    assert slow.losses() == []


def test_loss_leaves_out_what_other_consumers_had_in_time(rig, port, name):
    def has_told(offset):
        with rig.masters() as [channel]:
            group, topic = names.consumer_group(address), names.target(address)
            return offset in admin.get_offsets(channel, group, topic, HAD_IN_TIME)

    def look_until(consumer, offset):
        consumer.ping()
        eventually(lambda: consumer.fetch(0, 0.05) or has_told(offset))
        consumer.finish()
        assert consumer.losses() == []

    address, (first, second) = rig.declare(name), [port(f"{rig.url}?heartbeat=2") for _ in range(2)]
    port(rig.url).send(address, [Record(str(n), b"x") for n in range(10)])
    eventually(lambda: port(rig.url).count(address, None) == 10)
    for consumer, share in (first, 2), (second, 5):
        consumer.subscribe(address, share)
        consumer.ack([delivery.receipt for delivery in fetch(consumer, share, share)])
        consumer.give_back([])
    rig.expire(port(rig.url), address)
    skip(rig, address)
    # They take turns, as a look that is driven from here is too slow to beat the other's wait.
    look_until(first, 2)
    look_until(second, 7)
    first.ping()
    [loss] = eventually(lambda: first.fetch(0, 0.05) or first.losses())
    assert loss.messages == 3


def test_dead_letters_outlast_retention_in_order_while_consumers_run(rig, port, name, caplog):
    def offset():
        return admin.get_offset(channel, names.consumer_group(address), names.target(address.dead_letters), 0)

    address = rig.declare(name)
    with (
        unimq.connect(f"{rig.admin_url}?heartbeat=1", dedup="") as mq,
        rig.masters() as [channel],
        rig.set(fileReservedTime=0),
    ):
        queue, fields = mq.queue(name), lambda letters: [(it.id, it.body, it.failed_at) for it in letters]
        bury(queue, queue, range(80))
        before = fields(dead(queue, 80))
        rig.end_the_log_file()
        moved = (offset() or 0) + 80
        with queue.consume(fail), queue.consume(fail):

            def has_moved():
                assert fields(queue.dead_letters.peek(500)) == before
                assert queue.dead_letters.depth() == 80
                return (offset() or 0) >= moved

            eventually(has_moved)
            rig.delete_ended_files()
            assert fields(queue.dead_letters.peek(500)) == before

            # Whoever takes letters keeps them still.
            (reader := port(rig.url)).subscribe(address.dead_letters, 0)
            held_at, still = offset(), Deadline(2.5)
            eventually(lambda: reader.fetch(0, 0.05) or not still.left)
            assert offset() == held_at
            reader.finish()
            assert queue.dead_letters.purge([id for id, *_ in before[40:]]) == 40
            assert fields(queue.dead_letters.peek(500)) == before[:40]
    assert "retention" not in caplog.text and "lost" not in caplog.text
