"""The scheduler alone: no thread, no broker and no real time."""

import pytest

from unimq._engine.claims import Claim
from unimq._engine.scheduler import Job, Scheduler
from unimq.record import Record


@pytest.fixture
def asked():
    """The jobs whose claims the scheduler has asked for."""
    return []


@pytest.fixture
def scheduler(clock, asked):
    return Scheduler(clock, bool, asked.extend)


def jobs(*names, claimed=False):
    """A name's letter is its order key, if a digit follows."""
    claim = Claim(b"", "", None, None, None) if claimed else None
    return [Job(Record(name, b""), name, 0, lane=name[0] if name[1:] else "", claim=claim) for name in names]


def take_all(scheduler):
    return list(iter(lambda: scheduler.take(0, bool), None))


def test_jobs_without_a_key_are_all_ready_in_their_order(scheduler):
    scheduler.add(added := jobs("a", "b", "c"))
    assert take_all(scheduler) == added
    assert (scheduler.ready, scheduler.taken, scheduler.waiting) == (0, 3, 0)


def test_each_key_gives_its_next_job_only_when_the_last_is_removed(scheduler):
    a1, a2, b1, _ = added = jobs("a1", "a2", "b1", "a3")
    scheduler.add(added)
    assert (take_all(scheduler), scheduler.waiting) == ([a1, b1], 2)
    scheduler.remove(b1)
    assert take_all(scheduler) == []
    scheduler.remove(a1)
    scheduler.remove(a1)
    assert take_all(scheduler) == [a2]


def test_job_that_is_put_back_holds_its_key_and_comes_up_on_time(scheduler, clock):
    scheduler.add(jobs("a1", "a2"))
    [a1] = take_all(scheduler)
    scheduler.put_back([a1], 60)
    clock.advance(59.999)
    scheduler.run_timers()
    assert (take_all(scheduler), scheduler.quiet_for(10)) == ([], pytest.approx(0.001))
    clock.advance(0.001)
    scheduler.run_timers()
    assert (take_all(scheduler), scheduler.quiet_for(10)) == ([a1], 10)


def test_timers_run_by_their_time_and_then_in_the_order_that_they_were_set(scheduler, clock):
    ran = []
    for name, delay in [("late", 2), ("first", 1), ("second", 1), ("never", 3)]:
        scheduler.later(delay, lambda name=name: ran.append(name))
    clock.advance(2)
    scheduler.run_timers()
    assert ran == ["first", "second", "late"]


def test_claim_is_asked_for_only_when_a_job_is_at_the_head_of_its_key(scheduler, asked):
    a1, a2, b = added = jobs("a1", "a2", "b", claimed=True)
    scheduler.add(added)
    assert (asked, take_all(scheduler)) == ([a1, b], [])
    scheduler.make_ready([a1])
    assert take_all(scheduler) == [a1]
    scheduler.remove(a1)
    assert (asked[2:], take_all(scheduler)) == ([a2], [])


def test_dropped_job_is_brought_back_by_no_timer_or_claim(scheduler, clock):
    retried, aside, unclaimed = added = jobs("a", "b", "c", claimed=True)
    scheduler.add(added)
    scheduler.make_ready([retried, aside])
    take_all(scheduler)
    scheduler.put_back([retried], 1)
    scheduler.put_aside(aside, 1, lambda: pytest.fail("it was dropped"))
    assert scheduler.drop_waiting(bool) == {retried, aside, unclaimed}
    clock.advance(1)
    scheduler.run_timers()
    scheduler.make_ready([unclaimed])
    assert (take_all(scheduler), scheduler.jobs()) == ([], set())


def test_running_job_holds_its_key_against_its_own_redelivery(scheduler):
    scheduler.add(jobs("a1", "a2"))
    [running] = take_all(scheduler)
    assert [job.receipt for job in scheduler.drop_waiting(bool)] == ["a2"]
    scheduler.add(again := jobs("a1", "a2"))
    assert take_all(scheduler) == []
    scheduler.remove(running)
    assert take_all(scheduler) == again[:1]


def test_dropping_some_leaves_the_others_in_their_places(scheduler):
    a1, a2, b1, _, c = added = jobs("a1", "a2", "b1", "b2", "c")
    scheduler.add(added)
    scheduler.drop_waiting(lambda job: job is a1)
    assert take_all(scheduler) == [b1, c, a2]


def test_taker_that_is_cancelled_leaves_the_job_to_another(scheduler):
    scheduler.add(added := jobs("a"))
    assert scheduler.take(None, lambda: True) is None
    assert take_all(scheduler) == added
