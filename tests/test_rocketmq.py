"""What only RocketMQ's adapter has to get right: leases, rights, replicas, retention and several masters."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

import unimq
from unimq._engine.connections import Connector
from unimq.port import Address, Deadline, StoredWeakly
from unimq.record import Record
from unimq.testing import eventually, start
from unimq_contract.support import bury, dead, fail, listen, until_marker
from unimq_pytest import shared_servers
from unimq_rocketmq import admin, doctor, names
from unimq_rocketmq.leases import Reader
from unimq_rocketmq.remoting import Code

pytestmark = pytest.mark.xdist_group("rocketmq")

UPDATE_SETTINGS, CREATE_USER, CREATE_ACL = 25, 3001, 3006
LOG_FILE = 1 << 20
HAD_IN_TIME = range(4000, 4008)
SETTINGS = {
    "autoCreateTopicEnable": False,
    "autoCreateSubscriptionGroup": False,
    "brokerRole": "SYNC_MASTER",
    "slaveTimeout": 50,
    "mappedFileSizeCommitLog": LOG_FILE,
    "cleanResourceInterval": 50,
    "deleteCommitLogFilesInterval": 0,
    "diskMaxUsedSpaceRatio": 95,
    "deleteWhen": "99",
}


class Rig:
    """A broker set up as in production, with an administrator and a user who has the documented rights."""

    def __init__(self, server):
        self.server, self.admin_url = server, server.url
        self.url = server.url.replace("root:secret", "app:pw")

    @contextmanager
    def masters(self):
        with closing(Connector(self.admin_url).open(Deadline(60))) as connection:
            yield [connection.cluster.channel(it) for _, it in sorted(connection.cluster.masters().items())]

    def add_user(self, channel, user="app", *more_rights):
        manual = (Path(__file__).parents[1] / "docs/rocketmq.md").read_text("utf-8")
        rights = re.findall(r"^\| `((?:Topic|Group):.*?)` \| (.*) \|$", manual, re.M)
        get = ["Get"] if (self.server.options.version or "").startswith("5.3") else []
        entries = [
            {"resource": resource, "actions": re.findall(r"\w+", actions) + get, "decision": "Allow"}
            for resource, actions in [*rights, *more_rights]
        ]
        login = {"username": user, "password": "pw", "userType": "Normal"}
        acl = {"subject": f"User:{user}", "policies": [{"policyType": "Custom", "entries": entries}]}
        channel.call(CREATE_USER, {"username": user}, json.dumps(login).encode()).ok()
        channel.call(CREATE_ACL, {"subject": f"User:{user}"}, json.dumps(acl).encode()).ok()

    @contextmanager
    def set(self, **settings):
        def update(values):
            lines = "\n".join(f"{name}={values[name]}" for name in settings)
            channel.call(UPDATE_SETTINGS, body=lines.encode()).ok()

        with self.masters() as [channel, *_]:
            before = admin.settings(channel)
            update(settings)
            try:
                yield
            finally:
                update(before)

    def declare(self, name, **options):
        with unimq.connect(self.admin_url, dedup="") as mq:
            return mq.queue(name, **options)._address

    def end_the_log_file(self):
        with unimq.connect(self.admin_url, dedup="") as mq:
            for _ in range(2):
                mq.queue("filler").publish(bytes(LOG_FILE * 6 // 10))

    def delete_ended_files(self):
        hours = ";".join(map(str, range(24)))
        files = self.server.folder / "broker-a/store/commitlog"
        with self.masters() as [channel, *_], self.set(fileReservedTime=0, deleteWhen=hours):
            last = int(admin.statistics(channel)["commitLogMaxOffset"]) // LOG_FILE * LOG_FILE
            eventually(lambda: min(int(file.name) for file in files.iterdir()) >= last)

    def expire(self, connection, *addresses):
        """Have retention delete all that is stored, and wait until it shows in these."""
        self.end_the_log_file()
        self.delete_ended_files()
        eventually(lambda: not any(connection.count(address, None) for address in addresses))


@pytest.fixture(scope="module")
def rig():
    with start("rocketmq", credentials=("root", "secret"), settings=SETTINGS) as server:
        rig = Rig(server)
        with rig.masters() as [channel]:
            rig.add_user(channel)
        yield rig


@pytest.fixture
def name():
    return os.urandom(6).hex()


@pytest.fixture
def port():
    """Opens the adapter's own connections."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(Connector(url).open(Deadline(90))))


