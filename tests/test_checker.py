"""The checker that judges the fault tests must be able to fail."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unimq_contract.checker import faults, longest_calm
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


def test_only_a_forgotten_mark_excuses_a_repeat():
    run = ledger("a+k-0 a=k-0 a+k-1 a=k-1 b+k-0 b=k-0 b+k-1 b=k-1")
    assert faults(["k-0", "k-1"], run, forgotten=lambda entry: entry.at == 3) == ["handled twice: k-0"]


spans = st.lists(st.integers(0, 20), min_size=2, max_size=2).map(sorted)


@given(spans, st.lists(spans))
def test_longest_calm_is_the_longest_span_that_no_upset_breaks_into(span, upsets):
    calm = [
        end - start
        for start, end in itertools.combinations(range(span[0], span[1] + 1), 2)
        if not any(began < end and ended > start for began, ended in upsets)
    ]
    assert longest_calm(*span, upsets) == max(calm, default=0)
