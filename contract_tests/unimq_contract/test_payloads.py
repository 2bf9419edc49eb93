"""What is sent is what arrives, within the same limits everywhere."""

import gzip
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import unimq
from unimq import Outgoing
from unimq_contract.support import dead, fail, listen, until_marker

AWKWARD_TEXT = [
    "é 漢字 🙂",
    " outer spaces ",
    "a:b\\c\\n",
    "line\nfeed\r",
    "nul\0",
    "\x01\x02",
    "a||b",
    "*",
    "'\"",
]
RESERVED = """
    CC BCC x-death x-delivery-count x-first-death-queue expires priority timestamp persistent destination
    content-length content-type message-id subscription redelivered transaction transformation receipt ack
    type browser amq-msg-type reply-to correlation-id JMSXGroupID JMSExpiration JMSXDeliveryCount
    AMQ_SCHEDULED_DELAY TAGS KEYS DELAY TTL UNIQ_KEY TIMER_DELAY_MS POP_CK TRAN_MSG __SHARDINGKEY
    unimq_attempt unimq_id unimq_due unimq_spill_0 unimq_header_x unimq_in_body unimq_empty unimq_seed
    unimq_seal correlation_id reply_to content_encoding
"""


def everywhere(client, name, items):
    """Check that they arrive as sent: by queue, group and broadcast, retried, and as dead letters."""
    expected = {item.id: (item.body, item.key, item.headers or {}) for item in items}
    queue, topic = client.queue(name), client.topic(name)
    group = topic.group("g")
    inboxes = [listen(queue), listen(topic.broadcast())]
    failing = listen(group, fail, retry=unimq.Retry(times=1, delay=0.1))
    for item in items:
        queue.publish(item)
    topic.publish_many(items)
    letters = dead(group, len(items))
    attempts = [[message for message, _ in failing.failures if message.attempt == n] for n in (1, 2)]
    for messages in (*(inbox.wait(len(items)) for inbox in inboxes), *attempts, letters):
        assert {m.id: (m.body, m.key, m.headers) for m in messages} == expected


def test_bodies_arrive_byte_for_byte(client, name):
    bodies = [b"", b"\0", bytes(range(256)), b"\n\n\0\n", "漢字 🙂".encode(), b"\xc0\x80", b"x" * 70_000]
    everywhere(client, name, [Outgoing(body, id=str(n)) for n, body in enumerate(bodies)])


def test_ids_and_keys_arrive_byte_for_byte(client, name):
    texts = [*AWKWARD_TEXT, "x" * 255, "漢" * 85]
    everywhere(client, name, [Outgoing(b"-", id=text, key=text) for text in texts])


def test_headers_arrive_byte_for_byte(client, name):
    values = {f"h{n}": text for n, text in enumerate(["", *AWKWARD_TEXT])}
    names = dict.fromkeys(["", "n" * 300, *AWKWARD_TEXT], "v")
    everywhere(
        client, name, [Outgoing(b"-", id="values", headers=values), Outgoing(b"-", id="names", headers=names)]
    )


def test_header_names_that_brokers_reserve_arrive_as_text(client, name):
    items = [
        Outgoing(b"-", id=value, headers=dict.fromkeys(RESERVED.split(), value)) for value in ("end", "5")
    ]
    everywhere(client, name, items)


def test_message_at_every_limit_arrives(client, name):
    body, longest = random.Random(1).randbytes(4_000_000), "k" * 254
    many = {chr(0x100 + n): "" for n in range(1700)}
    headers = [{"h": "\0" * 8191}, {"h": ":" * 8191}, many]
    items = [
        Outgoing(b"" if n else body, id=f"{longest}{n}", key=f"{longest}k", headers=h)
        for n, h in enumerate(headers)
    ]
    everywhere(client, name, items)


def test_text_json_and_header_values_are_converted(client, name):
    queue, before = client.queue(name), datetime.now(UTC) - timedelta(milliseconds=1)
    queue.publish("héllo", id="1", headers={"int": 31, "float": 96.5, "yes": True})
    queue.publish({"user": 7, "tags": ["é", None]}, id="2", order_key="user-7")
    queue.publish(bytearray(b"raw"), id="3")
    after = datetime.now(UTC)
    text, document, raw = sorted(listen(queue).wait(3), key=lambda message: message.id)
    assert (text.text, text.content_type) == ("héllo", "text/plain; charset=utf-8")
    assert text.headers == {"int": "31", "float": "96.5", "yes": "true"}
    assert (document.json(), document.content_type) == ({"user": 7, "tags": ["é", None]}, "application/json")
    assert (raw.body, raw.content_type) == (b"raw", "application/octet-stream")
    assert (text.order_key, document.order_key, text.attempt) == (None, "user-7", 1)
    assert before <= text.published_at <= raw.published_at <= after


