"""An application's tests may freeze the time. unimq and the brokers go on by the real one."""

import asyncio
import importlib
import time
from contextlib import closing

import freezegun
import pytest
import time_machine
from pika.adapters.select_connection import IOLoop

import unimq
import unimq.aio
from unimq.port import steady_time
from unimq.record import now_ms
from unimq.testing import Inbox, eventually
from unimq_contract.blocking import connecting
from unimq_contract.support import dead

pytestmark = pytest.mark.timeout(120)

FREEZERS = {
    "freezegun": lambda: freezegun.freeze_time("2001-01-01"),
    "time-machine": lambda: time_machine.travel(4_000_000_000, tick=False),
}
each_freezer = pytest.mark.parametrize("freeze", FREEZERS.values(), ids=FREEZERS)


@each_freezer
def test_the_clocks_go_on(freeze):
    real = time.time() * 1000
    with freeze():
        began = steady_time()
        eventually(lambda: now_ms() > real + 2 and steady_time() > began, timeout=5)
        assert now_ms() < real + 60_000
        for wait in (Inbox().wait, lambda timeout: eventually(bool, timeout=timeout)):
            with pytest.raises(AssertionError):
                wait(timeout=0.05)


@pytest.mark.parametrize(("freezer", "interface"), [("freezegun", "asyncio"), ("time-machine", "threads")])
def test_delays_retries_and_ttl_keep_the_real_time(unimq_url, unimq_dedup_url, freezer, interface):
    def fail_once(message):
        assert message.text != "retried" or message.attempt > 1

    with (
        connecting(interface) as connect,
        connect(unimq_url, dedup=unimq_dedup_url) as mq,
        FREEZERS[freezer](),
    ):
        queue, inbox, began = mq.queue("jobs"), Inbox(fail_once), steady_time()
        assert mq.queue("empty").receive(timeout=0.05) == []
        queue.publish("stale", ttl=0.001)
        expired = now_ms() + 3
        eventually(lambda: now_ms() > expired, timeout=5)
        queue.publish("delayed", delay=0.5)
        queue.publish("retried", ttl=600)
        queue.consume(inbox, retry=unimq.Retry(delay=0.1))
        inbox.wait_for("delayed")
        assert steady_time() - began >= 0.5
        inbox.wait_for("retried")
        assert [(letter.text, letter.reason) for letter in dead(queue)] == [("stale", "expired")]


def test_asyncio_client_pauses_and_closes_on_a_frozen_loop(memory_url):
    async def main():
        started = asyncio.Event()

        async def hang(_):
            started.set()
            await asyncio.Event().wait()

        mq = await unimq.aio.connect(memory_url, dedup="")
        await mq.queue("jobs").publish("x")
        await mq.queue("jobs").consume(hang)
        await started.wait()
        [tasks], began = mq._state.consumers, steady_time()
        await asyncio.gather(tasks.pause(0.01), tasks.pause(0.05))
        assert steady_time() - began >= 0.05
        await mq.close(0.05)

    with FREEZERS["freezegun"]():
        asyncio.run(main())


@pytest.mark.parametrize(
    "freeze",
    [
        "import freezegun; freezegun.freeze_time('2001-01-01').start()",
        "import time_machine; time_machine.travel(0, tick=False).start()",
    ],
    ids=FREEZERS,
)
def test_unimq_is_first_imported_and_starts_a_server_inside_a_freeze(python, freeze):
    code = """
import unimq
from unimq.testing import Inbox, start

with start("redis") as redis, unimq.connect("memory://frozen", dedup=redis.url) as mq:
    mq.queue("jobs").consume(inbox := Inbox(lambda m: 1 / (m.attempt - 1)), retry=unimq.Retry(delay=0.05))
    mq.queue("jobs").publish({"n": 1}, delay=0.05)
    print(inbox.wait()[0].published_at.timestamp())
"""
    result = python("-c", freeze + code)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout) == pytest.approx(time.time(), abs=120)


def test_pikas_timers_go_on():
    importlib.import_module("unimq_rabbitmq.session")
    with closing(IOLoop()) as loop, FREEZERS["freezegun"]():
        rung = []
        loop.call_later(0.01, lambda: rung.append(True))
        eventually(lambda: loop.process_timeouts() or rung, timeout=5)
