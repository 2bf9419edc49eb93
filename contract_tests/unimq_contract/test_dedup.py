"""One ID is handled once per queue or group, with Redis."""

import threading
import time

import pytest

import unimq
from unimq_contract.support import NEVER, Inbox, bury, dead, eventually, listen, until_marker


@pytest.fixture
def client(connect, redis_url):
    return connect(dedup=redis_url)


def test_second_copy_of_a_handled_message_is_dropped(client, name):
    queue = client.queue(name)
    inbox = listen(queue)
    queue.publish("first", id="same")
    inbox.wait(1)
    queue.publish("first", id="same")
    queue.publish("other")
    assert until_marker(inbox, queue) == ["first", "other"]


@pytest.mark.needs("count", "browse")
def test_other_body_under_a_handled_id_is_a_dead_letter_that_a_replay_delivers(client, name):
    queue = client.queue(name)
    inbox = listen(queue)
    queue.publish("lamp", id="7")
    inbox.wait(1)
    queue.publish_many(unimq.Outgoing(body, id="7") for body in ("lamp", "sofa"))
    assert until_marker(inbox, queue) == ["lamp"]
    assert [(letter.text, letter.id, letter.reason) for letter in dead(queue)] == [("sofa", "7", "conflict")]
    assert queue.dead_letters.replay() == 1
    assert inbox.wait_for("sofa").id == "7"
    queue.publish_many(unimq.Outgoing(body, id="7") for body in ("lamp", "sofa", "desk"))
    assert until_marker(inbox, queue) == ["lamp", "sofa"]
    assert [letter.text for letter in dead(queue)] == ["desk"]


@pytest.mark.needs("count", "browse")
def test_handler_that_publishes_its_own_message_again_does_not_lose_it(client, name):
    def again(message):
        if not inbox.messages:
            topic.publish(message.body, id=message.id)

    topic = client.topic(name)
    group, bystander = topic.group("g"), listen(topic.group("other"))
    inbox = listen(group, again)
    topic.publish("later, please")
    [letter] = dead(group)
    assert (letter.text, letter.reason, "own ID" in letter.error) == ("later, please", "conflict", True)
    group.dead_letters.replay()
    assert [message.id for message in inbox.wait(2)] == [letter.id] * 2
    assert until_marker(bystander, topic) == ["later, please"]
    assert topic.group("other").dead_letters.peek() == []


@pytest.mark.needs("count", "browse")
def test_received_message_that_is_published_back_is_not_lost(client, name):
    queue = client.queue(name)
    queue.publish_many(["whole", "by its parts"])
    whole, parts = (queue.receive(timeout=30)[0] for _ in range(2))
    queue.publish(parts.body, id=parts.id)
    for message in (whole, parts):
        message.ack()
    queue.publish_many([whole])
    listen(queue)
    letters = {letter.id: letter.reason for letter in dead(queue, 2)}
    assert letters == {whole.id: "conflict", parts.id: "conflict"}


def test_another_broker_that_shares_the_store_handles_the_same_id(client, connect, name, redis_url):
    for each in (connect(f"memory://{name}", dedup=redis_url), client):
        queue = each.queue(name)
        queue.publish("hello", id="same")
        assert until_marker(listen(queue), queue) == ["hello"]


@pytest.mark.relay
@pytest.mark.needs("update_note")
def test_two_urls_of_one_broker_know_each_others_ids(connect, server, relay, name, redis_url):
    handled = []
    for url in (server.url, relay.url):
        with connect(url, dedup=redis_url) as client:
            (queue := client.queue(name)).publish("hello", id="same")
            handled += until_marker(listen(queue), queue)
    assert handled == ["hello"]


def test_without_dedup_both_copies_are_handled(connect, name):
    queue = connect().queue(name)
    queue.publish_many([unimq.Outgoing("copy", id="same")] * 2)
    assert until_marker(listen(queue), queue) == ["copy", "copy"]


