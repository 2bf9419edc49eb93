"""A signal's handler runs wherever the main thread happens to be, which may be inside an async handler."""

import pytest

PROGRAM = """
import asyncio, signal, sys, unimq.aio

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
signal.signal(signal.SIGHUP, lambda number, frame: sys.exit(4))
signal.signal(signal.SIGUSR1, signal.default_int_handler)
url = "memory://signals"

async def handle(message):
    for name in sys.argv[1:]:
        signal.raise_signal(getattr(signal, name))

async def main():
    async with unimq.aio.connect(url, dedup=url) as mq:
        await mq.queue("jobs").publish("x")
        await mq.queue("jobs").consume(handle, retry=unimq.Retry(times=0))
        await asyncio.sleep(20)

try:
    asyncio.run(main())
except (KeyboardInterrupt, SystemExit) as error:
    with unimq.connect(url, dedup=url) as mq:
        print(repr(error), [message.attempt for message in mq.queue("jobs").receive(timeout=20)])
"""


@pytest.mark.parametrize(
    ("signals", "error"),
    [
        ("SIGTERM", "SystemExit(3)"),
        ("SIGHUP", "SystemExit(4)"),
        ("SIGUSR1", "KeyboardInterrupt()"),
        # At the first, asyncio only cancels the main task.
        ("SIGINT SIGINT", "KeyboardInterrupt()"),
    ],
)
def test_exit_by_a_signal_ends_the_program_and_spends_no_attempt(python, signals, error):
    result = python("-c", PROGRAM, *signals.split())
    assert (result.stdout, result.stderr) == (f"{error} [1]\n", "")
