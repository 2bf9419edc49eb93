"""What the one invocation path does about faults and context, under each driver."""

import asyncio
import decimal
import json
import logging
import sys
import threading
from contextlib import suppress

import pytest

import unimq
import unimq.aio
from unimq._engine import settlement
from unimq._engine.crashes import CrashWatch
from unimq._engine.scheduler import Scheduler
from unimq.dedup.memory import MemoryStore
from unimq.record import new_id
from unimq.testing import Inbox, eventually
from unimq_contract.blocking import connecting
from unimq_contract.support import fail, until_marker
from unimq_memory.connection import MemoryConnection


@pytest.fixture(params=["threads", "asyncio"])
def mq(request, memory_url):
    with connecting(request.param) as connect, connect(memory_url, dedup=memory_url.partition("?")[0]) as mq:
        yield mq


def fail_first(message):
    if message.text == "first" and message.attempt == 1:
        fail(message)


@pytest.mark.parametrize("fault", [RuntimeError, BaseException])
@pytest.mark.parametrize(
    ("owner", "step"), [(CrashWatch, "join"), (settlement, "decide")], ids=["before", "after"]
)
def test_fault_outside_the_handler_shows_in_health_and_loses_no_worker_message_or_order(
    mq, monkeypatch, owner, step, fault
):
    def broken(*_):
        raise fault("not the handler's")

    queue = mq.queue("jobs", ordered=True)
    consumer = queue.consume(inbox := Inbox(fail_first), retry=unimq.Retry(delay=0))
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, broken)
        queue.publish_many(unimq.Outgoing(text, order_key="k") for text in ("first", "second"))
        assert "not the handler's" in eventually(lambda: consumer.health().problem)
    assert [(message.text, message.attempt) for message in inbox.wait(2)] == [("first", 2), ("second", 1)]
    eventually(consumer.health)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("owner", "step", "problem"),
    [
        (Scheduler, "take", "one of its workers has died"),
        (MemoryConnection, "fetch", "the thread that fetches has ended"),
        (MemoryStore, "claim", "the thread for dedup has ended"),
    ],
)
def test_health_is_false_once_any_thread_that_a_consumer_needs_has_died(
    mq, monkeypatch, owner, step, problem
):
    class Fatal(BaseException):
        pass

    def die(*_):
        raise Fatal

    queue = mq.queue("jobs")
    consumer = queue.consume(inbox := Inbox())
    until_marker(inbox, queue)
    monkeypatch.setattr(owner, step, die)
    if step == "take":
        monkeypatch.setattr(Scheduler, "remove", die)
        monkeypatch.setattr(Scheduler, "put_back", die)
    queue.publish("x")
    # A worker reports its fault a moment before it dies of it.
    eventually(lambda: consumer.health().problem == problem)
    assert not consumer.health()
    mq.close(0)


def test_exit_that_a_signal_raises_between_handlers_ends_the_loop(memory_url, monkeypatch):
    async def main():
        async with unimq.aio.connect(memory_url, dedup="") as mq, asyncio.timeout(30):
            await mq.queue("jobs").publish("x")
            await mq.queue("jobs").consume(print)
            await mq.run()

    monkeypatch.setattr(CrashWatch, "join", lambda *_: sys.exit(3))
    with pytest.raises(SystemExit):
        asyncio.run(main())


def test_log_handler_can_close_the_client_on_a_dead_letter(connect):
    def close(record):
        client.close()
        return True

    client, log = connect(), logging.getLogger("unimq")
    client.queue("jobs").publish_many(range(5))
    log.addFilter(close)
    try:
        client.queue("jobs").consume(fail, retry=unimq.Retry(times=0))
        client.run()
    finally:
        log.removeFilter(close)
    queue = connect().queue("jobs")
    assert (queue.depth(), queue.dead_letters.depth()) == (4, 1)


