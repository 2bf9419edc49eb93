"""Nothing is lost when brokers, networks and Redis fail."""

import logging
import os
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest
import redis

import unimq
from unimq import Outgoing
from unimq.testing import start
from unimq_contract.failovers import FailoverStorm
from unimq_contract.outages import OutageStorm
from unimq_contract.relay import Relay
from unimq_contract.support import dead, eventually, fail, listen, until_marker, with_option

#: How far past its timeout a call may end on a busy machine.
SLACK = 3


@pytest.fixture
def seed():
    seed = int(os.environ.get("UNIMQ_SEED") or random.randrange(10**6))
    print(f"repeat this run with UNIMQ_SEED={seed}")
    return seed


@pytest.mark.networked
@pytest.mark.restarts
@pytest.mark.quiet
@pytest.mark.timeout(600)
def test_two_kills_and_a_restart_under_load_lose_nothing(server, interface, redis_url, ledger, name, seed):
    storm = OutageStorm(server, redis_url, ledger, name, seed, interface)
    assert storm.run(10_000, ["kill_broker", "restart_broker", "kill_broker"]) == []
    assert len(storm.confirmed) >= 10_000
    assert max(map(max, storm.resumed_after)) < 5


@pytest.mark.replicated
@pytest.mark.restarts
@pytest.mark.quiet
@pytest.mark.only_through("threads")
@pytest.mark.timeout(600)
def test_leader_kill_under_load_loses_nothing_and_work_soon_resumes(server, interface, ledger, name, seed):
    with start("redis") as store:
        storm = FailoverStorm(server, store, ledger, name, seed, interface)
        assert storm.run(["kill_leader"], rate=200) == []
    assert len(storm.confirmed) > 1000 and storm.figures["publishes that failed"] == 0


@pytest.mark.restarts
@pytest.mark.timeout(600)
def test_what_was_confirmed_just_before_a_kill_survives_it(server, connect, redis_url, name, caplog):
    caplog.set_level(logging.INFO, "unimq")
    watcher = connect().queue(f"{name}-watched")
    watching = listen(watcher)
    with connect() as sender:
        topic = sender.topic(name)
        topic.publish("too early")
        topic.group("g")
        for target in (topic, sender.queue(name)):
            target.publish("now", id="🙂", key="🙂", headers={"🙂": "🙂", "h": "🙂"})
            target.publish("later", delay=2)
        server.kill()
    with pytest.raises(unimq.Unavailable):
        connect()
    server.restart()
    # A killed broker may fire a timer twice.
    client = connect(dedup=redis_url)
    client.topic(name).publish("while idle")
    later, now = sorted(listen(client.queue(name)).wait(2), key=lambda message: message.text)
    assert (later.text, now.text, now.id, now.key) == ("later", "now", "🙂", "🙂")
    assert now.headers == {"🙂": "🙂", "h": "🙂"}
    in_group = listen(client.topic(name).group("g")).wait(3)
    assert sorted(message.text for message in in_group) == ["later", "now", "while idle"]
    assert until_marker(watching, watcher) == []
    about_watcher = [
        record.levelname
        for record in caplog.records
        if "-watched' " in record.getMessage() and record.name == "unimq"
    ]
    assert about_watcher == ["WARNING", "INFO"]


@pytest.mark.relay
def test_resend_after_a_lost_confirmation_keeps_its_id_and_its_place(connect, relay, redis_url, name):
    raw = listen(connect().topic(name).group("raw", ordered=True))
    deduped = listen(connect(dedup=redis_url).topic(name).group("deduped", ordered=True))
    topic = connect(relay.url).topic(name)
    ids = [topic.publish("0", order_key="k")]
    relay.drop("replies")
    futures = [topic.submit("1", order_key="k")]
    raw.wait_for("1")
    futures += [topic.submit(str(n), order_key="k") for n in range(2, 50)]
    ids += [future.result(30) for future in futures]
    assert until_marker(deduped, topic, order_key="k") == [str(n) for n in range(50)]
    assert len(until_marker(raw, topic, order_key="k")) > 50
    assert list(dict.fromkeys(message.id for message in raw.messages))[:50] == ids


@pytest.mark.relay
def test_message_whose_acknowledgement_is_lost_is_not_handled_twice(connect, relay, redis_url, name, caplog):
    caplog.set_level(logging.DEBUG, "unimq")
    queue = connect().queue(name)
    source = connect(relay.url, dedup=redis_url).queue(name)
    inbox = listen(source, lambda message: message.text == "once" and relay.drop("requests"))
    queue.publish("once")
    eventually(lambda: "dropped a duplicate" in caplog.text)
    assert until_marker(inbox, queue) == ["once"]


@pytest.mark.relay
def test_frozen_link_is_noticed_and_calls_end_by_their_timeouts(connect, relay, name, caplog):
    lasting, leaving = connect(relay.url), connect(relay.url, timeout=2)
    inbox = listen(lasting.queue(name))
    queue = leaving.queue(f"{name}-other")
    listen(queue)
    relay.freeze()
    future = queue.submit("unconfirmed")
    for call in (lambda: queue.publish("x"), queue.depth, leaving.ping, future.result):
        began = time.monotonic()
        with pytest.raises(unimq.Unavailable):
            call()
        assert time.monotonic() - began < 2 + SLACK
    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(queue.receive, timeout=0) for _ in range(4)]
    assert {type(call.exception()) for call in calls} == {unimq.Unavailable}
    assert time.monotonic() - began < 2 + SLACK
    began = time.monotonic()
    leaving.close(timeout=1)
    assert time.monotonic() - began < 1 + SLACK
    eventually(lambda: f"queue '{name}' is interrupted" in caplog.text)
    relay.thaw()
    assert until_marker(inbox, lasting.queue(name)) == []


