"""Filters, where a consumer dies or the note is out of reach. The contract has the usual cases."""

import json
import os
import threading
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unimq
from unimq import Outgoing
from unimq._model.filter import Filter, WantedBy, filter_from, pause_before_pass, wanted_by
from unimq._model.roster import Roster
from unimq.record import Record
from unimq.testing import eventually
from unimq_contract.support import dead, listen, until_marker
from unimq_memory.broker import brokers
from unimq_memory.connection import MemoryConnection

keys = st.sampled_from("abcd")
texts = keys.map(lambda key: Filter(key).text)
times = st.integers(1, 9)
rosters = st.builds(
    Roster,
    st.just("") | texts,
    st.dictionaries(texts, st.dictionaries(st.sampled_from("xyz"), times)),
    keys,
    st.dictionaries(keys, times),
    st.dictionaries(st.just("from a later release"), st.lists(times)),
)


@given(rosters, st.sets(texts), times)
def test_roster_is_stored_whole_and_a_change_may_be_repeated(roster, filters, now):
    def change():
        roster.bury(now)
        roster.enrol("x", filters, 10)
        roster.inherit([("old", now)])
        return str(roster)

    assert Roster.parse(str(roster)) == roster
    assert change() == change()
    assert {text for text, clients in roster.readers.items() if "x" in clients} == filters


@given(rosters, keys)
def test_nobody_wants_a_message_only_if_no_running_or_newest_filter_matches(roster, key):
    text = Filter(key).text
    expected = (
        WantedBy.A_CONSUMER
        if roster.readers.get(text)
        else WantedBy.A_FILTER
        if text == roster.newest
        else None
    )
    assert wanted_by(roster, Record("", b"", key), or_formerly=False) is expected


def test_filter_comes_back_from_its_text_and_an_unknown_one_matches_all():
    wanted = filter_from(Filter(["b", "a.*"], {"n": 1}, "x > 5").text)
    records = [Record("", b"", key, {"n": n, "x": x}) for key, n, x in ["b16", "c16", "b26", "b15"]]
    assert [wanted.matches(record) for record in records] == [True, False, False, False]
    assert filter_from('{"shape":"round"}').takes_all


def test_passing_on_pauses_ever_longer_up_to_a_limit():
    pauses = [pause_before_pass(WantedBy.A_CONSUMER, passes, 5) for passes in range(1, 1000)]
    assert pauses[:8] == [0] * 7 + [0.125]
    assert sorted(set(pauses)) == [0, 0.125, 0.25, 0.5, 1, 2, 4, 5]


@pytest.fixture
def host():
    return os.urandom(8).hex()


@pytest.fixture
def process(host):
    """Call it for the topic, as a new client has it."""
    with ExitStack() as stack:

        def process(heartbeat=1, dedup=""):
            client = unimq.connect(f"memory://{host}?heartbeat={heartbeat}", dedup=dedup, timeout=2)
            return stack.enter_context(client).topic("t")

        yield process


def stored(host):
    queue = brokers[host].queues["t/g", False]
    return len(queue.ready) + len(queue.delayed)


def test_dead_consumers_messages_are_kept_until_it_counts_as_dead_and_then_do_not_pile_up(process, host):
    topic = process()
    topic.group("g", keys=["b"])
    roster = Roster(readers={Filter("b").text: {"killed": (now := unimq.record.now_ms()) + 1500}})
    brokers[host].notes["t/g"] = str(roster)
    inbox = listen(topic.group("g", keys=["a"]))
    topic.publish_many(Outgoing("theirs", key="b") for _ in range(100))
    assert until_marker(inbox, topic, key="a") == []
    eventually(lambda: stored(host))
    eventually(lambda: "killed" not in brokers[host].notes["t/g"])
    assert unimq.record.now_ms() >= now + 1500
    eventually(lambda: until_marker(inbox, topic, key="a") == [] and not stored(host))


def test_consumer_that_is_quiet_for_many_heartbeats_still_counts_as_running(process, host, monkeypatch):
    monkeypatch.setattr("unimq._engine.rosters._LIFE", 2)
    topic, quiet = process(), listen(process().group("g", keys=["b"]))
    listen(topic.group("g", keys=["a"]))
    first = max(until for _, until in Roster.parse(brokers[host].notes["t/g"]).renewals)
    eventually(lambda: unimq.record.now_ms() > first + 2200)
    topic.publish_many(Outgoing(n, key="b") for n in range(20))
    quiet.wait(20)


def test_group_that_is_named_with_no_filter_counts_as_newest_only_once_it_is_consumed(process, host):
    topic = process()
    topic.group("g", keys=["a"])
    (bare := topic.group("g")).depth()
    bare.receive(timeout=0)
    assert Roster.parse(brokers[host].notes["t/g"]).newest == Filter("a").text
    listen(bare)
    assert filter_from(Roster.parse(brokers[host].notes["t/g"]).newest).takes_all


def test_first_consumer_of_a_restarted_process_keeps_the_seconds_backlog(process, host, monkeypatch):
    monkeypatch.setattr("unimq._engine.rosters._STEADY", 0)
    with unimq.connect(f"memory://{host}", dedup="") as client:
        for key in "ba":
            client.topic("t").group("g", keys=[key]).consume(print).close()
    (topic := process(10)).publish("backlog", key="b")
    assert until_marker(listen(topic.group("g", keys=["a"])), topic, key="a") == []
    assert listen(topic.group("g", keys=["b"])).wait(1)[0].text == "backlog"


