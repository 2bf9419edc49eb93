"""The receiver behind `receive`, on the memory broker and simulated time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import unimq
from unimq._model.retry import Retry
from unimq.dedup.memory import MemoryStore
from unimq.port import Address
from unimq.testing import eventually

JOBS = Address("queue", "jobs")


@pytest.fixture
def receiver(client):
    return client._engines.current.receiver(JOBS)


def texts(received):
    return [each.record.body.decode() for each in received]


def test_what_is_put_back_goes_to_the_next_call_at_the_same_attempt(client, receiver):
    client.queue("jobs").publish_many("abc"[n] for n in range(3))
    receiver.put_back(receiver.take(3, 30, Retry()))
    again = receiver.take(3, 30, Retry())
    assert (texts(again), {each.record.attempt for each in again}) == (["a", "b", "c"], {1})


def test_cancelled_call_returns_at_once_and_takes_nothing(client, receiver):
    client.queue("jobs").publish("kept")
    assert receiver.take(1, 3600, Retry(), cancelled=lambda: True) == []
    assert texts(receiver.take(1, 30, Retry())) == ["kept"]


def test_each_call_has_its_own_retry_policy(client, receiver):
    queue = client.queue("jobs")
    queue.publish_many(["strict", "lenient"])
    for retry in (Retry(times=0), Retry(delay=0)):
        receiver.take(1, 30, retry)[0](ValueError())
    assert [letter.text for letter in eventually(queue.dead_letters.peek)] == ["strict"]
    assert texts(receiver.take(1, 30, Retry())) == ["lenient"]


def test_what_was_fetched_ahead_goes_back_after_two_idle_seconds(connect, clock):
    queue, other = connect().queue("jobs"), connect().queue("jobs")
    queue.publish_many(range(3))
    for message in queue.receive(3):
        message.ack()
    other.publish("fetched ahead")
    eventually(lambda: other.depth() == 0)
    clock.advance(2)
    eventually(lambda: other.depth() == 1)
    assert [message.text for message in queue.receive()] == ["fetched ahead"]


@pytest.mark.parametrize("held", ["unsettled", "retrying in place"])
def test_idle_receiver_keeps_a_message_that_it_is_not_done_with(client, clock, held):
    queue = client.queue("jobs", ordered=True)
    queue.publish("x", order_key="k")
    [message] = queue.receive(retry=Retry(delay=60))
    if held == "retrying in place":
        message.retry()
    clock.advance(30)
    # A depth asks the receiver to give back what it can.
    assert queue.depth() == 0
    message.retry()
    clock.advance(61)
    assert queue.receive()[0].attempt == 2


def test_of_many_threads_that_settle_one_message_one_counts(client, connect):
    queue, together = client.queue("jobs"), threading.Barrier(8)
    queue.publish("x")
    [message] = queue.receive()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: (together.wait(), message.reject()), range(8)))
    client.close()
    assert connect().queue("jobs").dead_letters.depth() == 1


def test_receive_names_what_has_ended_it(client):
    broadcast = client.topic("news").broadcast()
    client.topic("news").publish("x")
    [message] = broadcast.receive()
    broadcast.close()
    with pytest.raises(unimq.Closed, match="this broadcast is closed"):
        message.ack()


def test_ctrl_c_during_a_settlement_reaches_the_caller_and_strands_nothing(connect, memory_url, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    queue = connect(dedup=memory_url.partition("?")[0]).queue("jobs")
    queue.publish("x")
    [message] = queue.receive()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MemoryStore, "remember", interrupt)
        message.ack()
    assert [again.id for again in queue.receive()] == [message.id]
