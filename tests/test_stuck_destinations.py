"""One destination that hangs or keeps failing holds up no other, on a memory broker with faults to order."""

import asyncio
import random
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest

import unimq
import unimq.aio
from unimq._engine import detours, send_queue
from unimq._engine.detours import MOST_LANES
from unimq._engine.lane import WINDOW_MESSAGES
from unimq.adapter import Adapter
from unimq.port import StoredWeakly, Unavailable
from unimq.record import Record
from unimq.testing import Inbox, eventually
from unimq_memory.broker import brokers
from unimq_memory.connection import MemoryConnection

#: Far below a stuck send's timeout, and far above the wait that it may cause.
SOON = 10
LONG = 60


def label(address):
    return address.path + "!" * address.dead


class Broker:
    """The faults, and what the adapter has seen. A destination is its path, with ! for its dead letters."""

    def __init__(self):
        #: "blocks" stores once it is mended, "never confirms" stores at once, "fails" raises at once, and
        #: "declaring" hangs there. The destination "*" stands for all.
        self.faults = {}
        self.stored = []
        self.tries = Counter()
        self.declarations = Counter()
        self.waiting = Counter()
        self.last_used = {}
        self.publishing = set()
        self.opened = self.most_publishing = 0

    def fault(self, name):
        return self.faults.get(name) or self.faults.get("*")

    def texts(self, name):
        return [text for where, text in self.stored if where == name]


class Faulty(MemoryConnection):
    rig: Broker

    def open(self):
        self.rig.opened += 1
        super().open()

    def close(self):
        self.rig.publishing.discard(self)
        super().close()

    def _hang_while(self, name, fault):
        self.rig.waiting[name] += 1
        try:
            while self.rig.fault(name) == fault:
                self.deadline.slice(f"{name} {fault}")
                time.sleep(0.005)
        finally:
            self.rig.waiting[name] -= 1

    def declare(self, address):
        self._hang_while(label(address), "declaring")
        self.rig.declarations[label(address)] += 1
        super().declare(address)

    def send(self, address, records):
        rig, name = self.rig, label(address)
        rig.publishing.add(self)
        rig.most_publishing = max(rig.most_publishing, len(rig.publishing))
        rig.last_used[name] = self
        rig.tries[name] += 1
        if rig.fault(name) == "fails":
            raise Unavailable(f"{name} fails")
        self._hang_while(name, "blocks")
        super().send(address, records)
        rig.stored += [(name, record.body.decode()) for record in records]
        self._hang_while(name, "never confirms")
        if rig.fault(name) == "raises weakly":
            raise StoredWeakly("not flushed")
        return {0: StoredWeakly("not flushed")} if rig.fault(name) == "weakly" else {}


@pytest.fixture
def broker(monkeypatch):
    monkeypatch.setattr(Faulty, "rig", Broker(), raising=False)
    monkeypatch.setattr(Adapter, "connection_class", lambda _: Faulty)
    return Faulty.rig


@pytest.fixture
def connect(broker, memory_url, monkeypatch):
    """The watcher ticks ten times as fast as usual, unless a test asks otherwise."""
    with ExitStack() as stack:

        def connect(timeout=LONG, tick=0.02, heartbeat=3600):
            monkeypatch.setattr(send_queue, "TICK", tick)
            client = unimq.connect(memory_url.replace("=3600", f"={heartbeat}"), dedup="", timeout=timeout)
            stack.callback(client.close, 0)
            return client

        yield connect


def own_threads():
    return [
        each for each in threading.enumerate() if each.name.startswith(("unimq-publish", "unimq-restore"))
    ]


def numbers(count):
    return [str(n) for n in range(count)]


def confirm(futures):
    return [future.result(SOON) for future in futures]


def restart(client):
    broker = brokers[client._engines.current.connector.hosts.in_order[0].host]
    broker.crash()
    broker.queues.clear()
    broker.topics.clear()
    broker.up = True


def test_others_wait_about_a_second_and_only_once(broker, connect):
    mq = connect(tick=detours.TICK)
    stuck, other = mq.queue("stuck"), mq.queue("other")
    broker.faults["stuck"] = "blocks"
    waits = []
    for _ in range(5):
        stuck.submit("x")
        began = time.monotonic()
        other.publish("x")
        waits.append(time.monotonic() - began)
    assert 0.7 < waits[0] < 3
    assert sum(waits[1:]) < 2


