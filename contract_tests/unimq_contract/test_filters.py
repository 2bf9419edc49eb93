"""Filters on headers."""

import pytest

import unimq
from unimq import Outgoing
from unimq_contract.support import listen, until_marker


def test_headers_filter_needs_every_pair(client, name):
    topic, wanted = client.topic(name), {"region": "eu", "tier": 2}
    inboxes = [listen(topic.group("g", headers=wanted)), listen(topic.broadcast(headers=wanted))]
    topic.publish("both and more", headers={"region": "eu", "tier": "2", "x": "y"})
    topic.publish("one", headers={"region": "eu"})
    topic.publish("case", headers={"region": "EU", "tier": 2})
    topic.publish("none")
    assert [until_marker(inbox, topic, headers=wanted) for inbox in inboxes] == [["both and more"]] * 2


def test_where_reads_headers_as_numbers_with_three_valued_logic(client, name):
    people = {
        "old": {"age": 100, "grade": 96, "city": "Oslo"},
        "decimal": {"age": "96.5", "grade": "95.5", "city": "O'Hare"},
        "young": {"age": 9, "grade": 99},
        "vague": {"age": "old", "grade": 99, "city": "Rome"},
        "nobody": {},
    }
    expected = {
        "age >= 96 and grade >95": ["old", "decimal"],
        "NOT (age >= 96)": ["young"],
        "age BETWEEN 9 AND 96.5 OR city IN ('Rome')": ["decimal", "young", "vague"],
        "city LIKE 'O_H%' OR city IS NULL": ["decimal", "young", "nobody"],
    }
    topic = client.topic(name)
    inboxes = {w: listen(topic.group(f"g{n}", where=f"({w}) OR last = 1")) for n, w in enumerate(expected)}
    topic.publish_many(Outgoing(text, headers=headers) for text, headers in people.items())
    assert {w: until_marker(inbox, topic, headers={"last": 1}) for w, inbox in inboxes.items()} == expected


def test_filters_given_together_must_all_match(client, name):
    topic, good = client.topic(name), {"region": "eu", "age": 30}
    inbox = listen(topic.group("g", keys=["user.*"], headers={"region": "eu"}, where="age > 18"))
    topic.publish("all", key="user.new", headers=good)
    topic.publish("key", key="item.new", headers=good)
    topic.publish("headers", key="user.new", headers=good | {"region": "us"})
    topic.publish("where", key="user.new", headers=good | {"age": 3})
    assert until_marker(inbox, topic, key="user.new", headers=good) == ["all"]


def test_ten_thousand_unmatched_messages_do_not_block_a_match(client, name):
    topic = client.topic(name)
    group = topic.group("g", where="wanted = TRUE")
    topic.publish_many(range(10_000))
    topic.publish("match", headers={"wanted": True})
    inbox = listen(group)
    inbox.wait(1, timeout=90)
    assert inbox.texts == ["match"]


def test_bad_filter_is_refused_when_it_is_declared(client, name):
    topic = client.topic(name)
    for cause, bad in [
        ("position 7", {"where": "age > > 3"}),
        ("4,000", {"where": "a = 1 AND " * 400 + "a = 1"}),
        ("50", {"where": "(" * 51 + "a = 1" + ")" * 51}),
        ("user.a\\*", {"keys": ["user.a*"]}),
        ("one or more", {"keys": []}),
        ("header 'h'", {"headers": {"h": []}}),
    ]:
        for declare in (lambda **options: topic.group("g", **options), topic.broadcast):
            with pytest.raises(unimq.ConfigError, match=cause):
                declare(**bad)
