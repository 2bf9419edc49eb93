"""No order of events loses, doubles or reorders a message.

Two consumers share a queue on the memory broker, with the real fetch loop, subscription, scheduler, claims,
invocation and settlement. No thread runs: each rule takes one step that some thread would take.
"""

import itertools
import logging
import os
import types
from collections import Counter, deque
from concurrent.futures import Future
from contextlib import suppress

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import unimq
from unimq._api.outgoing import Outgoing, to_record
from unimq._engine.claims import Claims
from unimq._engine.connections import Connector
from unimq._engine.crashes import Tallies
from unimq._engine.invocation import Driver, Invoker
from unimq._engine.outcomes import Outcomes
from unimq._engine.pulse import Pulse
from unimq._engine.rosters import Membership
from unimq._engine.scheduler import Scheduler
from unimq._engine.services import Services
from unimq._engine.subscription import Subscription
from unimq._model.clock import SimulatedClock
from unimq.dedup import open_store
from unimq.port import Address, Deadline
from unimq_memory.broker import brokers
from unimq_memory.connection import MemoryConnection

RETRY = unimq.Retry(times=2, delay=1)
EXAMPLES = int(os.environ.get("UNIMQ_EXAMPLES") or 150)
consumers = st.integers(0, 1)


class TakingBack(MemoryConnection):
    """A broker that can take back all that a consumer holds, as at a rebalance."""

    takes_back = False
    _lost = ()

    def fetch(self, prefetch, timeout):
        if self.takes_back:
            self._subscription[1].ready.extendleft((record, True) for record in reversed(self._held.values()))
            self.takes_back, self._lost, self._held = False, list(self._held), {}
        return super().fetch(prefetch, timeout)

    def taken_back(self):
        lost, self._lost = self._lost, ()
        return lost


class Sends(deque):
    """In the send queue's place: a copy is stored, or refused, when a rule says so."""

    def submit(self, address, records, wait_for_room):
        self.append((address, records, future := Future()))
        return future


class Consumer(Driver):
    def __init__(self, machine, prefetch):
        self.machine, self.sends, self.running = machine, Sends(), {}
        connector, clock, store = machine.connector, machine.clock, open_store(machine.url, 1)
        self.claims = Claims(store, 10**9, clock, print) if machine.dedup else None
        # No rule here needs the roster, and no process stands still.
        parts = Tallies(None, clock), None, Pulse(10**9, list), Outcomes()
        services = Services(connector, self.sends, self.claims, *parts, clock, 1)
        membership = Membership(machine.address, "scope")
        self.subscription = Subscription(services, machine.address, prefetch, 1, membership)
        self.loop = self.subscription.loop
        self.loop.subscribe(1)
        self.invoker = Invoker(self.subscription, self, RETRY)

    def call(self, job):
        self.machine.on_start(self, job)
        return job

    @types.coroutine
    def result_of(self, returned):
        yield

    def is_interruption(self, error):
        # Or the path would take a failed check for a failed handler.
        return isinstance(error, AssertionError | GeneratorExit)

    def start_handler(self):
        if job := self.subscription.scheduler.take(0, bool):
            with suppress(StopIteration):
                (invocation := self.invoker.invoke(job)).send(None)
                self.running[job] = invocation

    def end_handler(self, index, error):
        if self.running:
            job = list(self.running)[index % len(self.running)]
            invocation = self.running.pop(job)
            if not error:
                self.machine.succeeded.append(job.record.id)
            with suppress(StopIteration):
                invocation.throw(error) if error else invocation.send(None)

    def answer_send(self, outcome):
        if self.sends:
            address, records, future = self.sends.popleft()
            if outcome != "refused":
                self.machine.publisher.send(address, records)
            future.set_result("") if outcome == "stored" else future.set_exception(unimq.Unavailable(outcome))


