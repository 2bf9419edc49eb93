"""RabbitMQ under what an operator sets: permissions, policies, timeouts and alarms."""

import json
import logging
import re
import threading
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import unimq
from unimq._engine.connections import Connector
from unimq.admin import Admin
from unimq.port import Address, Deadline
from unimq.record import new_id
from unimq.testing import eventually, start
from unimq_contract.support import NEVER, bury, dead, fail, listen, until_marker
from unimq_pytest import shared_servers
from unimq_rabbitmq import doctor
from unimq_rabbitmq.session import Session

pytestmark = pytest.mark.xdist_group("rabbitmq operations")


@pytest.fixture(scope="module")
def rabbitmq():
    with start("rabbitmq") as server:
        yield server


def connection_to(server, timeout=60):
    return closing(Connector(server.url).open(Deadline(timeout)))


def test_documented_permissions_are_enough_for_everything(rabbitmq, request, caplog):
    page = (Path(__file__).parent.parent / "docs/rabbitmq.md").read_text()
    rights = dict(re.findall(r"^(configure|write|read) +(\^\S+)$", page, re.MULTILINE))
    rabbitmq.ctl("add_user", "app", "pw")
    rabbitmq.ctl("set_permissions", "app", rights["configure"], rights["write"], rights["read"])
    url = urlsplit(rabbitmq.url)._replace(netloc=f"app:pw@127.0.0.1:{rabbitmq.port}").geturl()

    with unimq.connect(url, dedup=shared_servers(request.config).url("redis")) as mq, Admin(url) as admin:
        with pytest.raises(unimq.Refused):
            mq.queue("jobs2")
        queue, topic = mq.queue("jobs"), mq.topic("signups")
        group, broadcast = topic.group("sms", keys="user.*"), listen(topic.broadcast())
        for target, source in [(queue, queue), (topic, group)]:
            inbox = listen(source, lambda m: m.text == "bad" and fail(m), retry=unimq.Retry(1, delay=0.1))
            target.publish("bad", key="user.new", delay=0.7)
            assert [(letter.text, letter.attempt) for letter in dead(source)] == [("bad", 2)]
            for _ in range(2):
                target.publish("once", key="user.new", id=f"once on {rabbitmq.port}")
            assert until_marker(inbox, target, key="user.new") == ["once"]
            inbox.consumer.close()
            assert source.dead_letters.replay() == 1
            assert source.purge()
        broadcast.wait_for("bad")
        topic.group("steps", ordered=True).delete()

        for address in map(admin.address, ("jobs", "signups/sms")):

            def the_rest(connection, address=address, token="a" * 32):
                connection.update_note(other := address._replace(name="signups", group="x"), lambda _: "kept")
                connection.set_tally(address, token, connection.tally(address, token) + 1)
                assert (connection.note(other), connection.tally(address, token)) == ("kept", 1)
                connection.set_tally(address, token, 0)
                connection.delete(other)

            admin.call(the_rest)
            admin.purge_waiting(address)
        queue.delete()
        group.delete()
        admin.delete(Address("topic", "signups"))
    assert caplog.text.count("ACCESS_REFUSED") == caplog.text.count("'jobs2'")
    left = rabbitmq.ctl("list_queues", "name") + rabbitmq.ctl("list_exchanges", "name")
    assert re.findall(r"\S*(?:jobs|signups)\S*", left) == []


@pytest.mark.parametrize(
    "bind",
    [
        lambda mq, name: mq.topic(name).group("g"),
        lambda mq, name: mq.queue(name).publish("later", delay=300),
        lambda mq, name: mq.topic(name).publish("later", delay=300),
    ],
    ids=["group", "delay on a queue", "delay on a topic"],
)
def test_new_binding_is_on_disk_when_the_call_returns(rabbitmq, request, bind, monkeypatch):
    """A kill seldom comes in time to undo it, so this reads Mnesia's log instead.

    Mnesia does not wait for its record that a binding is committed. Only a later change makes sure of it.
    """
    if not (log := next(rabbitmq.folder.glob("data/*/LATEST.LOG"), None)):
        # From 4.2 there is no Mnesia, but a Raft log that is flushed before each answer.
        check_bindings_survive_a_kill(rabbitmq, lambda mq: bind(mq, new_id()), monkeypatch)
        return
    outcomes = []
    with unimq.connect(rabbitmq.url, dedup="") as mq:
        for n in range(5):
            bind(mq, f"{request.node.callspec.id.replace(' ', '-')}-{n}")
            # Mnesia starts a new log now and then.
            with suppress(FileNotFoundError):
                _, binding, later = log.read_bytes().rpartition(b"rabbit_durable_route")
                if binding:
                    outcomes.append((b"committed" in later, b"rabbit_durable_exchange" in later))
    assert set(outcomes) == {(True, True)}


