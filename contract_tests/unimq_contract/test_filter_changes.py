"""One group whose consumers have different filters, as in a rolling deploy."""

import pytest

from unimq import Outgoing
from unimq_contract.support import AT_ONCE, bury, dead, eventually, listen, until_marker, with_option


@pytest.fixture
def process(connect, server, name):
    """Call it for the topic, as another process has it. With a short heartbeat, pauses are short too."""
    return lambda: connect(with_option(server.url, "heartbeat=2")).topic(name)


def keys(inbox):
    return {message.key for message in inbox.messages}


def test_changed_filter_applies_and_keeps_what_both_match(connect, name):
    with connect() as old:
        old.topic(name).group("g", keys=["old", "both"])
        old.topic(name).publish("both, before", key="both")
    topic = connect().topic(name)
    inbox = listen(topic.group("g", keys=["both", "new"]))
    inbox.wait(1)
    for key in ("old", "both", "new"):
        topic.publish(key, key=key)
    assert until_marker(inbox, topic, key="new") == ["both, before", "both", "new"]


@pytest.mark.needs("update_note")
def test_old_consumer_drops_only_what_the_wider_filter_does_not_want(process):
    old, topic = listen(process().group("g", where="n = 1"), prefetch=1), process()
    # The old consumer has now read the roster, and trusts it.
    topic.publish("nobody's", headers={"n": 3})
    assert until_marker(old, topic, headers={"n": 1}) == []
    wider = topic.group("g", where="n IN (1, 2)")
    ids = topic.publish_many(Outgoing("before it runs", headers={"n": 2}) for _ in range(5))
    assert until_marker(old, topic, headers={"n": 1}) == []
    new = listen(wider, prefetch=1)
    ids += topic.publish_many(Outgoing("side by side", headers={"n": 2}) for _ in range(15))
    assert sorted(message.id for message in new.wait(20)) == sorted(ids)
    assert set(old.texts) == {"marker"}


@pytest.mark.needs("update_note")
def test_narrower_filter_drops_nothing_that_a_running_consumer_wants(process):
    old, topic = listen(process().group("g"), prefetch=1), process()
    new = listen(topic.group("g", keys=["kept"]), prefetch=1)
    topic.publish_many(Outgoing(n, key="given.up") for n in range(10))
    assert sorted(message.json() for message in old.wait(10)) == list(range(10))
    assert new.messages == []


def test_two_consumers_of_one_group_each_get_their_own_keys_and_retries(process):
    def fail_once(message):
        assert message.attempt > 1

    topic = process()
    created = listen(topic.group("g", keys=["created"]), fail_once, retry=AT_ONCE)
    paid = listen(topic.group("g", keys=["paid"]), fail_once, retry=AT_ONCE)
    ids = topic.publish_many(Outgoing(key, key=key) for key in ["created", "paid"] * 5)
    assert sorted(message.id for inbox in (created, paid) for message in inbox.wait(5)) == sorted(ids)
    assert (keys(created), keys(paid)) == ({"created"}, {"paid"})


@pytest.mark.needs("count")
def test_looking_at_a_group_by_its_name_changes_no_filter(client, name):
    topic = client.topic(name)
    inbox = listen(topic.group("g", keys=["created"]))
    topic.group("g").depth()
    topic.publish("unwanted", key="deleted")
    assert until_marker(inbox, topic, key="created") == []
    inbox.consumer.close()
    assert until_marker(listen(topic.group("g")), topic, key="deleted") == []


@pytest.mark.needs("update_note", "count")
def test_purge_counts_and_spares_for_every_filter_of_the_group(process):
    old, topic = process().group("g", keys=["created"]), process()
    new = topic.group("g", keys=["paid"])
    topic.publish("delayed", key="paid", delay=5)
    topic.publish_many(Outgoing(key, key=key) for key in ["created", "paid", "paid", "nobody's"])
    assert old.purge() == 3
    assert [message.text for message in listen(new).wait(1)] == ["delayed"]


@pytest.mark.needs("update_note")
def test_ordered_group_keeps_its_order_across_consumers_with_different_filters(process):
    order, topic = [], process()
    inboxes = [
        listen(process().group("g", keys=[key], ordered=True), lambda message: order.append(message.json()))
        for key in ("a", "b")
    ]
    kinds = "aabxabbxxaba"
    topic.publish_many(Outgoing(n, key=key, order_key="k") for n, key in enumerate(kinds))
    expected = [n for n, key in enumerate(kinds) if key != "x"]
    eventually(lambda: sum(len(inbox.messages) for inbox in inboxes) >= len(expected))
    assert (order, *map(keys, inboxes)) == (expected, {"a"}, {"b"})


def test_filter_changed_under_load_loses_nothing_that_the_running_consumer_wants(connect, name):
    topic, sender = connect().topic(name), connect().topic(name)
    inbox = listen(topic.group("g", keys=["own"]))
    futures = []
    for change in range(5):
        futures += [sender.submit("own", key="own") for _ in range(100)]
        topic.group("g", keys=[f"k{change}"])
    assert {message.id for message in inbox.wait(500)} == {future.result() for future in futures}


@pytest.mark.needs("count", "browse")
def test_replay_that_no_filter_matches_any_more_is_a_dead_letter_again(process):
    topic = process()
    bury(topic.group("g", keys=["old"]), topic, [Outgoing("kept", key="old")])
    group = topic.group("g", keys=["new"])
    inbox = listen(group)
    group.dead_letters.replay()
    [letter] = eventually(lambda: [each for each in dead(group) if "Unwanted" in each.error])
    assert (letter.text, letter.reason, inbox.messages) == ("kept", "rejected", [])