def fetch(connection, prefetch, count):
    deliveries = []
    eventually(lambda: deliveries.extend(connection.fetch(prefetch, 0.05)) or len(deliveries) >= count)
    return deliveries


def bodies(deliveries):
    return [delivery.record.body.decode() for delivery in deliveries]


def test_what_is_given_back_returns_at_once_and_what_is_kept_stays_leased(request, port, name):
    url = shared_servers(request.config).url("rocketmq")
    with unimq.connect(url, dedup="") as mq:
        queue = mq.queue(name)
        queue.publish_many(["kept", "a", "b"])
        busy, idle = port(f"{url}?heartbeat=1"), port(url)
        busy.subscribe(queue._address, 32)
        kept = fetch(busy, 32, 3)[0].receipt
        busy.give_back([kept])
        # The poll that was out takes these first.
        queue.publish("c")
        idle.subscribe(queue._address, 32)
        others, first_terms = [], kept.terms

        def others_have_them_and_the_lease_is_renewed():
            assert busy.fetch(0, 0.02) == []
            others.extend(idle.fetch(32, 0.02))
            return len(others) >= 3 and kept.terms != first_terms

        eventually(others_have_them_and_the_lease_is_renewed)
        assert sorted(bodies(others)) == ["a", "b", "c"]
        assert not any(delivery.redelivered for delivery in others)
        idle.ack([delivery.receipt for delivery in others])
        idle.finish()
        queue.publish_many(["d", "e"])
        [resumed] = fetch(busy, 1, 1)
        busy.ack([kept, resumed.receipt])
        assert sorted(bodies([resumed, *fetch(busy, 1, 1)])) == ["d", "e"]


def test_dead_letters_that_are_given_back_keep_their_place(request, port, name):
    url = shared_servers(request.config).url("rocketmq")
    with unimq.connect(url, dedup="") as mq:
        queue = mq.queue(name)
        bury(queue, queue, ["kept", "a", "b"])
        order = [letter.text for letter in queue.dead_letters.peek()]
        busy = port(url)
        busy.subscribe(queue._address.dead_letters, 32)
        kept = fetch(busy, 32, 3)[0].receipt
        busy.give_back([kept])
        busy.ack([kept])
        (idle := port(url)).subscribe(queue._address.dead_letters, 32)
        assert bodies(eventually(lambda: busy.fetch(0, 0.02) or idle.fetch(32, 0.02))) == order[1:]
        assert busy.fetch(0, 0) == []


def test_note_is_never_where_the_broker_puts_another_groups_lapsed_messages():
    plain, tricky = Address("group", "orders", "billing"), Address("group", "orders", "billing_orders")
    assert names.note_topic(tricky) != names.lapsed_topic(names.consumer_group(plain), "orders")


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


def test_master_that_is_down_stops_only_its_own_order_keys_and_notes(rig, port):
    """This one comes last, as it leaves the broker with a master that is down."""

    def refused_keys():
        records = [Record(str(n), b"x", order_key=str(n)) for n in range(40)]
        return set(port(rig.url).send(addresses[0], records))

    def note(address):
        try:
            return port(rig.url).note(address)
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
    notes = {address: note(address) for address in addresses}
    assert set(notes.values()) == {"a", None} and note(single) == "a"
    for address, text in notes.items():
        if text:
            port(rig.url).update_note(address, lambda old: old + "b")
            assert note(address) == "ab"
        else:
            with pytest.raises(unimq.Unavailable, match="broker-b"):
                port(rig.url).update_note(address, lambda old: old + "b")
            away = address

    # The manual's steps for a master that is gone for good.
    with rig.masters() as [channel]:
        channel.call(Code.DELETE_TOPIC, {"topic": names.note_topic(away)}).ok()
        channel.call(Code.DELETE_GROUP, {"groupName": names.ORDER_GROUP, "cleanOffset": "true"}).ok()
    assert (note(away), refused_keys()) == ("", set())
