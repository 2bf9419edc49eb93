"""A worker of `multiprocessing` skips `atexit`, and must still send what it has submitted."""

import pytest

import unimq
from unimq_contract.support import listen
from unimq_pytest import shared_servers
from unimq_pytest.targets import isolate

PROGRAM = """
import asyncio, multiprocessing, threading, unimq, unimq.aio

def submit(queue):
    for number in range(200):
        queue.submit(number)

def own_client():
    submit(unimq.connect().queue("jobs"))

def late_thread():
    queue = unimq.connect().queue("jobs")
    threading.Thread(target=lambda: threading.main_thread().join() or submit(queue)).start()

def joins_its_threads():
    submit(jobs)
    for thread in threading.enumerate():
        thread.daemon or thread is threading.current_thread() or thread.join()

def with_asyncio():
    async def main():
        queue = (await unimq.aio.connect()).queue("jobs")
        for number in range(200):
            await queue.submit(number)

    asyncio.run(main())

jobs = unimq.connect().queue("jobs")
for target in (joins_its_threads, own_client, late_thread, with_asyncio):
    (worker := multiprocessing.get_context("fork").Process(target=target)).start()
    worker.join()
    assert worker.exitcode == 0
"""


@pytest.mark.parametrize("broker", ["rabbitmq", "activemq", "rocketmq"])
def test_submits_of_a_forked_worker_arrive(request, python, broker):
    url = isolate(shared_servers(request.config).url(broker))[0]
    result = python("-W", "ignore::DeprecationWarning", "-c", PROGRAM, UNIMQ_URL=url)
    assert (result.returncode, result.stderr) == (0, "")
    with unimq.connect(url, dedup="") as client:
        assert sorted(each.json() for each in listen(client.queue("jobs")).wait(800)) == sorted(
            [*range(200)] * 4
        )
