"""`aio_mq` is on the loop of the test that asks for it, however wide that loop is."""

import pytest

TESTS = """
import pytest

async def round_trip(aio_mq):
    await aio_mq.queue("q").publish("x")
    assert [message.text for message in await aio_mq.queue("q").receive()] == ["x"]
"""
ONE_TEST = """
@pytest.mark.asyncio({marked})
async def test_{number}(aio_mq):
    await round_trip(aio_mq)
"""


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["asyncio_default_test_loop_scope=session", "asyncio_default_fixture_loop_scope=module"],
    ],
    ids=["defaults", "wide defaults"],
)
def test_aio_mq_follows_the_tests_loop(python, tmp_path, settings):
    marks = ["", *(f"loop_scope={scope!r}" for scope in ("function", "module", "module", "session")), ""]
    tests = [ONE_TEST.format(marked=marked, number=number) for number, marked in enumerate(marks)]
    (tmp_path / "test_loops.py").write_text(TESTS + "".join(tests))
    result = python("-m", "pytest", "-q", *(f"--override-ini={setting}" for setting in settings))
    assert f"{len(marks)} passed" in result.stdout and result.returncode == 0, result.stdout
