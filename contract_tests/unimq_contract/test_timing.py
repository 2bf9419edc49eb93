"""Delay and expiry."""

import random
import threading
import time

import pytest

import unimq
from unimq import Outgoing
from unimq_contract.support import dead, fail, listen, until_marker

MOST_LATE = 1.5


def timed(source):
    arrivals = {}
    inbox = listen(source, lambda message: arrivals.setdefault(message.id, time.time()))
    inbox.waited = lambda message: arrivals[message.id] - message.published_at.timestamp()
    return inbox


@pytest.mark.quiet
def test_delay_is_never_early_and_barely_late(client, name):
    queue, topic = client.queue(name), client.topic(name)
    inboxes = [timed(queue), timed(topic.group("g")), timed(topic.broadcast())]
    for delay in (3.3, 2, 0.7, 0.05):
        queue.publish(delay, delay=delay)
        topic.publish(delay, delay=delay)
    for inbox in inboxes:
        for message in inbox.wait(4):
            assert message.json() <= inbox.waited(message) <= message.json() + MOST_LATE


def test_long_delays_never_hold_up_a_short_one(client, name):
    queue = client.queue(name)
    inbox = listen(queue)
    queue.publish_many(Outgoing("long", delay=delay) for delay in [30 * 86_400, 3600, 120] * 250)
    queue.publish("short", delay=0.2)
    inbox.wait(1)
    assert until_marker(inbox, queue) == ["short"]


def test_a_thousand_different_delays_all_arrive_and_none_early(client, name):
    queue, chance = client.queue(name), random.Random(1)
    inbox = timed(queue)
    ids = queue.publish_many(
        Outgoing(delay, delay=delay) for delay in [chance.uniform(0, 3) for _ in range(1000)]
    )
    messages = inbox.wait(1000)
    assert sorted(message.id for message in messages) == sorted(ids)
    assert all(inbox.waited(message) >= message.json() for message in messages)


def test_delayed_message_outlives_its_publisher_and_waits_for_a_consumer(connect, name):
    with connect() as sender:
        sender.topic(name).group("g")
        sender.topic(name).publish("later", delay=1.5)
        sender.queue(name).publish("later", delay=1.5)
    client = connect()
    for inbox in [timed(client.queue(name)), timed(client.topic(name).group("g"))]:
        assert inbox.waited(inbox.wait_for("later")) >= 1.5


def test_expired_message_is_dead_lettered_and_never_handled(client, name):
    queue, topic = client.queue(name), client.topic(name)
    for target, source in [(queue, queue), (topic, topic.group("g"))]:
        target.publish("stale", ttl=0.05, key="k", headers={"h": "v"})
        target.publish("fresh", ttl=300)
        time.sleep(0.1)
        assert until_marker(listen(source), target) == ["fresh"]
        [letter] = dead(source)
        assert (letter.text, letter.reason, letter.key, letter.headers) == (
            "stale",
            "expired",
            "k",
            {"h": "v"},
        )


def test_message_that_expires_while_prefetched_is_not_handled(client, name):
    queue, sent = client.queue(name), threading.Event()
    inbox = listen(queue, lambda message: message.text == "slow" and sent.wait(30) and time.sleep(1))
    queue.publish("slow")
    queue.publish("stale", ttl=0.8)
    sent.set()
    assert until_marker(inbox, queue) == ["slow"]
    assert dead(queue)[0].reason == "expired"


def test_ttl_cuts_a_delay_or_a_backoff_short(client, name):
    queue = client.queue(name)
    inbox = listen(queue, fail, retry=unimq.Retry(delay=300))
    queue.publish("delayed", delay=300, ttl=0.5)
    queue.publish("retried", ttl=3)
    assert sorted((letter.text, letter.reason) for letter in dead(queue, 2)) == [
        ("delayed", "expired"),
        ("retried", "expired"),
    ]
    assert [message.text for message, _ in inbox.failures] == ["retried"]
