"""Messages with one order key are handled one at a time, in the order that they were published."""

import threading

import pytest

import unimq
from unimq import Outgoing
from unimq_contract.checker import order_faults
from unimq_contract.support import Inbox, dead, eventually, listen


def by_key(messages):
    keys = {}
    for message in messages:
        keys.setdefault(message.order_key, []).append(message.json())
    return keys


def test_order_holds_for_publish_submit_and_publish_many(client, name):
    queue, topic = client.queue(name, ordered=True), client.topic(name)
    for target, source in [(queue, queue), (topic, topic.group("g", ordered=True))]:
        items = [Outgoing(n // 10, order_key=f"k{n % 10}") for n in range(2000)]
        for item in items[:700]:
            target.submit(item)
        target.publish_many(items[700:1980])
        for item in items[1980:]:
            target.publish(item)
        inbox = listen(source, concurrency=8)
        assert by_key(inbox.wait(2000, timeout=90)) == {f"k{key}": list(range(200)) for key in range(10)}


def test_different_keys_run_in_parallel(client, name):
    queue, together = client.queue(name, ordered=True), threading.Barrier(4, timeout=30)
    queue.publish_many(Outgoing(n, order_key=f"k{n}") for n in range(4))
    inbox = listen(queue, lambda _: together.wait(), concurrency=4)
    inbox.wait(4)
    assert inbox.failures == []


def test_failing_message_holds_its_key_until_it_succeeds_or_is_dead(client, name):
    calls = []

    def handler(message):
        calls.append((message.text, message.attempt))
        if message.text == "hopeless" or (message.text, message.attempt) == ("flaky", 1):
            raise ValueError

    queue = client.queue(name, ordered=True)
    queue.publish_many(Outgoing(text, order_key="k") for text in ("flaky", "hopeless", "last"))
    listen(queue, handler, concurrency=4, retry=unimq.Retry(times=1, delay=0.2)).wait_for("last")
    assert calls == [("flaky", 1), ("flaky", 2), ("hopeless", 1), ("hopeless", 2), ("last", 1)]
    assert [(letter.text, letter.order_key, letter.attempt) for letter in dead(queue)] == [
        ("hopeless", "k", 2)
    ]


def test_order_survives_consumers_that_come_and_go_with_different_prefetch(connect, name, redis_url):
    connect().queue(name, ordered=True).publish_many(Outgoing(n, order_key="k") for n in range(400))
    inbox = Inbox()
    for prefetch in (200, 3, 50, 1):
        client, enough = connect(dedup=redis_url), len(inbox.messages) + 5

        def handler(message, client=client, enough=enough):
            inbox(message)
            if len(inbox.messages) == enough:
                client.close()

        client.queue(name, ordered=True).consume(handler, prefetch=prefetch)
        client.run()
    connect(dedup=redis_url).queue(name, ordered=True).consume(inbox)
    assert [message.json() for message in inbox.wait(400)] == list(range(400))


def test_three_thousand_keys_stay_in_order_through_failures_and_a_kill(
    client, name, redis_url, spawn, ledger
):
    topic, source = client.topic(name), f"{name}/g"
    options = {"ordered": True, "dedup": redis_url, "concurrency": 4, "retry": {"delay": 0.02}}
    workers = {worker.name: worker for worker in [spawn(source, **options) for _ in range(3)]}
    items = [
        Outgoing({"fail": int(n % 101 == 0)}, id=f"{n % 3000}#{n // 3000}", order_key=str(n % 3000))
        for n in sorted(range(9000), key=lambda n: (n % 3000 // 20, n))
    ]
    sending = threading.Thread(target=topic.publish_many, args=(items,))
    sending.start()
    eventually(lambda: len(ledger.entries("done")) > 1000, timeout=60)
    victim = workers[ledger.entries("start")[-1].worker]
    victim.kill()
    sending.join()
    ledger.wait("done", [item.id for item in items], timeout=150)
    assert order_faults(ledger.entries(), {victim.name}) == []
    assert len(ledger.entries("failed")) >= 90


def test_other_ordered_value_is_refused_unless_the_broker_honours_it(connect, name):
    plain = connect().queue(name)
    plain.publish_many(Outgoing(n, order_key="k") for n in range(50))
    inbox = Inbox()
    try:
        queues = [connect().queue(name, ordered=True) for _ in range(2)]
        # The asyncio client declares a queue when it is first used.
        queues[0].dead_letters.purge()
    except unimq.ConfigError as error:
        assert "ordered" in str(error)
        with pytest.raises(unimq.ConfigError, match="ordered"):
            connect().topic(name).group("g", ordered=True)
            connect().topic(name).group("g")
        assert sorted(message.json() for message in listen(plain).wait(50)) == list(range(50))
    else:
        for queue in queues:
            queue.consume(inbox, concurrency=4, prefetch=4)
        assert [message.json() for message in inbox.wait(50)] == list(range(50))