def check_bindings_survive_a_kill(server, bind, monkeypatch):
    made, call = set(), Session.call

    def spy(session, method, *args, **options):
        if method.endswith("_bind"):
            made.add("\t".join(args[:2]))
        return call(session, method, *args, **options)

    monkeypatch.setattr(Session, "call", spy)
    with unimq.connect(server.url, dedup="") as mq:
        bind(mq)
        server.kill()
    server.restart()
    assert made and made <= set(server.ctl("list_bindings", "destination_name", "source_name").splitlines())


def test_length_limit_refuses_and_drops_nothing(rabbitmq):
    rabbitmq.ctl("set_policy", "limit", "limited$", json.dumps({"max-length": 5}))
    with unimq.connect(rabbitmq.url, dedup="") as mq:
        queue, confirmed = mq.queue("limited"), []
        with pytest.raises(unimq.Refused, match="length limit"):
            for number in range(20):
                queue.publish(number)
                confirmed.append(number)
        assert [message.json() for message in listen(queue).wait(len(confirmed))] == confirmed


def test_what_a_drop_head_policy_drops_is_reported_with_its_size(rabbitmq, caplog):
    def finding():
        with connection_to(rabbitmq) as connection:
            return next(each for each in doctor.checks(connection) if each.check == "dropped messages")

    def reported():
        return sorted(
            re.findall(r"lost (\d+) messages of (.*): RabbitMQ dropped .* under a policy", caplog.text)
        )

    policy = json.dumps({"max-length": 5, "overflow": "drop-head"})
    rabbitmq.ctl("set_policy", "drop", "^(unimq.dead:)?dropping$", policy)
    assert finding().status == "ok"
    with unimq.connect(f"{rabbitmq.url}?heartbeat=1", dedup="") as mq:
        queue = mq.queue("dropping")
        bury(queue, queue, range(4))
        queue.publish_many(range(12))
        eventually(lambda: "at least 7 " in finding().detail)
        listen(queue, fail, retry=NEVER)
        eventually(lambda: sum(int(count) for count, _ in reported()) == 11)
    assert ("7", "queue 'dropping'") in reported()
    assert {what for count, what in reported() if count != "7"} == {"the dead letters of queue 'dropping'"}
    assert (finding().status, "at least 11 " in finding().detail) == ("failed", True)


def test_note_is_read_under_an_alarm_that_blocks_its_update(rabbitmq):
    address = Address("queue", "alarmed")
    with connection_to(rabbitmq) as writer, connection_to(rabbitmq) as reader:
        writer.update_note(address, lambda _: "before")
        rabbitmq.ctl("set_vm_memory_high_watermark", "0.0000001")
        try:
            eventually(lambda: "memory" in rabbitmq.ctl("eval", "rabbit_alarm:get_alarms()."))
            writer.deadline.reset(1)
            with pytest.raises(unimq.Unavailable, match="blocks publishers"):
                writer.update_note(address, lambda _: "during")
            reader.deadline.reset(10)
            assert (reader.note(address), reader.note(address._replace(name="none"))) == ("before", "")
        finally:
            rabbitmq.ctl("set_vm_memory_high_watermark", "0.4")
        reader.deadline.reset(60)
        reader.update_note(address, lambda _: "after")
        assert reader.note(address) == "after"


def test_consumer_timeout_is_named_as_the_cause(rabbitmq, caplog):
    def set_for_new_channels(timeout_ms, check_every_ms):
        settings = f"{{consumer_timeout, {timeout_ms}}}, {{channel_tick_interval, {check_every_ms}}}"
        rabbitmq.ctl("eval", f"application:set_env([{{rabbit, [{settings}]}}]).")

    caplog.set_level(logging.INFO, "unimq")
    with connection_to(rabbitmq) as foreign:
        foreign.session.call("queue_declare", "held", durable=True, arguments={"x-queue-type": "quorum"})
    may_end = threading.Event()
    set_for_new_channels(300, 100)
    with unimq.connect(rabbitmq.url, dedup="") as mq:
        try:
            listen(queue := mq.queue("held"), lambda _: may_end.wait(60))
            queue.publish("slow")
            eventually(lambda: "held for longer than its consumer_timeout" in caplog.text)
        finally:
            may_end.set()
            set_for_new_channels(1_800_000, 60_000)