@pytest.mark.relay
def test_every_kind_of_reader_comes_back_after_a_cut(connect, relay, name, caplog):
    caplog.set_level(logging.INFO, "unimq")
    client = connect(relay.url)
    topic, pulled = client.topic(name), client.queue(name)
    inboxes = [listen(topic.group("g")), listen(topic.broadcast())]
    assert pulled.receive(timeout=0) == []
    relay.cut()
    eventually(
        lambda: all(f"{kind} '{name}' has reconnected" in caplog.text for kind in ("broadcast", "queue"))
    )
    topic.publish("after")
    pulled.publish("after")
    assert [inbox.wait(1)[0].text for inbox in inboxes] + [pulled.receive(timeout=30)[0].text] == [
        "after"
    ] * 3


@pytest.mark.networked
def test_first_host_of_a_url_may_be_down(connect, server, name):
    parts = urlsplit(server.url)
    login, at, hosts = parts.netloc.rpartition("@")
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        down = ",".join(f"127.0.0.1:{end.getsockname()[1]}" for end in (closed, silent))
        queue = connect(parts._replace(netloc=f"{login}{at}{down},{hosts}").geturl(), timeout=6).queue(name)
        assert until_marker(listen(queue), queue) == []


@pytest.mark.relay
@pytest.mark.only_through("threads")
def test_client_leaves_a_frozen_host_without_waiting_out_its_heartbeats(connect, server, name, caplog):
    with Relay(server.url) as first, Relay(server.url) as second:
        url = first.url.replace(first.hosts, f"{first.hosts},{second.hosts}")
        # Its connections would wait 40 s for a silent peer.
        queue = connect(with_option(url, "heartbeat=20"), timeout=30).queue(name)
        inbox = listen(queue)
        until_marker(inbox, queue)
        first.freeze()
        # Several, as the broker still deals some to the frozen link.
        eventually(lambda: queue.publish("during") and "during" in inbox.texts, timeout=35)
        assert caplog.text.count("so this client moves") == 1


def test_consumer_comes_back_when_its_source_is_deleted_under_it(connect, name, unsupported):
    client, operator = connect(), connect()
    topic = client.topic(name)
    topic.publish("before the group")
    for target, source, theirs in [
        (client.queue(name), client.queue(name), operator.queue(name)),
        (topic, topic.group("g"), operator.topic(name).group("g")),
    ]:
        inbox = listen(source)
        until_marker(inbox, target)
        try:
            theirs.delete()
        except unimq.Unsupported as error:
            unsupported(error)
            assert until_marker(inbox, target) == []
            continue
        eventually(lambda target=target, inbox=inbox: target.publish("after") and "after" in inbox.texts)
        assert set(until_marker(inbox, target)) == {"after"}


def test_publishing_to_a_deleted_queue_brings_it_back(connect, name, unsupported):
    queue = connect().queue(name)
    try:
        connect().queue(name).delete()
    except unimq.Unsupported as error:
        unsupported(error)
        assert "purge" in str(error)
    queue.publish("kept")
    assert until_marker(listen(connect().queue(name)), queue) == ["kept"]


def kill(store):
    store.kill()
    return store.restart


def freeze(store):
    store.freeze()
    return store.thaw


def fill(store):
    def set_limit(limit):
        with redis.Redis.from_url(store.url) as admin:
            admin.config_set("maxmemory", limit)

    set_limit(1)
    return lambda: set_limit(0)


@pytest.mark.redis_outage
@pytest.mark.parametrize("fault", [kill, freeze, fill])
def test_consuming_pauses_while_redis_is_away_and_spends_no_attempt(connect, name, fault, caplog):
    """A killed Redis comes back empty."""
    with start("redis", settings={"save": '""'}) as store, connect(dedup=store.url) as client:
        queue, mend = client.queue(name), []
        queue.publish_many(["running", "prefetched"])
        inbox = listen(queue, lambda _: mend or mend.append(fault(store)))
        eventually(lambda: "dedup, and so consuming, is interrupted" in caplog.text)
        queue.publish_many([Outgoing("copy", id="same")] * 2)
        witness = connect().queue(f"{name}-witness")
        until_marker(listen(witness), witness)
        assert inbox.texts == ["running"]
        mend[0]()
        inbox.wait(3)
        queue.publish("running", id=inbox.messages[0].id)
        assert sorted(until_marker(inbox, queue)) == ["copy", "prefetched", "running"]
        assert {message.attempt for message in inbox.messages} == {1}
        assert caplog.text.count("is interrupted") == 1


@pytest.mark.redis_outage
def test_idle_consumer_is_healthy_again_once_redis_is_back(connect, name):
    with start("redis") as store, connect(dedup=store.url) as client:
        queue, mend = client.queue(name), []
        consumer = queue.consume(lambda _: mend.append(fill(store)))
        queue.publish("the last")
        eventually(lambda: not consumer.health())
        mend[0]()
        eventually(consumer.health)


def test_retries_and_dead_letters_are_logged_once_each_without_bodies(client, name, caplog):
    caplog.set_level(logging.DEBUG)
    queue = client.queue(name)
    queue.consume(fail, retry=unimq.Retry(times=2, delay=0))
    id = queue.publish("a confidential body")
    dead(queue)
    levels = [
        record.levelname for record in caplog.records if record.name == "unimq" and id in record.getMessage()
    ]
    assert levels == ["WARNING", "WARNING", "ERROR"]
    assert "confidential" not in caplog.text