@pytest.mark.parametrize("fault", ["blocks", "never confirms", "fails", "declaring"])
@pytest.mark.parametrize("call", ["publish", "submit", "publish_many"])
def test_others_go_on_and_the_stuck_one_ends_whole_and_in_order(broker, connect, fault, call):
    mq = connect()
    stuck, other = mq.queue("stuck"), mq.queue("other")
    mq._engines.current.connector.declared.clear()
    broker.faults["stuck"] = fault
    calls = {
        "publish": lambda target: [target.publish(text) for text in numbers(20)],
        "submit": lambda target: confirm([target.submit(text) for text in numbers(20)]),
        "publish_many": lambda target: target.publish_many(numbers(20)),
    }
    with ThreadPoolExecutor() as pool:
        held = pool.submit(calls[call], stuck)
        try:
            eventually(lambda: broker.tries["stuck"] or broker.waiting["stuck"])
            for each in calls.values():
                pool.submit(each, other).result(SOON)
            assert not held.done()
        finally:
            broker.faults.clear()
        held.result(SOON)
    assert broker.texts("other") == numbers(20) * 3
    assert broker.texts("stuck") == numbers(20)


@pytest.mark.parametrize("fault", ["blocks", "fails"])
def test_stuck_one_fills_only_its_own_window(broker, connect, fault):
    mq = connect()
    stuck, other = mq.queue("stuck"), mq.queue("other")
    broker.faults["stuck"] = fault
    futures = [stuck.submit(text) for text in numbers(WINDOW_MESSAGES)]
    with ThreadPoolExecutor() as pool:
        one_too_many = pool.submit(stuck.submit, str(WINDOW_MESSAGES))
        try:
            pool.submit(lambda: confirm([other.submit("x") for _ in range(WINDOW_MESSAGES + 1)])).result(SOON)
            assert not one_too_many.done()
        finally:
            broker.faults.clear()
    confirm([*futures, one_too_many.result()])
    assert broker.texts("stuck") == numbers(WINDOW_MESSAGES + 1)


@pytest.mark.parametrize("fault", ["blocks", "fails"])
def test_task_that_waits_for_the_stuck_ones_window_holds_up_no_other_task(broker, memory_url, fault):
    async def main():
        async with unimq.aio.connect(memory_url, dedup="", timeout=LONG) as mq:
            stuck, other = mq.queue("stuck"), mq.queue("other")
            broker.faults["stuck"] = fault
            try:
                for text in numbers(WINDOW_MESSAGES):
                    await stuck.submit(text)
                too_many = [asyncio.create_task(stuck.publish(str(WINDOW_MESSAGES + n))) for n in range(3)]
                await asyncio.wait_for(other.publish("x"), SOON)
                assert not any(task.done() for task in too_many)
            finally:
                broker.faults.clear()
            await asyncio.gather(*too_many)

    asyncio.run(main())
    assert broker.texts("stuck") == numbers(WINDOW_MESSAGES + 3)


def test_waiting_for_room_needs_no_thread_and_ends_by_its_timeout(broker, connect):
    mq = connect()
    queue, stuck, other = mq._engines.current.send_queue, mq.queue("stuck"), mq.queue("other")
    broker.faults["stuck"] = "blocks"
    stuck.submit(bytes(1))
    for _ in range(17):
        queue.submit(stuck._address, [Record("id", bytes(1_000_000))], wait_for_room=False)
    queue.when_room(other._address, LONG).result(SOON)
    assert (queue.has_room(other._address), queue.has_room(stuck._address)) == (True, False)
    with pytest.raises(unimq.Unavailable, match="window is full"):
        queue.when_room(stuck._address, 0.05).result(SOON)
    room = queue.when_room(stuck._address, LONG)
    broker.faults.clear()
    room.result(SOON)


def test_what_was_confirmed_earlier_in_the_batch_does_not_wait(broker, connect):
    mq = connect(tick=LONG)
    gate, early, stuck = mq.queue("gate"), mq.queue("early"), mq.queue("stuck")
    broker.faults |= {"gate": "blocks", "stuck": "blocks"}
    gate.submit("x")
    eventually(lambda: broker.waiting["gate"])
    first, _ = early.submit("x"), stuck.submit("x")
    del broker.faults["gate"]
    first.result(SOON)


