import itertools
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from unimq._model.address import Address, check_name
from unimq._model.checks import MAX_DELAY
from unimq_activemq import names as activemq
from unimq_rabbitmq import names as rabbitmq
from unimq_rocketmq import names as rocketmq

#: Names that look like each other, like a broker's own, or like what unimq makes of another name.
AWKWARD = [
    *"a A b a.b a_b a-b a..b .a a. . .. a.b.c b.c amq.a amq.topic unimq unimq.dead unimq.dead.a".split(),
    *"VirtualTopic.a Consumer.a.VirtualTopic.b Consumer..a.VirtualTopic.b a.VirtualTopic.b".split(),
    *"TBW102 RMQ_SYS_a DefaultCluster queue group a_unimq".split(),
    *("x" * 100, "x" * 99 + "y", "." * 100, "amq." + "x" * 96, "RMQ_SYS_" + "x" * 92),
]
names = st.sampled_from(AWKWARD) | st.text("abAZ09_-.", min_size=1, max_size=100)


def addresses(names):
    names = {check_name(name, "any") for name in names}
    yield from (Address(kind, name) for kind in ("queue", "topic") for name in names)
    yield from (Address("group", *pair) for pair in itertools.product(names, repeat=2))


def on_rabbitmq(address):
    if address.kind == "topic":
        return [("exchange", rabbitmq.exchange(address))]
    queues = [rabbitmq.queue(address), rabbitmq.queue(address.dead_letters)]
    queues += [rabbitmq.wait_queue(address, wait) for wait in (rabbitmq.WAITS[0], rabbitmq.WAITS[-1])]
    queues += [*rabbitmq.park_queues(address, rabbitmq.RETRY).values(), rabbitmq.keeper_queue(address)]
    return [("queue", name) for name in (*queues, *map(rabbitmq.scratch_queue, queues))]


def legal_on_rabbitmq(space, name):
    return len(name) <= 255 and (not name.startswith("amq.") or (space, name) == ("exchange", "amq.topic"))


def on_activemq(address):
    destinations = [activemq.destination(address)]
    if address.kind != "topic":
        destinations += [activemq.destination(address.dead_letters), activemq.tally_queue(address)]
        destinations += [activemq.wait_queue(address, wait) for wait in activemq.WAITS]
    return [tuple(destination[1:].split("/", 1)) for destination in destinations]


def legal_on_activemq(space, name):
    # The broker drops empty words, reads , * > ? as syntax, and keeps 250 characters in a JDBC store.
    return len(name) <= 250 and all(re.fullmatch(r"[\w~:/-]+", word) for word in name.split("."))


def on_rocketmq(address):
    if address.kind == "topic":
        return [("topic", rocketmq.target(address))]
    group, dead = rocketmq.consumer_group(address), rocketmq.target(address.dead_letters)
    lapsed = [("lapsed", rocketmq.lapsed_topic(group, topic)) for topic in (*rocketmq.sources(address), dead)]
    return [("group", group), ("topic", rocketmq.target(address)), ("topic", dead), *lapsed]


def legal_on_rocketmq(space, name):
    longest = {"group": 120, "topic": 127, "lapsed": 255}[space]
    reserved = name in ("TBW102", "DefaultCluster") or name.startswith("RMQ_SYS_")
    return len(name) <= longest and re.fullmatch(r"[%|\w-]+", name, re.ASCII) and not reserved


@pytest.mark.parametrize(
    ("objects", "legal"),
    [(on_rabbitmq, legal_on_rabbitmq), (on_activemq, legal_on_activemq), (on_rocketmq, legal_on_rocketmq)],
)
@given(chosen=st.lists(names, max_size=4))
@example(chosen=AWKWARD)
def test_every_broker_name_is_legal_and_has_one_owner(objects, legal, chosen):
    owners = {}
    for address in addresses(chosen):
        for place in objects(address):
            assert legal(*place), place
            assert place not in owners, f"{address} and {owners[place]} share {place}"
            owners[place] = address


def test_no_activemq_queue_is_fed_by_a_topic_that_it_did_not_ask_for():
    for address in addresses(AWKWARD):
        for space, name in on_activemq(address):
            if space == "queue" and (fed := re.fullmatch(r"Consumer\.[^.]+\.(VirtualTopic\..+)", name)):
                assert address.kind == "group"
                assert f"/topic/{fed[1]}" == activemq.destination(Address("topic", address.name))


def remaining(waits_ms):
    near_a_wait = st.builds(int.__add__, st.sampled_from(waits_ms), st.integers(-600, 600))
    return st.integers(1, MAX_DELAY * 1000) | near_a_wait.filter(lambda ms: ms > 0)


@given(remaining(rabbitmq.PARKS))
@example(1)
@example(MAX_DELAY * 1000)
def test_a_rabbitmq_stay_is_at_most_250_ms_late_and_covers_an_eighth_of_what_remains(ms):
    assert rabbitmq.park_for(ms) in rabbitmq.PARKS
    assert ms / 8 <= rabbitmq.park_for(ms) <= max(ms, 250)


@given(remaining(rabbitmq.WAITS))
@example(1)
@example(MAX_DELAY * 1000)
def test_rabbitmq_waits_all_differ_and_add_up_to_at_most_250_ms_more_than_what_remains(ms):
    waits = rabbitmq.waits_for(ms)
    assert waits == [wait for wait in reversed(rabbitmq.WAITS) if wait in waits]
    assert ms <= sum(waits) <= ms + 250


@given(st.from_regex(r"(amq\.|unimq\.|)[A-Za-z0-9_.-]{1,94}", fullmatch=True))
def test_rabbitmq_restores_a_topics_way_out_after_its_own_bindings(name):
    topic = Address("topic", name)
    assert all(each > rabbitmq.exchange(topic) and "/" in each for each in rabbitmq.way_out(topic))


@given(remaining([wait * 1000 for wait in activemq.WAITS]))
@example(7899)
def test_an_activemq_wait_is_at_most_100_ms_late_and_covers_a_tenth_of_what_remains(ms):
    assert activemq.wait_for(ms) in activemq.WAITS
    # The one-second queue lets a message out as soon as it is due.
    assert ms / 10 <= activemq.wait_for(ms) * 1000 <= max(ms + 100, 1000)
