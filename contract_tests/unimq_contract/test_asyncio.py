"""What only `unimq.aio` has. Every other test of the suite runs through it too."""

import asyncio
import contextvars
import logging
import threading
from contextlib import ExitStack

import pytest

import unimq
import unimq.aio
from unimq.admin import Observer, observing
from unimq_contract.support import NEVER, listen, until_marker

pytestmark = pytest.mark.only_through("asyncio")


def run(server, story, dedup="", **options):
    async def main():
        async with asyncio.timeout(90), unimq.aio.connect(server.url, dedup=dedup, **options) as mq:
            return await story(mq)

    return asyncio.run(main())


def test_a_thousand_handlers_run_at_once_on_the_callers_loop_with_no_thread_each(server, redis_url, name):
    async def story(mq):
        queue, together, threads = mq.queue(name), asyncio.Barrier(1001), set()

        async def handler(message):
            threads.add(threading.current_thread())
            await together.wait()

        await queue.publish_many(range(1000))
        before = threading.active_count()
        await queue.consume(handler, concurrency=1000)
        await together.wait()
        assert threads == {threading.main_thread()}
        assert threading.active_count() < before + 20

    run(server, story, redis_url)


@pytest.mark.needs("count")
def test_handler_cancelled_at_shutdown_spends_no_attempt(server, connect, redis_url, name):
    async def story(mq):
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def endless(message):
            started.set()
            try:
                await asyncio.Future()
            finally:
                cancelled.set()

        await mq.queue(name).consume(endless, retry=NEVER)
        await started.wait()
        await mq.close(timeout=0.1)
        assert cancelled.is_set()

    queue = connect(dedup=redis_url).queue(name)
    queue.publish("again")
    # More often than a message may crash.
    for _ in range(5):
        run(server, story, redis_url)
    assert listen(queue).wait(1)[0].attempt == 1
    assert queue.dead_letters.depth() == 0


def test_cancelling_receive_publish_or_run_loses_nothing(server, name):
    async def cancel_soon(call, steps):
        task = asyncio.ensure_future(call)
        await asyncio.sleep(steps / 100)
        task.cancel()
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def story(mq):
        queue, texts = mq.queue(name), []
        await cancel_soon(mq.run(), 1)
        await queue.publish_many(str(n) for n in range(20))
        for steps in range(8):
            for message in await cancel_soon(queue.receive(100, timeout=30), steps) or []:
                texts.append(message.text)
                await message.ack()
        await cancel_soon(queue.publish("cancelled"), 0)
        await queue.publish("marker")
        while "marker" not in texts or len(texts) < 22:
            for message in await queue.receive(100):
                texts.append(message.text)
                await message.ack()
        assert sorted(texts) == sorted([*map(str, range(20)), "cancelled", "marker"])

    run(server, story)


def test_any_kind_of_callable_really_runs(server, name):
    async def story(mq):
        calls, ran = asyncio.Queue(), []

        async def coroutine(message):
            calls.put_nowait(message.text)

        async def cancels_itself(message):
            raise asyncio.CancelledError

        async def items():
            for text in ("lambda", "plain", "cancels", "generator"):
                yield text

        handlers = {
            "lambda": coroutine,
            "plain": lambda _: ran.append(threading.current_thread()),
            "cancels": cancels_itself,
            "generator": lambda _: (n for n in ()),
        }
        queue = mq.queue(name)
        await queue.consume(lambda message: handlers[message.text](message), retry=NEVER)
        await queue.publish_many(items())
        assert await calls.get() == "lambda"
        letters = []
        while len(letters) < 2:
            for letter in await queue.dead_letters.receive(2):
                letters.append(letter)
                await letter.ack()
        assert [letter.error.split(":")[0] for letter in letters] == ["CancelledError", "ConfigError"]
        assert len(ran) == 1 and threading.main_thread() not in ran
        assert (await queue.consume(coroutine)).health()

    run(server, story)


@pytest.mark.relay
def test_full_window_and_reconnect_do_not_block_the_loop(relay, client, name, caplog):
    """A frozen link holds publishers for seconds, so any blocking would trip asyncio's debug mode."""

    async def main():
        asyncio.get_running_loop().slow_callback_duration = 1.5
        async with unimq.aio.connect(relay.url, dedup="") as mq:
            queue, futures = mq.queue(name, ordered=True), []
            consumer = await mq.queue(f"{name}-idle").consume(print)
            await queue.depth()
            await asyncio.to_thread(relay.freeze)

            async def publish():
                for n in range(2200):
                    futures.append(await queue.submit(n, order_key="k"))
                    await asyncio.sleep(0)

            publishing = asyncio.create_task(publish())
            while consumer.health() or len(futures) < 2000:
                await asyncio.sleep(0.05)
            assert not publishing.done()
            await asyncio.to_thread(relay.thaw)
            await publishing
            while not consumer.health():
                await asyncio.sleep(0.05)
            # In debug mode, `gather` itself would hold the loop while it takes a traceback for each.
            return [await future for future in futures]

    caplog.set_level(logging.WARNING, "asyncio")
    ids = asyncio.run(main(), debug=True)
    assert [record.getMessage() for record in caplog.records if record.name == "asyncio"] == []
    queue = client.queue(name, ordered=True)
    inbox = listen(queue)
    until_marker(inbox, queue, order_key="k")
    assert list(dict.fromkeys(message.id for message in inbox.messages))[:2200] == ids