@pytest.mark.parametrize("fault", ["blocks", "fails"])
def test_dead_letters_that_are_stuck_hold_up_neither_retries_nor_publishes(broker, connect, fault):
    def handler(message):
        if message.text == "poison":
            raise unimq.Reject("no")
        if message.attempt == 1:
            raise ValueError("once more")
        inbox(message)

    queue, inbox = connect().queue("jobs"), Inbox()
    broker.faults["jobs!"] = fault
    queue.consume(handler, retry=unimq.Retry(times=1, delay=0))
    queue.publish("poison")
    eventually(lambda: broker.tries["jobs!"])
    queue.submit("retried").result(SOON)
    inbox.wait(1, timeout=SOON)
    broker.faults.clear()
    eventually(lambda: broker.texts("jobs!") == ["poison"])


def test_two_destinations_keep_their_order_before_a_fault_and_after_it(broker, connect, monkeypatch):
    def check_order():
        broker.stored.clear()
        for text in numbers(100):
            confirm([a.submit(text), b.submit(text)])
        assert broker.stored == [(name, text) for text in numbers(100) for name in "ab"]
        assert broker.last_used["a"] is broker.last_used["b"]

    monkeypatch.setattr(detours, "_CALM", 0.1)
    monkeypatch.setattr(detours, "_MOST_IDLE", 1)
    mq = connect(tick=0.05)
    a, b = mq.queue("a"), mq.queue("b")
    check_order()
    broker.faults["a"] = "blocks"
    held = a.submit("held")
    b.submit("passes").result(SOON)
    broker.faults.clear()
    held.result(SOON)
    eventually(lambda: len(broker.publishing) == 1)
    check_order()


def test_destination_that_blocks_again_and_again_keeps_its_own_connection(broker, connect):
    mq = connect()
    flapping, other = mq.queue("flapping"), mq.queue("other")
    for _ in range(4):
        broker.faults["flapping"] = "blocks"
        held = flapping.submit("slow")
        other.submit("x").result(SOON)
        broker.faults.clear()
        held.result(SOON)
        flapping.publish("quick")
        assert broker.last_used["flapping"] is not broker.last_used["other"]
    assert broker.texts("flapping") == ["slow", "quick"] * 4


def test_stuck_destination_is_remembered_after_its_connection_has_gone(broker, connect, monkeypatch):
    monkeypatch.setattr(detours, "_MOST_IDLE", 0)
    before = len(own_threads())
    mq = connect(timeout=0.5)
    stuck, other = mq.queue("stuck"), mq.queue("other")
    broker.faults["stuck"] = "blocks"
    with pytest.raises(unimq.Unavailable, match="stuck blocks"):
        stuck.publish("x")
    eventually(lambda: len(own_threads()) == before + 2)
    other.publish("x")
    main = broker.last_used["other"]
    assert "stuck blocks" in str(stuck.submit("x").exception(SOON))
    assert broker.last_used["stuck"] is not main


def test_slow_send_outlasts_its_oldest_message_and_makes_no_copy(broker, connect):
    mq = connect(timeout=3)
    gate, slow = mq.queue("gate"), mq.queue("slow")
    broker.faults |= {"gate": "blocks", "slow": "never confirms"}
    # While the connection is in use here, both messages join one batch.
    with mq._engines.current.send_queue.connection.use(LONG):
        gate.submit("x")
        eventually(lambda: mq._engines.current.send_queue._detours.main.attempt)
        old = slow.submit("old")
        eventually(lambda: old.deadline.left < 0.5)
        young = slow.submit("young")
    assert isinstance(old.exception(SOON), unimq.Unavailable)
    eventually(lambda: young.deadline.left < 1.6)
    broker.faults.clear()
    young.result(SOON)
    assert broker.texts("slow").count("young") == 1


@pytest.mark.parametrize("fault", ["blocks", "fails"])
def test_every_send_ends_by_its_timeout_however_many_destinations_are_stuck(broker, connect, fault):
    mq = connect(timeout=1)
    queues = [mq.queue(name) for name in numbers(40)]
    broker.faults["*"] = fault
    began = time.monotonic()
    futures = [queue.submit("x") for queue in queues * 3]
    assert {type(future.exception(SOON)) for future in futures} == {unimq.Unavailable}
    assert time.monotonic() - began < 1 + 3


