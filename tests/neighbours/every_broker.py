"""What holds beside a Java service on every broker. Each broker's module inherits these tests."""

import json

import pytest

import unimq
from unimq_contract.support import dead, fail, listen

ITEM = {"id": 7, "name": "茶 🍵"}
ONE_RETRY = unimq.Retry(times=1, delay=0.05)


def before_marker(java, inbox, **fields):
    """The messages handled before a marker that Java sends now."""
    java.send("marker", **fields)
    inbox.wait_for("marker")
    return [message for message in inbox.messages if message.body != b"marker"]


def assert_retried_and_buried_whole(java, group, topic, body, headers, key="item.update"):
    inbox = listen(group, fail, retry=ONE_RETRY)
    java.send(body, topic=topic, key=key, id="big", headers=headers)
    [letter] = dead(group)
    assert [message.attempt for message, _ in inbox.failures] == [1, 2]
    for message in (*(message for message, _ in inbox.failures), letter):
        assert (message.id, message.key, message.headers) == ("big", key, headers)
        assert message.body == body


class EveryBroker:
    #: About the most that the broker takes from a Java client.
    header_bytes: int

    def test_group_handles_json_from_java(self, java, client):
        inbox = listen(client.topic("item").group("search", keys=["item.*"]))
        java.send("{}", topic="item", key="order.update")
        body = json.dumps(ITEM, ensure_ascii=False)
        java.send(body, topic="item", key="item.update", id="item-7", headers={"shop": "東京: é"})
        [message] = before_marker(java, inbox, topic="item", key="item.marker")
        assert (message.json(), message.id, message.key) == (ITEM, "item-7", "item.update")
        assert (message.headers, message.attempt) == ({"shop": "東京: é"}, 1)

    def test_java_reads_body_id_key_and_headers(self, java, client, name):
        topic = client.topic(name)
        topic.group("python")
        java.declare(topic=name, queue=name)
        id = topic.publish(ITEM, key="item.update", headers={"shop": "東京: é", "age": 31})
        [seen] = java.read(topic=name, queue=name)
        assert (json.loads(seen.body), seen.id, seen.key) == (ITEM, id, "item.update")
        assert seen.headers.items() >= {"shop": "東京: é", "age": "31"}.items()

    def test_new_message_inherits_nothing_but_the_users_headers(self, java, client, group, name):
        asks, headers = client.topic(f"{name}-asks"), {"shop": "7", "line\nfeed": "", "unimq_due": "mine"}
        asks.group("python")
        java.declare(topic=f"{name}-asks", queue=name)
        id = asks.publish("ask", headers=headers, order_key="o", ttl=0.001)
        [seen] = java.read(topic=f"{name}-asks", queue=name)
        copied = {name: value for name, value in seen.headers.items() if name.startswith(("unimq_", "shop"))}
        if "line\nfeed" in seen.headers:
            copied["line\nfeed"] = ""
        inbox = listen(group)
        for body in ("answer", "ask"):
            java.send(body, topic=name, kind="bytes", headers=copied)
        java.send("named", topic=name, headers=copied | {"unimq_id": "its own"})
        messages = {message.text: message for message in before_marker(java, inbox, topic=name)}
        assert (sorted(messages), messages["named"].id) == (["answer", "ask", "named"], "its own")
        for message in messages.values():
            assert (message.headers, message.order_key) == (headers, None) and message.id != id

    def test_identical_messages_without_an_id_are_not_duplicates(self, java, group, name):
        inbox = listen(group)
        for _ in range(2):
            java.send("same", topic=name, kind="no id")
        ids = {message.id for message in before_marker(java, inbox, topic=name)}
        assert len(ids - {""}) == 2

    def test_id_from_java_is_used_for_dedup(self, java, group, name):
        inbox = listen(group)
        java.send("first", topic=name, id="same")
        inbox.wait()
        java.send("second", topic=name, id="same")
        assert [message.text for message in before_marker(java, inbox, topic=name)] == ["first"]

    def test_id_given_to_a_message_lasts_through_retries(self, java, group, name):
        inbox = listen(group, fail, retry=ONE_RETRY)
        java.send("nameless", topic=name, kind="no id")
        [letter] = dead(group)
        assert [message.id for message, _ in inbox.failures] == [letter.id] * 2

    def test_malformed_messages_are_dead_lettered_whole_and_stop_nothing(self, java, group, name):
        malformed = [
            {"unimq_attempt": "many"},
            {"unimq_attempt": "-1"},
            {"unimq_due": "9" * 30},
            {"unimq_expires": "1.5"},
            {"unimq_in_body": "-1"},
            {"unimq_in_body": "999"},
            {"unimq_spill_0": "not base64", "unimq_spill_1": "nor this"},
        ]
        # This body would pass for packed headers.
        body, inbox = b"name\xffvalue", listen(group)
        for index, headers in enumerate(malformed):
            java.send(body, topic=name, kind="bytes", key="k", id=str(index), headers=headers | {"a": "b"})
        assert before_marker(java, inbox, topic=name) == []
        letters = sorted(dead(group, len(malformed)), key=lambda letter: letter.id)
        assert [letter.headers for letter in letters] == [headers | {"a": "b"} for headers in malformed]
        assert {(letter.body, letter.key, letter.reason) for letter in letters} == {(body, "k", "rejected")}
        assert all(letter.error.startswith("Unreadable: its header unimq_") for letter in letters)

    @pytest.mark.parametrize("count", [1, 1000])
    def test_headers_near_the_brokers_limit_survive_retry_and_dead_letters(self, java, group, name, count):
        # A name, and the broker's framing of one header, take up to 11 bytes.
        headers = {f"h{index}": "x" * (self.header_bytes // count - 11) for index in range(count)}
        assert_retried_and_buried_whole(java, group, name, b"body", headers)


class TypedHeaders:
    """RocketMQ's headers can only be text."""

    def test_numbers_and_booleans_arrive_as_text_and_can_be_filtered(self, java, client, name):
        inbox = listen(client.topic(name).group("python", where="long > 96 AND flag = 'true'"))
        java.send("typed", topic=name, kind="typed")
        [message] = inbox.wait()
        assert message.headers == {"int": "7", "long": str(2**40), "double": "96.5", "flag": "true"}