def test_another_client_that_a_handler_closes_has_confirmed_what_it_submitted(server, name):
    async def story(mq):
        outcomes = asyncio.Queue()

        async def handler(_):
            async with unimq.aio.connect(server.url, dedup="") as other:
                confirmation = await other.queue(f"{name}-out").submit("x")
            await outcomes.put(confirmation.done())

        await mq.queue(name).consume(handler)
        await mq.queue(name).publish("go")
        return await outcomes.get()

    assert run(server, story)


def test_async_handler_keeps_its_context_across_awaits_and_leaves_none_behind(server, name):
    async def story(mq):
        user, seen, both_running = (
            contextvars.ContextVar("user", default=None),
            asyncio.Queue(),
            asyncio.Barrier(2),
        )

        async def handler(message):
            before = user.get()
            user.set(message.text)
            await both_running.wait()
            seen.put_nowait((before, user.get() == message.text))

        await mq.queue(name).consume(handler, concurrency=2)
        await mq.queue(name).publish_many("abcd"[n] for n in range(4))
        return [await seen.get() for _ in range(4)]

    assert run(server, story) == [(None, True)] * 4


def test_task_that_outlives_its_handler_waits_for_close_like_any_other(server, name):
    async def story(mq):
        queue, tasks = mq.queue(name), asyncio.Queue()

        async def submit_and_close():
            confirmation = await mq.queue(f"{name}-out").submit("last")
            await mq.close()
            return confirmation.done()

        async def handler(_):
            tasks.put_nowait(asyncio.create_task(submit_and_close()))

        await queue.consume(handler)
        await queue.publish("go")
        return await (await tasks.get())

    assert run(server, story)


def test_close_leaves_no_thread_or_task(server, redis_url, name):
    async def story(mq):
        topic, heard = mq.topic(name), asyncio.Queue()
        await (await topic.group("g")).consume(heard.put, concurrency=3)
        await (await topic.broadcast()).consume(lambda _: None)
        await topic.publish("x")
        await heard.get()
        await mq.close()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    threads = set(threading.enumerate())
    run(server, story, redis_url)
    assert set(threading.enumerate()) <= threads


def test_task_group_that_fails_in_a_handler_is_an_ordinary_failure(server, name):
    async def story(mq):
        queue, attempts = mq.queue(name), asyncio.Queue()

        async def child():
            await asyncio.sleep(0)
            raise ValueError

        async def handler(message):
            attempts.put_nowait(message.attempt)
            async with asyncio.TaskGroup() as group:
                group.create_task(child())

        await queue.consume(handler, retry=unimq.Retry(times=1, delay=0))
        await queue.publish("x")
        assert [await attempts.get(), await attempts.get()] == [1, 2]

    run(server, story)


@pytest.mark.parametrize("cancel", [True, False])
def test_idle_source_of_publish_many_does_not_hold_up_close(server, name, cancel):
    async def story(mq):
        asked = asyncio.Event()

        async def items():
            asked.set()
            yield await asyncio.Future()

        publishing = asyncio.create_task(mq.queue(name).publish_many(items()))
        await asked.wait()
        if cancel:
            publishing.cancel()
        await mq.close()
        with pytest.raises(asyncio.CancelledError if cancel else unimq.Closed):
            await publishing

    run(server, story)


def test_plain_handler_that_outlasts_its_consumer_is_not_run_twice(server, redis_url, name):
    async def story(mq):
        queue, started, may_end, later = mq.queue(name), threading.Event(), threading.Event(), asyncio.Queue()
        consumer = await queue.consume(lambda _: started.set() or may_end.wait(60))
        await queue.publish("slow")
        await asyncio.to_thread(started.wait)
        await consumer.close(timeout=0)
        await queue.consume(later.put)
        await queue.publish("marker")
        first = await later.get()
        may_end.set()
        assert first.text == "marker"

    run(server, story, redis_url)


def test_loop_can_end_under_a_handler_whose_clean_up_fails(server, name):
    async def main():
        async def handler(message):
            try:
                started.set()
                await asyncio.Future()
            finally:
                raise ValueError

        started, mq = asyncio.Event(), await unimq.aio.connect(server.url, dedup="")
        await mq.queue(name).consume(handler)
        await mq.queue(name).publish("x")
        await started.wait()

    class AtExit(Observer):
        def opened(self, prefix, close):
            leftovers.callback(close, 30)

    with ExitStack() as leftovers, observing(AtExit()):
        asyncio.run(main())
    with unimq.connect(server.url, dedup="") as client:
        assert listen(client.queue(name)).wait(1)[0].attempt == 1
