"""A handler that loses its message each time, by a cut or by standing still, must not run for ever."""

import ctypes
import os
import threading

import pytest

import unimq
from unimq._engine.invocation import handled_here
from unimq.testing import eventually
from unimq_contract.support import dead, listen, until_marker
from unimq_memory.broker import brokers


@pytest.fixture
def host():
    return os.urandom(8).hex()


@pytest.fixture(params=["", "memory://outcomes"], ids=["plain", "dedup"])
def client(request, host):
    with unimq.connect(f"memory://{host}?heartbeat=1", dedup=request.param) as client:
        yield client


def cut(host):
    """Returns once the consumer whose handler calls it has noticed."""
    loop = handled_here().loop
    session = loop.session
    with brokers[host].lock:
        brokers[host].crash()
        brokers[host].up = True
    eventually(lambda: loop.session > session)


@pytest.mark.parametrize("ordered", [False, True])
def test_success_that_outlasts_its_connection_is_not_run_again(client, host, ordered):
    queue = client.queue("jobs", ordered)
    inbox = listen(queue, lambda message: message.text == "long" and cut(host))
    queue.publish("long")
    inbox.wait(1)
    assert until_marker(inbox, queue) == ["long"]


@pytest.mark.parametrize("ordered", [False, True])
def test_failure_that_outlasts_its_connection_spends_its_attempt(client, host, ordered):
    queue, attempts = client.queue("jobs", ordered), []
    queue.consume(lambda m: attempts.append(m.attempt) or cut(host) or 1 / 0, retry=unimq.Retry(2, delay=0))
    queue.publish("long")
    assert [(letter.reason, letter.attempt) for letter in dead(queue)] == [("failed", 3)]
    assert attempts == [1, 2, 3]


def test_message_with_no_id_ends_too(client, host, monkeypatch):
    queue = client.queue("jobs")
    with monkeypatch.context() as patch:
        patch.setattr("unimq._api.outgoing.new_id", str)
        queue.publish("long")
    inbox = listen(queue, lambda message: message.text == "long" and cut(host))
    inbox.wait(3)
    assert until_marker(inbox, queue) == ["long"] * 3
    assert queue.dead_letters.depth() == 0


def test_failure_after_standing_still_is_retried_once_if_the_connection_has_lasted(client, caplog):
    def freeze_and_fail_once(message):
        if message.text == "frozen" and message.attempt == 1:
            ctypes.PyDLL(None).usleep(1_200_000)
            raise ValueError

    queue = client.queue("jobs")
    inbox = listen(queue, freeze_and_fail_once, retry=unimq.Retry(delay=0))
    id = queue.publish("frozen")
    inbox.wait(1)
    assert (until_marker(inbox, queue), len(inbox.failures)) == (["frozen"], 1)
    assert f"while it handled '{id}'" in caplog.text


def test_lost_connections_under_a_long_handler_are_no_deaths(host):
    def hang(_):
        counts.append(sum(brokers[host].tallies.values()))
        cut(host)
        release.wait(60)

    counts, release = [], threading.Event()
    with unimq.connect(f"memory://{host}?heartbeat=1", dedup="") as client:
        (queue := client.queue("jobs")).publish("long")
        queue.consume(hang, concurrency=2)
        try:
            eventually(lambda: counts == [0, 1] and not brokers[host].tallies)
        finally:
            release.set()