def test_broker_that_is_slow_for_all_gets_few_connections_and_no_copies(broker, connect):
    before, mq = len(own_threads()), connect(tick=0.005)
    queues = [mq.queue(name) for name in numbers(40)]
    broker.faults["*"] = "never confirms"
    opened = broker.opened
    futures = [queue.submit(text) for text in numbers(3) for queue in queues]
    stuck = mq._engines.current.send_queue._detours
    eventually(lambda: (attempt := stuck.main.attempt) and attempt.ticks > 50)
    assert broker.opened - opened == MOST_LANES - 1
    assert len(own_threads()) == before + MOST_LANES + 1
    broker.faults.clear()
    confirm(futures)
    assert {tuple(broker.texts(name)) for name in numbers(40)} == {("0", "1", "2")}


def test_broker_that_is_down_gets_one_connection_at_a_time(broker, connect, memory_url):
    before, mq = len(own_threads()), connect()
    queues = [mq.queue(name) for name in numbers(40)]
    memory = brokers[mq._engines.current.connector.hosts.in_order[0].host]
    memory.crash()
    opened = broker.opened
    futures = [queue.submit("x") for queue in queues]
    eventually(lambda: broker.opened - opened >= 4)
    assert len(own_threads()) == before + 2
    memory.up = True
    confirm(futures)
    assert broker.stored == [(name, "x") for name in numbers(40)]


@pytest.mark.parametrize("fault", ["blocks", "fails"])
def test_others_go_on_when_more_are_stuck_than_there_are_connections(broker, connect, fault):
    mq = connect(tick=0.005)
    other, futures = mq.queue("other"), []
    for name in numbers(2 * MOST_LANES):
        queue = mq.queue(name)
        broker.faults[name] = fault
        futures += [queue.submit(text) for text in numbers(3)]
        other.submit("x").result(SOON)
    assert broker.most_publishing <= MOST_LANES
    broker.faults.clear()
    confirm(futures)
    assert {tuple(broker.texts(name)) for name in numbers(2 * MOST_LANES)} == {("0", "1", "2")}


def test_failing_destinations_that_share_a_connection_take_turns(broker, connect, monkeypatch):
    monkeypatch.setattr(detours, "MOST_LANES", 3)
    mq = connect()
    first, second, other = mq.queue("first"), mq.queue("second"), mq.queue("other")
    broker.faults |= {"first": "fails", "second": "fails"}
    first.submit("x")
    mended = second.submit("x")
    other.submit("x").result(SOON)
    del broker.faults["second"]
    mended.result(SOON)


def test_memory_is_bounded_however_many_destinations_fail(broker, connect, monkeypatch):
    monkeypatch.setattr(detours, "_MOST_WINDOWS", 2)
    monkeypatch.setattr(detours, "MOST_LANES", 3)
    mq = connect()
    queue, other = mq._engines.current.send_queue, mq.queue("other")
    for name in "ab":
        assert queue.has_room(other._address)
        failing, broker.faults[name] = mq.queue(name), "fails"
        queue.submit(failing._address, [Record("id", b"x")] * WINDOW_MESSAGES)
        eventually(lambda: not queue._detours.main.messages)
    assert not queue.has_room(other._address)


@pytest.mark.parametrize("mended", [True, False])
def test_close_waits_for_a_stuck_destination_until_its_timeout(broker, connect, mended, caplog):
    before, mq = own_threads(), connect()
    stuck, failing, other = mq.queue("stuck"), mq.queue("failing"), mq.queue("other")
    broker.faults |= {"stuck": "blocks", "failing": "fails"}
    futures = [target.submit("x") for target in (stuck, failing) * 2]
    last = other.submit("x")
    if mended:
        last.add_done_callback(lambda _: broker.faults.clear())
    else:
        last.result(SOON)
    mq.close(timeout=SOON if mended else 0.1)
    assert {type(future.exception(0)) for future in futures} == {type(None) if mended else unimq.Unavailable}
    assert ("closed with 4 messages unconfirmed" in caplog.text) != mended
    assert (own_threads(), broker.publishing) == (before, set())


