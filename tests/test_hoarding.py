"""What a consumer does with the messages that wait behind its handlers, on simulated time."""

import threading
from queue import SimpleQueue

import pytest

import unimq
from unimq.testing import eventually
from unimq_contract.support import NEVER, bury, listen, until_marker
from unimq_memory.connection import MemoryConnection

HEARTBEAT = 3600


class Slow:
    """A handler that ends once for each call of `let_go`."""

    def __init__(self):
        self.started, self._turns = [], threading.Semaphore(0)
        self.let_go = self._turns.release

    def __call__(self, message):
        self.started.append(message.json())
        assert self._turns.acquire(timeout=60)


@pytest.fixture
def slow(connect):
    yield (slow := Slow())
    slow.let_go(10_000)


@pytest.fixture
def wait(clock):
    """Let that many heartbeats pass, a look at a time."""

    def wait(consumer, heartbeats):
        for _ in range(int(heartbeats * 4)):
            looked = SimpleQueue()
            clock.advance(HEARTBEAT / 4)
            consumer._threads.subscription.scheduler.later(0, lambda looked=looked: looked.put(None))
            looked.get(timeout=30)

    return wait


def start(source, slow, **options):
    consumer = source.consume(slow, **options)
    eventually(lambda: slow.started)
    return consumer


def test_messages_go_back_only_after_a_heartbeat_and_health_fails_after_thirty(client, slow, wait):
    (queue := client.queue("jobs")).publish_many(range(50))
    consumer = start(queue, slow)
    wait(consumer, 1)
    assert queue.depth() == 18
    wait(consumer, 0.25)
    assert queue.depth() == 49
    wait(consumer, 28)
    assert consumer.health()
    wait(consumer, 1.5)
    assert "no handler has ended" in consumer.health().problem
    slow.let_go()
    eventually(lambda: len(slow.started) == 2)
    wait(consumer, 0.25)
    assert consumer.health()


def test_idle_consumer_with_one_long_handler_and_nothing_behind_it_is_healthy(client, slow, wait):
    (queue := client.queue("jobs")).publish(0)
    wait(consumer := start(queue, slow), 40)
    assert consumer.health()


def test_slow_consumer_prefetches_no_more_until_its_handlers_are_quick_again(client, slow, wait):
    (queue := client.queue("jobs")).publish_many(range(200))
    wait(consumer := start(queue, slow), 1.25)
    slow.let_go()
    eventually(lambda: len(slow.started) == 2)
    assert queue.depth() == 198
    slow.let_go(50)
    eventually(lambda: len(slow.started) == 52)
    wait(consumer, 0.25)
    eventually(lambda: queue.depth() == 200 - 51 - 32)
    assert slow.started == list(range(52))


def test_copy_that_waits_for_a_claim_does_not_use_up_a_narrowed_window(connect, slow, wait, memory_url):
    def publish(*numbers):
        queue.publish_many(unimq.Outgoing(number, id=str(number)) for number in numbers)

    dedup = memory_url.partition("?")[0]
    queue = connect(dedup).queue("jobs")
    publish(0)
    start(connect(dedup).queue("jobs"), hung := Slow(), prefetch=1)
    publish(1, 0, 2, 3)
    consumer = start(queue, slow)
    eventually(lambda: consumer._threads.subscription.scheduler.ready == 2)
    wait(consumer, 1.25)
    slow.let_go(3)
    eventually(lambda: wait(consumer, 0.25) or len(slow.started) == 3)
    hung.let_go()


def test_handler_that_was_idle_at_the_moment_of_a_giving_back_gets_messages_again(client):
    inbox = listen(queue := client.queue("jobs"))
    until_marker(inbox, queue)
    subscription, done = inbox.consumer._threads.subscription, SimpleQueue()
    subscription.scheduler.later(0, lambda: done.put(subscription.hoarding._give_back()))
    done.get(timeout=30)
    assert until_marker(inbox, queue) == []


def test_dead_letters_go_back_too(client, slow, wait):
    bury(queue := client.queue("jobs", ordered=True), queue, range(10))
    wait(start(queue.dead_letters, slow), 1.25)
    assert queue.dead_letters.depth() == 9


def test_ordered_consumer_steps_down_between_handlers_once_a_message_has_waited_very_long(
    connect, slow, wait
):
    (queue := connect().queue("steps", ordered=True)).publish_many(
        unimq.Outgoing(n, order_key="k") for n in range(9)
    )
    consumer = start(queue, slow)
    standby = listen(connect().queue("steps", ordered=True))
    for count in (2, 3, 4):
        wait(consumer, 19)
        slow.let_go()
        eventually(lambda count=count: len(slow.started) == count)
    wait(consumer, 4)
    assert standby.messages == []
    slow.let_go()
    assert slow.started + [message.json() for message in standby.wait(5)] == list(range(9))


def test_health_is_false_while_a_dead_letter_cannot_be_stored(client, clock, monkeypatch):
    def refuse_dead_letters(connection, address, records, send=MemoryConnection.send):
        if address.dead:
            raise unimq.Refused("no such right")
        return send(connection, address, records)

    queue = client.queue("jobs")
    with monkeypatch.context() as patch:
        patch.setattr(MemoryConnection, "send", refuse_dead_letters)
        consumer = queue.consume(lambda _: 1 / 0, retry=NEVER)
        queue.publish("x")
        assert "dead letters of queue 'jobs': no such right" in eventually(lambda: consumer.health().problem)
    eventually(lambda: clock.advance(1) or consumer.health())
    assert queue.dead_letters.depth() == 1


def test_copy_that_is_stored_weakly_is_not_sent_again(client, monkeypatch):
    def store_weakly(connection, address, records, send=MemoryConnection.send):
        send(connection, address, records)
        return {0: unimq.port.StoredWeakly("no replica")} if address.dead else {}

    monkeypatch.setattr(MemoryConnection, "send", store_weakly)
    queue = client.queue("jobs")
    with queue.consume(lambda _: 1 / 0, retry=NEVER):
        queue.publish("x")
        eventually(queue.dead_letters.depth)
    assert (queue.depth(), queue.dead_letters.depth()) == (0, 1)
