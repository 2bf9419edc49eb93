"""A queue that a real broker has stopped holds up no other. test_stuck_destinations.py has the details."""

import asyncio

import pytest

import unimq
import unimq.aio
from unimq.testing import start
from unimq_contract.support import listen, until_marker

pytestmark = [pytest.mark.xdist_group("stuck"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

SOON = 15
LONG = 120


def check_others_go_on(url, stop, mend):
    """Both clients get stuck on the queue. Each body is stored once and in order when it is mended."""

    bodies = [str(n) for n in range(20)]

    async def main():
        async with unimq.aio.connect(url, dedup="", timeout=LONG) as aio:
            stop()
            held = [stuck.submit(body) for body in bodies]
            await asyncio.to_thread(lambda: other.submit("threads").result(SOON))
            # This client has yet to declare the queue.
            also_held = await aio.queue("stuck").submit("late")
            await asyncio.wait_for(aio.queue("other").publish("asyncio"), SOON)
            assert not held[-1].done() and not also_held.done()
            mend()
            inbox = listen(stuck)
            await also_held
            held[-1].result(LONG)
            return inbox

    with unimq.connect(url, dedup="", timeout=LONG) as mq:
        stuck, other = mq.queue("stuck"), mq.queue("other")
        texts = until_marker(asyncio.run(main()), stuck)
        assert [text for text in texts if text.isdigit()] == bodies
        assert texts.count("late") == 1
        assert until_marker(listen(other), other) == ["threads", "asyncio"]


def test_activemq_queue_under_flow_control():
    policy = """<policyEntries><policyEntry queue="stuck" memoryLimit="1mb">
        <pendingQueuePolicy><vmQueueCursor/></pendingQueuePolicy></policyEntry>"""
    with start("activemq") as server:
        config = server.folder / "activemq.xml"
        config.write_text(config.read_text().replace("<policyEntries>", policy))
        server.restart()

        def fill():
            with unimq.connect(server.url, dedup="") as mq:
                mq.queue("stuck").publish("x" * 1_500_000)

        check_others_go_on(server.url, fill, lambda: None)


def test_rabbitmq_queue_whose_process_is_suspended():
    with start("rabbitmq") as server:
        check_others_go_on(
            server.url,
            lambda: server.ctl("eval", "sys:suspend('%2F_stuck')."),
            lambda: server.ctl("eval", "sys:resume('%2F_stuck')."),
        )