def test_declared_charset_and_compression_are_followed(client, name):
    queue, document, gbk = client.queue(name), '{"茶": 1}', "application/json; charset=GBK"
    spring = {"content_encoding": "gzip:GBK"}
    queue.publish(document, id="charset", content_type=gbk)
    queue.publish(gzip.compress(document.encode("gbk")), id="zipped", headers=spring)
    queue.publish(gzip.compress(bytes(64_000_001), 1), id="bomb", headers=spring)

    def read(message):
        assert (message.text, message.json()) == (document, {"茶": 1}) and message.attempt == 2

    inbox = listen(queue, read, retry=unimq.Retry(times=1, delay=0))
    handled = {message.id: message for message in inbox.wait(2)}
    assert (handled["charset"].body, handled["charset"].content_type) == (document.encode("gbk"), gbk)
    [letter] = dead(queue)
    assert (letter.id, letter.reason, letter.attempt, letter.headers) == ("bomb", "rejected", 1, spring)
    assert "inflates past" in letter.error


def test_received_message_can_be_republished_unchanged(client, name):
    def whole(m):
        return m.id, m.body, m.key, m.headers, m.content_type, m.order_key

    source, copies = client.queue(name), client.queue(f"{name}-copies")
    headers = {"content_encoding": "gzip", "correlation_id": "c", "reply-to": "/queue/a", "unimq_due": "mine"}
    source.publish(gzip.compress(b"[1]"), key="k", order_key="o", headers=headers, content_type="text/x")
    source.publish(b"bare", content_type=None)
    zipped, bare = sorted(listen(source).wait(2), key=lambda message: message.body)
    assert (zipped.headers, bare.content_type) == (headers, None)
    for m in zipped, bare:
        fields = {name: getattr(m, name) for name in ("id", "key", "headers", "content_type", "order_key")}
        copies.publish(m.body, **fields)
        copies.publish(m)
        copies.submit(m).result(30)
        copies.publish_many([m, Outgoing(m), Outgoing(m.body, **fields)])
    copies.publish(zipped, id="changed", key="other")
    copies.publish({"new": "body"}, id="answer", headers=zipped.headers)
    arrived = listen(copies).wait(14)
    for m in zipped, bare:
        assert [whole(copy) for copy in arrived if copy.id == m.id] == [whole(m)] * 6
    by_id = {message.id: message for message in arrived}
    assert (by_id["changed"].key, by_id["changed"].json()) == ("other", [1])
    assert (by_id["answer"].json(), by_id["answer"].headers["correlation_id"]) == ({"new": "body"}, "c")


def test_message_over_a_limit_is_refused_before_anything_is_sent(client, name):
    queue = client.queue(name)
    for cause, item in [
        ("body is 4,000,001 bytes", Outgoing(bytes(4_000_001))),
        ("headers are 8,193 bytes", Outgoing("", headers={"h": "x" * 8192})),
        ("key is 256 bytes", Outgoing("", key="é" * 128)),
        ("id is 256 bytes", Outgoing("", id="x" * 256)),
        ("id is 0 bytes", Outgoing("", id="")),
        ("30 days", Outgoing("", delay=timedelta(days=30, seconds=1))),
        ("ttl", Outgoing("", ttl=-1)),
        ("order_key and delay", Outgoing("", order_key="k", delay=1)),
        ("JSON", Outgoing(object())),
        ("JSON", Outgoing(float("nan"))),
        ("UTF-8", Outgoing("\ud800")),
        ("header 'h'", Outgoing("", headers={"h": None})),
        ("content_type is 256 bytes", Outgoing("", content_type="x" * 256)),
        ("ASCII at character 1", Outgoing("né", content_type="text/plain; charset=us-ascii")),
    ]:
        for send in (queue.publish, queue.submit, lambda item: queue.publish_many(["fine", item])):
            with pytest.raises(unimq.InvalidMessage, match=cause):
                send(item)
    assert until_marker(listen(queue), queue) == []


def test_bad_item_in_a_stream_says_how_many_were_sent(client, name):
    queue = client.queue(name)
    with pytest.raises(unimq.InvalidMessage, match=r"item 2: .*the first 2 messages were confirmed"):
        queue.publish_many(iter(["a", "b", object(), "c"]))
    assert until_marker(listen(queue), queue) == ["a", "b"]


def test_submit_and_publish_many_confirm_every_message(client, name):
    queue = client.queue(name)
    futures = [queue.submit(n) for n in range(1500)]
    ids = [future.result(30) for future in futures] + queue.publish_many(n for n in range(1500, 4000))
    received = {message.id: message.json() for message in listen(queue, prefetch=256).wait(4000)}
    assert [received[id] for id in ids] == list(range(4000))


def test_one_client_serves_many_threads(client, name):
    def send(thread):
        return [client.queue(name).publish([thread, n]) for n in range(25)]

    with ThreadPoolExecutor(20) as pool:
        ids = [id for some in pool.map(send, range(20)) for id in some]
    inbox = listen(client.queue(name), concurrency=8)
    assert sorted(message.id for message in inbox.wait(500)) == sorted(ids)
