"""Handlers that hang, outlast a deploy, or hold the GIL."""

import threading

import pytest

from unimq_contract.support import eventually, listen, until_marker, with_option


@pytest.fixture
def gate():
    """What a handler hangs on. Open it before the clients close."""
    gate = threading.Event()
    yield gate
    gate.set()


@pytest.mark.needs("give_back")
def test_messages_behind_a_hung_handler_go_to_an_idle_consumer(connect, server, redis_url, name, gate):
    url = with_option(server.url, "heartbeat=2")
    queue = connect(url, dedup=redis_url).queue(name)
    ids, started = queue.publish_many(range(40)), []
    hung = listen(queue, lambda message: started.append(message.id) or gate.wait(120))
    eventually(lambda: started)
    idle = listen(connect(url).queue(name))
    idle.wait(39)
    # The hung consumer has no share of later ones either.
    ids += queue.publish_many(range(10))
    idle.wait(49)
    gate.set()
    hung.wait(1)
    idle.consumer.close()
    until_marker(hung, queue)
    handled = [message for message in hung.messages + idle.messages if message.text != "marker"]
    assert sorted(message.id for message in handled) == sorted(ids)
    assert {message.attempt for message in handled} == {1}


@pytest.mark.needs("tally")
def test_orderly_closes_under_a_long_handler_are_no_crashes(connect, name, gate):
    started = []
    connect().queue(name, ordered=True).publish("long")
    for deploy in range(5):
        client = connect()
        client.queue(name, ordered=True).consume(lambda _: started.append(1) or gate.wait(120))
        eventually(lambda deploy=deploy: len(started) > deploy)
        client.close(0)


@pytest.mark.networked
def test_handler_that_holds_the_gil_runs_once(client, server, redis_url, name, spawn, ledger, capfd):
    """With dedup beside an idle consumer, and without dedup on its own."""
    url, queues = (
        with_option(server.url, "heartbeat=1"),
        {each: client.queue(each) for each in (name, name + "2")},
    )
    workers = [spawn(name, url, redis_url), spawn(name, url, redis_url), spawn(name + "2", url)]
    ids = [queue.publish({"freeze": 7}) for queue in queues.values()]
    ledger.wait("done", ids)
    for _ in range(2):
        ledger.wait("done", [queue.publish({}) for queue in queues.values()])
    assert [worker.terminate() for worker in workers] == [0, 0, 0]
    assert [ledger.ids("start").count(id) for id in ids] == [1, 1]
    assert capfd.readouterr().err.count("held the GIL") == 2