class Machine(RuleBasedStateMachine):
    ordered = dedup = False

    @initialize(prefetches=st.tuples(st.integers(1, 4), st.integers(1, 4)))
    def connect(self, prefetches):
        self.clock, self.name = SimulatedClock(), os.urandom(8).hex()
        self.url, self.address = f"memory://{self.name}", Address("queue", "jobs", ordered=self.ordered)
        self.connector = Connector(self.url, self.clock)
        self.connector.hosts.kind = TakingBack
        self.publisher = self.connector.open(Deadline(1))
        self.consumers = [Consumer(self, prefetch) for prefetch in prefetches]
        self.published, self.copies, self.succeeded = {}, Counter(), []
        #: Something has happened after which delivery is at least once.
        self.may_repeat = False

    def dead(self):
        return [record.id for record in self.publisher.browse(self.address.dead_letters, 10**6)]

    def on_start(self, consumer, job):
        record, running = job.record, [each.record for c in self.consumers for each in c.running]
        assert self.clock.now_ms() >= max(record.due, self.published[record.id].due), "early"
        assert not 0 < record.expires <= self.clock.now_ms(), "expired"
        assert record.attempt <= RETRY.times + 1
        if self.dedup:
            assert record.id not in [*self.succeeded, *(each.id for each in running)], "doubled"
            assert consumer.claims.is_good(job.claim), "on a claim that may have run out"
        if job.lane:
            # A consumer that was cut off may still be in its handler.
            beside = [each.record for each in consumer.running] if self.may_repeat else running
            assert job.lane not in [each.order_key for each in beside], "two at once"
            earlier = itertools.takewhile(lambda each: each.id != record.id, self.published.values())
            ended = {*self.succeeded, *self.dead()}
            assert {each.id for each in earlier if each.order_key == job.lane} <= ended, "reordered"

    @rule(keys=st.lists(st.sampled_from("ab"), min_size=1, max_size=3), ttl=st.sampled_from([None, None, 4]))
    def publish(self, keys, ttl):
        for key in keys:
            self.send(Outgoing(b"", order_key=key, ttl=ttl))

    @rule(delay=st.sampled_from([1, 5]))
    def publish_delayed(self, delay):
        self.send(Outgoing(b"", delay=delay))

    @rule(index=st.integers(0, 9))
    def publish_a_copy(self, index):
        if self.published:
            record = list(self.published.values())[index % len(self.published)]
            self.copies[record.id] += 1
            self.publisher.send(self.address, [record])

    def send(self, message):
        message.id = str(len(self.published))
        self.published[message.id] = record = to_record(message, self.clock)
        self.copies[record.id] += 1
        self.publisher.send(self.address, [record])

    @rule(who=consumers)
    def fetch(self, who):
        self.consumers[who].loop.turn(0)

    @rule(who=consumers)
    def claim(self, who):
        if claims := self.consumers[who].claims:
            claims.turn()

    @rule(who=consumers)
    def start_handler(self, who):
        self.consumers[who].start_handler()

    @rule(who=consumers)
    def fetch_claim_and_start(self, who):
        """The usual order, without which few runs would get as far as a handler."""
        for step in (self.fetch, self.claim, self.start_handler):
            step(who)

    @rule(
        who=consumers, index=st.integers(0, 3), kind=st.sampled_from([None, None, ValueError, unimq.Reject])
    )
    def end_handler(self, who, index, kind):
        self.consumers[who].end_handler(index, kind and kind())

    @rule(who=consumers, outcome=st.sampled_from(["stored", "stored", "refused", "unconfirmed"]))
    def answer_send(self, who, outcome):
        self.may_repeat |= outcome == "unconfirmed" and bool(self.consumers[who].sends)
        self.consumers[who].answer_send(outcome)

    @rule(seconds=st.sampled_from([0.1, 1.1, 6]))
    def wait(self, seconds):
        self.clock.advance(seconds)

    @rule()
    def deliver_early(self):
        """As a broker does whose waiting places have fixed lengths."""
        queue = brokers[self.name].queues["jobs", False]
        queue.ready += [(record, False) for *_, record in queue.delayed]
        queue.delayed.clear()

    @rule(who=consumers, how=st.sampled_from(["cut", "taken back"]))
    def lose_deliveries(self, who, how):
        self.may_repeat, loop = True, self.consumers[who].loop
        if how == "cut":
            loop.end_session()
            loop.subscribe(1)
        else:
            loop._connection.takes_back = True
            loop.turn(0)

    @invariant()
    def nothing_is_lost(self):
        assert {*self.succeeded, *self.dead(), *self.stored()} == set(self.published)
        assert [each.subscription.problem for each in self.consumers] == [None, None]

    def stored(self):
        queue = brokers[self.name].queues["jobs", False]
        stored = [record for record, _ in queue.ready] + [record for *_, record in queue.delayed]
        stored += [record for each in self.consumers for record in each.loop._connection._held.values()]
        return [record.id for record in stored]

    def teardown(self):
        """With no more faults, every message reaches its end, and nothing is left in anybody's hands."""
        if not hasattr(self, "consumers"):
            return
        for _ in range(6 * sum(self.copies.values()) + 10):
            self.clock.advance(1.1)
            for who, consumer in enumerate(self.consumers):
                self.fetch_claim_and_start(who)
                consumer.end_handler(0, None)
                consumer.answer_send("stored")
                consumer.loop.hurry_acks()
        self.nothing_is_lost()
        assert self.stored() == []
        assert [each.subscription.jobs() for each in self.consumers] == [set(), set()]
        assert not any(each.claims and each.claims._held for each in self.consumers)
        if not (self.may_repeat or self.dedup):
            assert Counter([*self.succeeded, *self.dead()]) == self.copies
        del brokers[self.name]


@pytest.mark.parametrize("dedup", [False, True], ids=["plain", "dedup"])
@pytest.mark.parametrize("ordered", [False, True], ids=["unordered", "ordered"])
def test_no_order_of_events_loses_doubles_or_reorders_a_message(ordered, dedup, caplog):
    caplog.set_level(logging.CRITICAL, "unimq")
    machine = type("Machine", (Machine,), {"ordered": ordered, "dedup": dedup})
    run_state_machine_as_test(machine, settings=settings(max_examples=EXAMPLES, stateful_step_count=60))


def test_claim_is_not_left_behind_when_other_threads_run_in_the_middle_of_an_abandoning(monkeypatch):
    """The rules above take whole steps, so they cannot meet this."""

    def remove_after_the_others(job):
        consumer.claims.turn()
        scheduler.run_timers()
        Scheduler.remove(scheduler, job)

    machine = type("Machine", (Machine,), {"dedup": True})()
    machine.connect((1, 1))
    machine.publish("a", None)
    machine.fetch(0)
    machine.claim(0)
    consumer = machine.consumers[0]
    scheduler = consumer.subscription.scheduler
    job = scheduler.take(0, bool)
    machine.lose_deliveries(0, "cut")
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "remove", remove_after_the_others)
        consumer.subscription.pass_over(job)
    machine.teardown()
    assert machine.succeeded == ["0"]