def test_consumers_that_close_one_by_one_keep_each_others_backlog(process, host):
    topic, release = process(), threading.Event()
    first = topic.group("g", keys=["a"]).consume(print)
    second = listen(
        topic.group("g", keys=["b"]), lambda message: message.text == "marker" or release.wait(60)
    )
    first.close()
    topic.publish("just after", key="a")
    until_marker(second, topic, key="b")
    topic.publish("long", key="b")
    subscription = second.consumer._threads.subscription
    eventually(lambda: subscription.crashes.running)
    (closing := threading.Thread(target=second.consumer.close)).start()
    eventually(lambda: Filter("a").text not in Roster.parse(brokers[host].notes["t/g"]).running)
    topic.publish("much later", key="a")
    eventually(lambda: "much later" in [job.record.body.decode() for job in subscription.jobs()])
    release.set()
    closing.join()
    assert sorted(each.text for each in listen(topic.group("g", keys=["a"])).wait(2)) == [
        "just after",
        "much later",
    ]


def test_filter_of_a_receive_counts_between_its_calls(process):
    polled, topic = process().group("g", keys=["a"]), process()
    assert polled.receive(timeout=0) == []
    # This ends its subscription, as two idle seconds would.
    polled.depth()
    neighbour = listen(topic.group("g", keys=["b"]))
    topic.publish("kept", key="a")
    until_marker(neighbour, topic, key="b")
    assert [message.text for message in polled.receive(timeout=30)] == ["kept"]


def test_message_that_expires_while_it_waits_for_its_consumer_is_a_dead_letter(process):
    topic = process()
    listen(topic.group("g", keys=["a"]))
    group = topic.group("g", keys=["b"])
    topic.publish("late", key="b", ttl=0.3)
    assert [letter.reason for letter in dead(group)] == ["expired"]


def test_ordered_group_waits_for_the_newest_filters_consumer_and_says_so(process):
    topic, order = process(), []
    old = listen(topic.group("g", keys=["a"], ordered=True), lambda message: order.append(message.text))
    wider = topic.group("g", keys=["a", "b"], ordered=True)
    topic.publish_many(Outgoing(key, key=key, order_key="k") for key in "aba")
    eventually(lambda: "newest filter" in (old.consumer.health().problem or ""))
    assert [message.text for message in old.wait(1)] == ["a"]
    listen(wider, lambda message: order.append(message.text)).wait(2)
    assert order == ["a", "b", "a"]
    eventually(old.consumer.health)


def refusing(monkeypatch, error, *methods):
    def refuse(*_):
        raise error

    for method in methods:
        monkeypatch.setattr(MemoryConnection, method, refuse)


def test_nothing_is_dropped_while_the_note_cannot_be_read(process, host, monkeypatch):
    topic = process(10)
    inbox = listen(topic.group("g", keys=["a"]))
    with monkeypatch.context() as patch:
        refusing(patch, unimq.Unavailable("no leader"), "note", "update_note")
        eventually(
            lambda: topic.publish("x", key="x") and "no leader" in (inbox.consumer.health().problem or "")
        )
        topic.publish("kept", key="b")
        assert until_marker(inbox, topic, key="a") == []
        brokers[host].notes["t/g"] = json.dumps({"newest": Filter("b").text})
    eventually(inbox.consumer.health)
    assert listen(topic.group("g", keys=["b"])).wait(1)[0].text == "kept"


def test_consumer_starts_and_drops_while_the_broker_takes_no_writes(process, host, monkeypatch):
    topic = process()
    topic.group("g", keys=["a"])
    topic.publish_many(Outgoing(key, key=key) for key in "b" * 100 + "a")
    with monkeypatch.context() as patch:
        refusing(patch, unimq.Unavailable("an alarm"), "update_note")
        listen(process(dedup="memory://alarm").group("g", keys=["a"])).wait(1)
    eventually(lambda: Roster.parse(brokers[host].notes["t/g"]).running)


def test_user_who_may_not_use_the_note_can_consume_but_not_filter(process, monkeypatch, caplog):
    refusing(monkeypatch, unimq.Refused("no such right"), "note", "update_note")
    topic = process(dedup="memory://rights")
    with pytest.raises(unimq.Refused, match="kept in its note: no such right"):
        topic.group("g", keys=["a"])
    inbox = listen(topic.group("g"))
    topic.publish_many(Outgoing("x", id="same") for _ in range(2))
    assert until_marker(inbox, topic) == ["x"]
    assert "only by this URL" in caplog.text


def test_note_that_is_lost_gets_its_scope_back_from_a_running_consumer(process, host):
    listen(process(dedup="memory://lost-note").group("g"))
    scope = Roster.parse(brokers[host].notes.pop("t/g")).scope
    assert scope and Roster.parse(eventually(lambda: brokers[host].notes.get("t/g"))).scope == scope


def test_deleted_source_leaves_no_note_and_a_plain_queue_never_has_one(host):
    with unimq.connect(f"memory://{host}", dedup="") as client:
        listen(client.queue("plain"))
        listen(group := client.topic("t").group("g", keys=["a"]))
        assert list(brokers[host].notes) == ["t/g"]
        group.delete()
    assert brokers[host].notes == {}