def test_callback_on_a_stuck_destinations_thread_cannot_wait_either(broker, connect):
    mq = connect()
    stuck, other, errors = mq.queue("stuck"), mq.queue("other"), []

    def publish(_):
        try:
            other.publish("x")
        except unimq.ConfigError as error:
            errors.append(error)

    broker.faults |= {"stuck": "blocks", "other": "blocks"}
    for target in (stuck, other):
        target.submit("x").add_done_callback(publish)
    eventually(lambda: broker.waiting["other"])
    broker.faults.clear()
    eventually(lambda: len(errors) == 2)


def test_client_that_can_start_no_thread_keeps_resending(broker, connect, monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    mq = connect()
    failing, stuck = mq.queue("failing"), mq.queue("stuck")
    monkeypatch.setattr(send_queue.SendQueue, "_start_thread", refuse)
    broker.faults |= {"failing": "fails", "stuck": "blocks"}
    futures = [failing.submit("x")]
    eventually(lambda: broker.tries["failing"] > 2)
    futures.append(stuck.submit("x"))
    main = mq._engines.current.send_queue._detours.main
    eventually(lambda: (attempt := main.attempt) and attempt.ticks > 10)
    broker.faults.clear()
    confirm(futures)


@pytest.mark.parametrize("fault", ["weakly", "raises weakly"])
def test_message_that_is_stored_weakly_is_never_sent_again(broker, connect, fault):
    queue = connect().queue("weak")
    broker.faults["weak"] = fault
    assert isinstance(queue.submit("once").exception(SOON), StoredWeakly)
    broker.faults.clear()
    queue.publish("marker")
    assert broker.texts("weak") == ["once", "marker"]


def test_group_that_hangs_when_it_is_restored_holds_up_only_its_topic(broker, connect):
    mq = connect(heartbeat=LONG)
    stuck, other = mq.topic("stuck"), mq.topic("other")
    groups = [stuck.group("g"), other.group("g")]
    broker.faults["stuck/g"] = "declaring"
    restart(mq)
    held = stuck.submit("x")
    other.submit("x").result(SOON)
    assert not held.done()
    broker.faults.clear()
    held.result(SOON)
    assert [group.depth() for group in groups] == [1, 1]


def test_groups_are_restored_for_other_clients_though_one_hangs(broker, connect):
    mq = connect(heartbeat=1)
    for name in "abc":
        mq.topic(name).group("g")
    broker.faults["b/g"] = "declaring"
    restart(mq)
    eventually(lambda: broker.declarations["a/g"] > 1 and broker.declarations["c/g"] > 1)
    broker.faults.clear()
    eventually(lambda: broker.declarations["b/g"] > 1)


def test_connection_that_takes_over_restores_groups_before_it_publishes(broker, connect):
    mq = connect()
    stuck, topic = mq.queue("stuck"), mq.topic("news")
    group = topic.group("g")
    broker.faults["stuck"] = "blocks"
    stuck.submit("x")
    eventually(lambda: broker.waiting["stuck"])
    restart(mq)
    topic.submit("kept").result(SOON)
    assert group.depth() == 1


@pytest.mark.parametrize("seed", range(3))
def test_faults_that_come_and_go_lose_repeat_and_reorder_nothing(broker, connect, monkeypatch, seed):
    monkeypatch.setattr(detours, "_CALM", 0.02)
    monkeypatch.setattr(detours, "_MOST_IDLE", 0.4)
    mq, chance = connect(tick=0.001), random.Random(seed)
    queues = {name: mq.queue(name) for name in numbers(12)}
    futures, sent = [], defaultdict(list)
    for step in range(1500):
        name = chance.choice(list(queues))
        if chance.random() < 0.05:
            broker.faults[name] = chance.choice(["blocks", "fails", None, None])
            wait(futures[-1:], 0.01)
        sent[name].append(str(step))
        futures.append(queues[name].submit(str(step)))
    broker.faults.clear()
    confirm(futures)
    assert {name: broker.texts(name) for name in sent} == sent
    assert {(each.messages, each.bytes) for each in mq._engines.current.send_queue._detours.lanes} == {(0, 0)}
