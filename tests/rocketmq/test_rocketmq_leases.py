"""Giving leased messages back, and where RocketMQ keeps those whose leases have lapsed."""

import pytest
from rocketmq_rig import fetch

import unimq
from unimq.port import Address
from unimq.testing import eventually
from unimq_contract.support import bury
from unimq_pytest import shared_servers
from unimq_rocketmq import names

pytestmark = pytest.mark.xdist_group("rocketmq")


def bodies(deliveries):
    return [delivery.record.body.decode() for delivery in deliveries]


def test_what_is_given_back_returns_at_once_and_what_is_kept_stays_leased(request, port, name):
    url = shared_servers(request.config).url("rocketmq")
    with unimq.connect(url, dedup="") as mq:
        queue = mq.queue(name)
        queue.publish_many(["kept", "a", "b"])
        busy, idle = port(f"{url}?heartbeat=1"), port(url)
        busy.subscribe(queue._address, 32)
        kept = fetch(busy, 32, 3)[0].receipt
        busy.give_back([kept])
        # The poll that was out takes these first.
        queue.publish("c")
        idle.subscribe(queue._address, 32)
        others, first_terms = [], kept.terms

        def others_have_them_and_the_lease_is_renewed():
            assert busy.fetch(0, 0.02) == []
            others.extend(idle.fetch(32, 0.02))
            return len(others) >= 3 and kept.terms != first_terms

        eventually(others_have_them_and_the_lease_is_renewed)
        assert sorted(bodies(others)) == ["a", "b", "c"]
        assert not any(delivery.redelivered for delivery in others)
        idle.ack([delivery.receipt for delivery in others])
        idle.finish()
        queue.publish_many(["d", "e"])
        [resumed] = fetch(busy, 1, 1)
        busy.ack([kept, resumed.receipt])
        assert sorted(bodies([resumed, *fetch(busy, 1, 1)])) == ["d", "e"]


def test_dead_letters_that_are_given_back_keep_their_place(request, port, name):
    url = shared_servers(request.config).url("rocketmq")
    with unimq.connect(url, dedup="") as mq:
        queue = mq.queue(name)
        bury(queue, queue, ["kept", "a", "b"])
        order = [letter.text for letter in queue.dead_letters.peek()]
        busy = port(url)
        busy.subscribe(queue._address.dead_letters, 32)
        kept = fetch(busy, 32, 3)[0].receipt
        busy.give_back([kept])
        busy.ack([kept])
        (idle := port(url)).subscribe(queue._address.dead_letters, 32)
        assert bodies(eventually(lambda: busy.fetch(0, 0.02) or idle.fetch(32, 0.02))) == order[1:]
        assert busy.fetch(0, 0) == []


def test_note_is_never_where_the_broker_puts_another_groups_lapsed_messages():
    plain, tricky = Address("group", "orders", "billing"), Address("group", "orders", "billing_orders")
    assert names.note_topic(tricky) != names.lapsed_topic(names.consumer_group(plain), "orders")
