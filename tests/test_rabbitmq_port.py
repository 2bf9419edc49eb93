"""The RabbitMQ adapter's connection, on the shared server."""

import os
from contextlib import ExitStack, closing

import pytest

from unimq._engine.connections import Connector
from unimq.port import Address, Deadline
from unimq.record import Record
from unimq.testing import eventually
from unimq_pytest import shared_servers


@pytest.fixture
def url(request):
    return shared_servers(request.config).url("rabbitmq")


@pytest.fixture
def open_connection(url):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(Connector(url).open(Deadline(60))))


@pytest.fixture
def name():
    return os.urandom(8).hex()


def fetch(connection, prefetch, count):
    deliveries = []
    eventually(lambda: deliveries.extend(connection.fetch(prefetch, 0.05)) or len(deliveries) >= count)
    return deliveries


@pytest.mark.parametrize("dead", [False, True])
def test_what_is_given_back_goes_to_others_and_what_is_kept_stays_ours(open_connection, name, dead):
    address, busy, admin = Address("queue", name, dead=dead), open_connection(), open_connection()
    admin.declare(address.source)
    admin.send(address, [Record(str(n), b"x", published_at=1) for n in range(12)])
    busy.subscribe(address, 4)
    receipts = [delivery.receipt for delivery in fetch(busy, 8, 8)]
    # These make room for two more, which are never fetched.
    busy.ack([receipts[0], receipts[3]])
    busy.give_back({receipts[1], receipts[5]})
    eventually(lambda: busy.fetch(0, 0.01) == [] and admin.count(address, None) == 8)
    busy.ack([receipts[5]])
    assert busy.fetch(0, 0.01) == []

    [resumed] = fetch(busy, 1, 1)
    assert admin.count(address, None) == 7
    rest = fetch(busy, 20, 7)
    assert sorted(int(each.record.id) for each in (resumed, *rest)) == [2, 4, 6, 7, 8, 9, 10, 11]
    busy.ack([each.receipt for each in (resumed, *rest)])
    busy.finish()
    assert [record.id for record in admin.browse(address, 10)] == ["1"]
    admin.delete(address.source)
