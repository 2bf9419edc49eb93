"""Crash counting alone, on the memory broker's tallies. A death is a watch that is never left."""

import pytest

import unimq
from unimq._engine.connections import Connector, SharedConnection
from unimq._engine.crashes import CrashWatch, Tallies, Turn, crash_token
from unimq._engine.scheduler import Job
from unimq.port import Address
from unimq.record import Record
from unimq.testing import Inbox
from unimq_memory.connection import MemoryConnection

JOBS = Address("queue", "jobs")


@pytest.fixture
def process(memory_url, clock):
    """Call it for the tallies of a new process."""
    return lambda: Tallies(SharedConnection(Connector(memory_url, clock), "counting"), clock)


@pytest.fixture
def watch(process, clock):
    return lambda tallies=None: CrashWatch(tallies or process(), JOBS, clock)


def fresh(id):
    return Job(Record(id, b""), id, 0)


def returned(id, **options):
    return Job(record := Record(id, b""), id, 0, crash_token(JOBS, record), **options)


@pytest.mark.parametrize(("may_be_first", "watched_deaths"), [(False, 3), (True, 4)])
def test_four_deaths_end_a_message_whether_or_not_the_first_was_watched(watch, may_be_first, watched_deaths):
    turns = [watch().enter(returned("m", may_be_first=may_be_first)) for _ in range(watched_deaths + 2)]
    # The count is cleared, so that a replay starts afresh.
    assert turns == [Turn.RUN] * watched_deaths + [Turn.CRASHED, Turn.RUN]


def test_handler_that_ends_is_never_counted(watch):
    for _ in range(10):
        own, job = watch(), returned("m")
        assert own.enter(job) is Turn.RUN
        own.leave(job, clear=True)


def test_job_that_only_waited_is_neither_counted_nor_cleared(watch):
    watch().enter(returned("m"))
    for _ in range(5):
        own, job = watch(), returned("m")
        own.join(fresh("other"))
        assert own.enter(job) is Turn.WAIT
        own.leave(job, clear=False)
    assert [watch().enter(returned("m")) for _ in range(3)] == [Turn.RUN, Turn.RUN, Turn.CRASHED]


def test_suspect_waits_for_the_others_and_then_runs_alone(watch):
    watch().enter(returned("suspect"))
    own, running, suspect, later = watch(), fresh("running"), returned("suspect"), fresh("later")
    assert own.join(running)
    assert (own.enter(suspect), own.enter(later), own.enter(returned("innocent"))) == (Turn.WAIT,) * 3
    own.leave(running, clear=True)
    assert (own.enter(suspect), own.join(later)) == (Turn.RUN, False)
    own.leave(suspect, clear=True)
    assert own.join(later)


def test_one_suspect_at_a_time_runs_in_a_process(watch, process):
    for id in "ab":
        watch().enter(returned(id))
    tallies, a, b = process(), returned("a"), returned("b")
    one, other = watch(tallies), watch(tallies)
    assert (one.enter(a), other.enter(b)) == (Turn.RUN, Turn.WAIT)
    one.leave(a, clear=True)
    assert other.enter(b) is Turn.RUN


def test_handler_that_never_ends_holds_a_suspect_for_a_minute(watch, clock):
    watch().enter(returned("suspect"))
    own, suspect = watch(), returned("suspect")
    own.join(fresh("endless"))
    turns = []
    for seconds in (0, 60, 1):
        clock.advance(seconds)
        turns.append(own.enter(suspect))
    assert turns == [Turn.WAIT, Turn.WAIT, Turn.RUN]


@pytest.mark.parametrize("error", [unimq.Refused("no"), KeyError("a fault in the adapter")])
def test_broker_that_cannot_count_stops_nothing_and_is_asked_again_later(watch, clock, monkeypatch, error):
    def refuse(*_):
        calls.append(clock.monotonic())
        raise error

    calls, own = [], watch()
    monkeypatch.setattr(MemoryConnection, "tally", refuse)
    for id, seconds in [("a", 0), ("b", 9), ("c", 1)]:
        clock.advance(seconds)
        assert own.enter(returned(id)) is Turn.RUN
    assert calls == [0, 10]


def test_each_attempt_and_each_message_without_an_id_has_a_count_of_its_own():
    records = [Record("a", b""), Record("a", b"", attempt=2), Record("", b"1"), Record("", b"2")]
    assert len({crash_token(JOBS, record) for record in records}) == 4


@pytest.mark.parametrize(
    ("redelivered", "id", "counts"),
    [(False, "a", []), (None, "a", [1, 0]), (True, "", [1, 0]), (None, "", [])],
)
def test_delivery_is_watched_unless_the_broker_knows_it_to_be_the_first(
    client, monkeypatch, redelivered, id, counts
):
    def fetch(*arguments, fetch=MemoryConnection.fetch):
        return [delivery._replace(redelivered=redelivered) for delivery in fetch(*arguments)]

    seen, queue = [], client.queue("jobs")
    monkeypatch.setattr("unimq._api.outgoing.new_id", lambda: id)
    monkeypatch.setattr(MemoryConnection, "fetch", fetch)
    monkeypatch.setattr(MemoryConnection, "set_tally", lambda *arguments: seen.append(arguments[-1]))
    with queue.consume(inbox := Inbox()):
        queue.publish("x")
        inbox.wait(1)
    assert seen == counts


def test_closing_clears_the_count_of_a_handler_that_still_runs(watch):
    for _ in range(10):
        own = watch()
        assert own.enter(returned("m")) is Turn.RUN
        own.pardon()


def test_success_in_a_process_that_stood_still_reaches_the_next_that_would_count_it_as_a_crash(watch):
    assert watch().enter(returned("m")) is Turn.RUN
    watch().note_done(fresh("m"))
    assert [watch().enter(returned("m")) for _ in range(3)] == [Turn.DONE, Turn.RUN, Turn.RUN]


def test_twins_with_no_id_that_run_side_by_side_are_never_blamed(watch):
    turns = {watch().enter(returned("", named_here=True)) for _ in range(10)}
    assert turns == {Turn.RUN, Turn.NEEDS_AN_ID}