@pytest.mark.parametrize(
    ("owner", "step", "thread"),
    [
        (MemoryStore, "claim", "unimq-dedup"),
        (MemoryConnection, "ping", "unimq-heartbeat"),
        (MemoryConnection, "count", "caller"),
    ],
)
def test_log_handler_can_close_the_client_on_an_outage(monkeypatch, owner, step, thread):
    def away(*_):
        raise unimq.Unavailable("away")

    def count():
        with suppress(unimq.Error):
            client.queue("jobs").depth()

    def close(record):
        if record.threadName == thread and not outcomes:
            try:
                outcomes.append(client.close())
            except Exception as error:
                outcomes.append(error)
        return True

    url, log, outcomes = f"memory://{new_id()}", logging.getLogger("unimq"), []
    client = unimq.connect(f"{url}?heartbeat=1", dedup=url)
    other = unimq.connect(f"{url}?heartbeat=3600", dedup="")
    other.queue("jobs").publish("opens its connection")
    client.queue("jobs").consume(Inbox())
    log.addFilter(close)
    try:
        monkeypatch.setattr(owner, step, away)
        other.queue("jobs").publish("x")
        if thread == "caller":
            threading.Thread(target=count, name=thread, daemon=True).start()
        assert eventually(lambda: outcomes) == [None]
    finally:
        other.close()
        log.removeFilter(close)
    client.run()


def test_stop_iteration_in_a_handler_is_recorded_as_itself(client):
    queue = client.queue("jobs")
    queue.consume(lambda _: next(iter(())), retry=unimq.Retry(times=0))
    queue.publish("x")
    assert eventually(queue.dead_letters.peek)[0].error == "StopIteration"


def test_decimal_settings_are_inherited_and_do_not_reach_the_next_message(mq):
    def handler(_):
        seen.append(decimal.getcontext().prec)
        decimal.getcontext().prec = 3

    queue, seen = mq.queue("jobs"), []
    with decimal.localcontext(prec=50) as own:
        queue.consume(inbox := Inbox(handler))
        queue.publish_many(range(2))
        inbox.wait(2)
        assert (seen, own.prec) == ([50, 50], 50)


SENTRY = """
import asyncio, json, sys, threading, sentry_sdk, unimq, unimq.aio

def keep(event, hint):
    blamed.append((event["message"], event.get("user"), event["tags"]))
    if len(blamed) == 2:
        done.set()

blamed, done = [], threading.Event()
sentry_sdk.init("http://key@127.0.0.1:1/1", before_send=keep, send_client_reports=False)
sentry_sdk.set_tag("service", "shop")

def handler(message):
    if message.text == "ann":
        sentry_sdk.set_user({"id": "ann"})
    sentry_sdk.capture_message(message.text)

async def on_the_loop(message):
    handler(message)

async def main():
    async with unimq.aio.connect("memory://sentry") as mq:
        await mq.queue("jobs").consume(on_the_loop)
        await mq.queue("jobs").publish_many(["ann", "a guest"])
        await asyncio.to_thread(done.wait)

if sys.argv[1] == "asyncio":
    asyncio.run(main())
else:
    with unimq.connect("memory://sentry") as mq:
        mq.queue("jobs").consume(handler)
        mq.queue("jobs").publish_many(["ann", "a guest"])
        done.wait()
print(json.dumps(blamed))
"""


@pytest.mark.parametrize("interface", ["threads", "asyncio"])
def test_sentry_does_not_blame_the_last_messages_user(python, interface):
    """`before_send` returns nothing, so no event is sent anywhere."""
    result, tags = python("-c", SENTRY, interface), {"service": "shop"}
    assert json.loads(result.stdout) == [["ann", {"id": "ann"}, tags], ["a guest", None, tags]], result.stderr


def test_store_that_hangs_holds_up_no_fetch_loop(mq, monkeypatch):
    def hang(name, call):
        def hanging(*arguments):
            callers.add((name, threading.current_thread().name))
            may_answer.wait(60)
            return call(*arguments)

        return hanging

    def ack(self, receipts, ack=MemoryConnection.ack):
        acked.extend(receipts)
        ack(self, receipts)

    callers, acked, may_answer = set(), [], threading.Event()
    monkeypatch.setattr(MemoryConnection, "ack", ack)
    for name in ("claim", "release"):
        monkeypatch.setattr(MemoryStore, name, hang(name, getattr(MemoryStore, name)))
    topic = mq.topic("news")
    consumer = topic.group("g", keys=["wanted"]).consume(
        inbox := Inbox(fail_first), retry=unimq.Retry(delay=0)
    )
    topic.publish("first", key="wanted")
    eventually(lambda: callers)
    topic.publish_many(range(100))
    eventually(lambda: len(acked) == 100)
    assert inbox.messages == []
    may_answer.set()
    inbox.wait_for("first")
    consumer.close()
    assert callers == {("claim", "unimq-dedup"), ("release", "unimq-dedup")}
