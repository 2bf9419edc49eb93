"""What only the ActiveMQ adapter has to get right, on a broker with stock settings."""

import os
from contextlib import ExitStack, closing

import pytest

from unimq._engine.connections import Connector
from unimq.port import Address, Deadline
from unimq.record import Record, now_ms
from unimq.testing import eventually
from unimq_activemq import names, overdue, subscription
from unimq_pytest import shared_servers


@pytest.fixture
def url(request):
    return shared_servers(request.config).url("activemq")


@pytest.fixture
def name():
    return os.urandom(8).hex()


@pytest.fixture
def connect(url):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(Connector(url).open(Deadline(60))))


def send(connection, address, *ids, **fields):
    connection.send(address, [Record(str(id), b"", published_at=1, **fields) for id in ids])


def fetch(connection, prefetch, count):
    """The receipts of that many more deliveries, by ID."""
    got = []
    eventually(lambda: got.extend(connection.fetch(prefetch, 0.05)) or len(got) >= count)
    assert len(got) == count
    return {delivery.record.id: delivery.receipt for delivery in got}


@pytest.mark.parametrize("kind", ["queue", "group", "dead letters"])
def test_kept_messages_stay_ours_while_the_rest_are_given_back(connect, name, kind):
    address = Address("group", name, "g") if kind == "group" else Address("queue", name, dead=kind != "queue")
    sender, busy, idle = connect(), connect(), connect()
    send(sender, address, *range(100))
    busy.subscribe(address, 60)
    held = fetch(busy, 100, 100)
    idle.subscribe(address, 200)
    for kept, before in [(70, 100), (2, 70)]:
        busy.give_back([held[str(n)] for n in range(kept)])
        returned = fetch(idle, 200, before - kept)
        assert set(map(int, returned)) == set(range(kept, before))
        idle.ack(list(returned.values()))
    idle.finish()
    send(sender, address, "later")
    assert (busy.fetch(0, 0.1), list(busy.taken_back())) == ([], [])
    busy.ack([held["0"]])
    assert list(fetch(busy, 1, 1)) == ["later"]
    busy.finish()
    assert sorted(record.id for record in sender.browse(address, 100)) == ["1", "later"]


def test_wait_queues_are_served_after_giving_back(connect, name):
    sender, busy, address = connect(), connect(), Address("queue", name)
    busy.subscribe(address, 10)
    send(sender, address, "delayed", due=now_ms() + 300)
    busy.give_back([])
    fetch(busy, 0, 1)
    busy.give_back([])
    busy.ack(list(fetch(busy, 0, 1).values()))
    busy.finish()
    assert sender.take_waiting(address, lambda records: pytest.fail("left") if records else None) == 0


def test_publisher_sends_on_a_delayed_message_if_no_consumer_is_unimq(connect, name, monkeypatch):
    monkeypatch.setattr(overdue, "_watched", {})
    publisher, foreign, address, got = connect(), connect().session, Address("queue", name), []
    foreign.subscribe(names.destination(address), lambda headers, _: got.append((headers, now_ms())), {})
    send(publisher, address, "next hour", due=now_ms() + 3_600_000)
    send(publisher, address, "soon", due=(due := now_ms() + 300))
    eventually(lambda: publisher.ping() or foreign.idle(0) or got)
    publisher.ping()
    send(publisher, address, "marker")
    foreign.wait(lambda: len(got) > 1)
    assert [headers["unimq_id"] for headers, _ in got] == ["soon", "marker"] and got[0][1] >= due


def test_busy_publisher_sends_on_a_delayed_message_from_behind_later_ones(connect, name, monkeypatch):
    monkeypatch.setattr(overdue, "_REST", 0)
    monkeypatch.setattr(overdue, "_watched", {})
    monkeypatch.setattr(names, "WAITS", (1,))
    publisher, foreign, address, got = connect(), connect().session, Address("queue", name), []
    foreign.subscribe(names.destination(address), lambda headers, _: got.append(headers["unimq_id"]), {})
    # More than the broker loads, and all in the one wait queue.
    send(publisher, address, *range(1000), due=now_ms() + 3_600_000)
    send(publisher, address, "soon", due=now_ms() + 300)
    eventually(lambda: send(publisher, address, "plain") or foreign.idle(0) or "soon" in got)
    assert set(got) <= {"plain", "soon"}


def test_copy_of_our_headers_that_another_stomp_client_sends_is_a_new_message(connect, name):
    ours, other, address, stored = connect(), connect().session, Address("queue", name), []
    send(ours, address, "original", attempt=3)
    other.browse(names.destination(address), lambda headers, _: stored.append(headers))
    other.write("SEND", stored[0])
    other.confirm()
    assert [record.attempt for record in ours.browse(address, 2)] == [3, 1]


def test_broadcast_that_falls_behind_reports_one_loss(connect, name, monkeypatch):
    monkeypatch.setattr(subscription, "_BROADCAST_PREFETCH", 5)
    sender, slow = connect(), connect()
    slow.subscribe(Address("broadcast", name), 1)
    send(sender, Address("topic", name), *range(4))
    fetch(slow, 1, 4)
    assert not slow.losses()
    send(sender, Address("topic", name), *range(4, 9))
    fetch(slow, 1, 1)
    assert [len(slow.losses()), len(slow.losses())] == [1, 0]


def test_note_is_read_during_an_update_and_only_the_newest_is_stored(connect, name):
    writer, reader, address = connect(), connect(), Address("queue", name)
    for _ in range(3):
        writer.update_note(address, lambda _: reader.note(address) + "x")
    stored = []
    reader.session.browse(names.note_queue(address), lambda _, body: stored.append(body))
    assert stored == [b"3\nxxx"]