def two_live_copies(connect, name, redis_url, outcome, second):
    """The second copy reaches another consumer while the first is in its handler."""
    started, go_on = threading.Event(), threading.Event()

    def first(message):
        started.set()
        go_on.wait(60)
        outcome()

    queue = connect(dedup=redis_url).queue(name)
    one = listen(queue, first, prefetch=1, retry=NEVER)
    queue.publish("first", id="same")
    assert started.wait(30)
    two = listen(connect(dedup=redis_url).queue(name))
    queue.publish(second, id="same")
    assert until_marker(two, queue) == []
    go_on.set()
    return queue, one, two


def test_copy_that_meets_a_live_claim_is_dropped_once_the_first_succeeds(connect, name, redis_url, caplog):
    caplog.set_level("DEBUG", "unimq")
    _, one, two = two_live_copies(connect, name, redis_url, lambda: None, "first")
    eventually(lambda: "dropped a duplicate" in caplog.text)
    assert (one.texts, set(two.texts)) == (["first"], {"marker"})


def test_copy_that_meets_a_live_claim_is_handled_if_the_first_fails(connect, name, redis_url):
    queue, _, two = two_live_copies(connect, name, redis_url, lambda: 1 / 0, "second")
    two.wait_for("second")
    assert [letter.text for letter in dead(queue)] == ["first"]


def test_failure_does_not_make_the_retry_a_duplicate(client, name):
    def fail_once(message):
        assert message.attempt > 1 or message.text == "marker"

    queue = client.queue(name)
    inbox = listen(queue, fail_once, retry=unimq.Retry(delay=0.1))
    queue.publish("first", id="same")
    assert inbox.wait_for("first").attempt == 2
    queue.publish("first", id="same")
    assert until_marker(inbox, queue) == ["first"]
    assert len(inbox.failures) == 1


def test_crash_mid_handler_does_not_make_the_message_a_duplicate(client, name, redis_url, spawn, ledger):
    id = client.queue(name).publish({})
    doomed = spawn(name, dedup=redis_url, hangs=True)
    ledger.wait("start", [id])
    doomed.kill()
    spawn(name, dedup=redis_url)
    ledger.wait("done", [id])
    assert ledger.ids("done") == [id]


def test_each_group_and_queue_dedups_on_its_own(client, name):
    topic, queue = client.topic(name), client.queue(name)
    pairs = [
        (topic, listen(topic.group("sms"))),
        (topic, listen(topic.group("email"))),
        (queue, listen(queue)),
    ]
    for target in (topic, topic, queue, queue):
        target.publish("hello", id="same")
    assert [until_marker(inbox, target) for target, inbox in pairs] == [["hello"]] * 3


@pytest.mark.needs("count")
def test_many_duplicates_across_consumers_are_each_handled_once(connect, name, redis_url):
    inbox = Inbox()
    consumers = [connect(dedup=redis_url).queue(name).consume(inbox, concurrency=4) for _ in range(3)]
    queue = connect().queue(name)
    queue.publish_many(unimq.Outgoing(n, id=str(n)) for n in range(200) for _ in range(3))
    inbox.wait(200)
    eventually(lambda: queue.depth() == 0)
    for consumer in consumers:
        consumer.close()
    assert sorted(message.json() for message in inbox.messages) == list(range(200))


def test_id_is_forgotten_after_the_window(connect, name, redis_url):
    queue = connect(dedup=redis_url, dedup_window=0.5).queue(name)
    inbox = listen(queue)
    began = time.monotonic()
    eventually(lambda: queue.publish("again", id="same") and len(inbox.messages) >= 2)
    assert time.monotonic() - began >= 0.5


def test_replayed_dead_letter_is_not_a_duplicate(client, name):
    queue = client.queue(name)
    [id] = bury(queue, queue, ["x"])
    assert queue.dead_letters.replay() == 1
    assert listen(queue).wait(1)[0].id == id
