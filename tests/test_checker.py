"""The checker that judges the fault tests must be able to fail."""

import pytest

from unimq_contract.checker import faults
from unimq_contract.worker import Entry


def ledger(text):
    """Each item is worker, event and ID, as in "a+k#0": + starts, = is done, ! failed."""
    events = {"+": "start", "=": "done", "!": "failed"}
    return [
        Entry(events[item[1]], item[2:], 1, item[0], 0, "s", item[2], at)
        for at, item in enumerate(text.split())
    ]


@pytest.mark.parametrize(
    ("run", "options", "expected"),
    [
        ("a+k#0 a!k#0 a+k#0 a=k#0 b+k#1 b=k#1", {}, []),
        ("a+k#0 a=k#0 a+k#1", {}, ["lost: k#1"]),
        ("a+k#0 a=k#0 a+k#1 a!k#1", {"dead": ["k#1"]}, []),
        ("a+k#0 a=k#0", {"dead": ["k#1"]}, ["dead-lettered without failing: k#1"]),
        ("a+k#0 a=k#0 a+k#1 a=k#1 b+k#1 b=k#1", {}, ["handled twice: k#1", "out of order: k#1"]),
        ("a+k#0 a=k#0 a+k#1 a=k#1 b+k#1 b=k#1", {"killed": {"a"}}, []),
        ("a+k#0 a=k#0 a+k#1 b+k#1 b=k#1", {"killed": {"a"}}, []),
        (
            "a+k#0 a=k#0 a+k#1 b+k#0 b=k#0 b+k#1 b=k#1",
            {"killed": {"a"}},
            ["handled twice: k#0", "out of order: k#0"],
        ),
        ("a+k#1 a=k#1 a+k#0 a=k#0", {}, ["out of order: k#1", "out of order: k#0"]),
        ("a+k#0 b+k#0 a!k#0 b=k#0 b+k#1 b=k#1", {}, ["in two places at once: k#0 and k#0"]),
    ],
)
def test_checker_finds_exactly_what_is_wrong(run, options, expected):
    assert faults(["k#0", "k#1"], ledger(run), ordered=True, **options) == expected
