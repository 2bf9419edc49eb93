"""Records survive each encoding. The literal values pin what is stored: old messages outlive a release."""

import gzip
import hashlib
import json
import struct
import zlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pika.spec import BasicProperties
from stomp.protocol import Protocol12
from stomp.utils import convert_frame

from unimq import wire
from unimq._api.outgoing import MAX_BODY
from unimq._engine.keys import key_for, mark_for
from unimq._model.filter import Filter
from unimq._model.headers import MAX_HEADERS
from unimq._model.roster import Roster
from unimq.port import Address
from unimq.record import Record
from unimq_activemq import codec as activemq
from unimq_activemq import names as activemq_names
from unimq_activemq.frames import parse, split_frames
from unimq_rabbitmq import codec as rabbitmq
from unimq_rabbitmq import names as rabbitmq_names
from unimq_rocketmq import codec as rocketmq
from unimq_rocketmq import names as rocketmq_names

RESERVED = """
    unimq_seal correlation_id reply_to content_encoding
    unimq_id unimq_attempt unimq_due unimq_spill_0 unimq_spill_1 unimq_in_body unimq_header_x unimq_empty
    CC x-death x-delivery-count type reply-to content-length destination JMSType TAGS UNIQ_KEY TIMER_DELAY_MS
""".split()
characters = st.characters(codec="utf-8") | st.sampled_from("\0\x01\x02\r\n\\: cn")
texts = st.text(characters, max_size=12)


def clipped(most):
    long = st.builds(lambda text: (text * most).encode()[:most].decode(errors="ignore"), texts)
    return texts | long


def within_limit(pairs):
    headers, size = {}, 0
    for name, value in pairs:
        if (size := size + len((name + value).encode())) <= MAX_HEADERS:
            headers[name] = value
    return headers


times = st.integers(1, 2**42)
records = st.builds(
    Record,
    id=clipped(255).filter(bool),
    body=st.binary(max_size=30) | st.just(b"\0"),
    key=clipped(255),
    headers=st.lists(st.tuples(st.sampled_from(RESERVED) | clipped(300), clipped(7000)), max_size=5).map(
        within_limit
    ),
    content_type=st.sampled_from(["application/json", "text/plain; charset=utf-8"]) | texts,
    published_at=times,
    order_key=clipped(255),
    attempt=st.integers(1, 1000),
    due=st.just(0) | times,
    expires=st.just(0) | times,
    reason=st.sampled_from(["", "failed", "crashed"]),
    error=clipped(1000),
    failed_at=st.just(0) | times,
    sweep=st.sampled_from(["", "0" * 32]),
    passes=st.integers(0, 3),
    echo=texts,
)


def through_wire(record, fits=lambda name, value: value.isalnum()):
    fields, body = wire.pack(record, fits, has_id=False, has_key=False, has_content_type=False)
    return wire.unpack(Record("", body), fields)


def through_amqp(record, exchange=""):
    properties, body = rabbitmq.encode(record, routed_by_key=bool(exchange))
    received = BasicProperties()
    received.decode(b"".join(properties.encode()))
    method = SimpleNamespace(exchange=exchange, routing_key=record.key if exchange else "jobs")
    return rabbitmq.decode(method, received, body)


def through_amqp_exchange(record):
    return through_amqp(record, "signups")


def through_stomp(record):
    sent = []
    transport = SimpleNamespace(set_listener=lambda *_: None, transmit=sent.append)
    headers, body = activemq.encode(record, "ID:broker-5:4")
    Protocol12(transport).send_frame("MESSAGE", headers | {"message-id": "ID:broker-5:4:-1:1:1"}, body)
    [data] = split_frames(bytearray(b"".join(convert_frame(sent[0]))))
    _, headers, body = parse(data)
    return activemq.decode(headers, body)


def stored_message(properties, body, flags=0):
    """A message as RocketMQ's commit log holds it."""
    data = properties.encode()
    rest = struct.pack(">IiiiqqiQ8xq8xiqi", 0xDAA320A7, 0, 3, 0, 7, 0, flags, 1, 1, 0, 0, len(body))
    rest += body + b"\x04jobs" + struct.pack(">h", len(data)) + data
    return struct.pack(">i", 4 + len(rest)) + rest


def through_remoting(record):
    [stored] = rocketmq.decode(stored_message(*rocketmq.encode(record)))
    return stored.record


@pytest.mark.parametrize(
    "through", [through_wire, through_amqp, through_amqp_exchange, through_stomp, through_remoting]
)
@given(record=records)
@example(record=Record("i", b"\xff" * MAX_BODY, published_at=1))
@example(record=Record("i", b"", headers={chr(0x100 + n): "" for n in range(4096)}, published_at=1))
@example(record=Record("i", b"", headers={"": "\n" * MAX_HEADERS}, error="\0" * 1000, published_at=1))
@example(record=Record("i", b"foreign", headers={"large": "x" * 60_000}, published_at=1))
def test_a_record_arrives_as_it_was_sent(through, record):
    assert through(record) == record


def sealed(record, **options):
    places = {"has_id": False, "has_key": False, "has_content_type": False}
    return wire.pack(record, lambda name, value: value.isalnum(), **places | options)


@given(records, st.booleans())
def test_fields_copied_onto_another_body_leave_only_the_users_headers(record, has_id):
    fields, body = sealed(record, has_id=has_id)
    new = Record(record.id if has_id else "new", body + b"!", published_at=7)
    assert wire.unpack(replace(new, headers={}), fields) == replace(new, headers=record.headers)


@given(records, st.sampled_from([{"has_id": True}, {"id_mark": "sender-1:"}]))
def test_fields_copied_with_the_body_under_a_new_id_leave_only_what_describes_it(record, options):
    fields, body = sealed(record, **options)
    new = Record("sender-2:1", body, headers=record.headers, content_type=record.content_type)
    assert wire.unpack(Record(new.id, body), fields) == new


def test_fields_that_the_sender_of_a_copy_has_set_apply():
    fields, body = sealed(Record("old", b"body", "old", {}, "old", 1, attempt=5))
    own = {"unimq_id": "i", "unimq_key": "k", "unimq_content_type": "t"}
    for sent in (body, b"other"):
        assert wire.unpack(Record("native", sent), fields | own) == Record("i", sent, "k", {}, "t")


@pytest.mark.parametrize(
    ("id", "job", "same"),
    [
        ("ID:ours-5:4:-1:1:1", "", True),
        ("ID:scheduler-2:1:0:0:7", "ID:ours-5:4:-1:1:2", True),
        ("ID:ours-5:41:-1:1:1", "", False),
        ("ID:java-1:1:1:1:1", "ID:ours-5:4:-1:1:2", False),
        ("ID:scheduler-2:1:0:0:7", "ID:java-1:1:1:1:1", False),
    ],
)
def test_activemq_state_holds_under_the_ids_that_the_broker_gives_our_message(id, job, same):
    headers, body = activemq.encode(Record("i", b"body", published_at=1, due=5), "ID:ours-5:4")
    record = activemq.decode(headers | {"message-id": id, "scheduledJobId": job}, body)
    assert (record.id, record.due) == (("i", 5) if same else (id, 0))


def test_text_message_is_utf_8_whatever_its_sender_declared():
    record = activemq.decode({"content-type": "text/xml; charset=GBK; a=b"}, "茶".encode())
    assert record.content_type == "text/xml; charset=utf-8; a=b"


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate, GBK", zlib.compress)])
def test_a_copied_compression_applies_only_to_a_compressed_body(encoding, compress):
    headers = {"content_encoding": encoding}
    fields, _ = sealed(Record("i", compress(b"ask"), headers=headers, published_at=1))
    assert wire.unpack(Record("new", compress(b"answer")), fields).headers == headers
    assert wire.unpack(Record("new", b'{"answer": 1}'), fields).headers == {}


def test_a_record_with_no_id_keeps_its_state():
    record = Record("", b"moved", published_at=1, reason="rejected")
    assert {through(record).reason for through in (through_amqp, through_stomp, through_remoting)} == {
        "rejected"
    }


def test_headers_in_the_body_are_taken_only_from_that_body():
    record = Record("i", b"body", headers={"large": "x" * 60_000}, published_at=1, attempt=2)
    fields, body = sealed(record, has_id=True)
    assert wire.unpack(Record("new", body), fields) == Record("new", b"body", headers=record.headers)
    for other in (b"short", body[::-1]):
        assert wire.unpack(Record("new", other), fields) == Record("new", other)


def test_rocketmq_marks_apply_only_to_their_own_body():
    huge = Record("i", b"x" * 4 * 1024 * 1024, headers={"large": "x" * 31_000}, published_at=1)
    for record, mark in (huge, "unimq_zlib"), (Record("i", b"", published_at=1), "unimq_empty"):
        properties, _ = rocketmq.encode(record)
        assert mark in properties and through_remoting(record) == record
        for other in (b"plain", zlib.compress(b"the sender's own")):
            [stored] = rocketmq.decode(stored_message(properties, other))
            assert stored.record == Record("i", other, published_at=1)


@given(records)
def test_within_the_limits_the_body_has_no_envelope(record):
    fields, body = wire.pack(record, lambda *_: False, has_id=False, has_key=False, has_content_type=False)
    assert body == record.body
    assert "unimq_in_body" not in fields


@given(
    st.dictionaries(
        st.sampled_from([*RESERVED, "unimq_published_at"]) | texts,
        texts | st.integers().map(str) | st.sampled_from(["Yf9i", "/w==", "YQ==", "gP+A", "9" * 5000]),
    ),
    st.binary() | st.just(b"unimq_in_body\xff3\xffunimq_spill_0\xffYf9i"),
)
def test_unpack_never_raises(fields, body):
    record = wire.unpack(Record("i", body), fields)
    assert record.attempt >= 1
    assert 0 <= record.published_at < 253_402_300_800_000


def test_a_malformed_field_is_kept_and_marks_the_record():
    record = wire.unpack(Record("i", b""), {"unimq_attempt": "many"})
    assert record.headers == {"unimq_attempt": "many"}
    assert "unimq_attempt" in record.unreadable


def test_field_names_are_pinned():
    headers = {"plain": "p", "unimq_id": "mine", "a": "b"}
    record = Record("i", b"body", "k", headers, "text/x", 1, "o", 2, 3, 4, "failed", "E", 5, "s")
    fields = {
        "unimq_id": "i",
        "unimq_key": "k",
        "unimq_content_type": "text/x",
        "unimq_published_at": "1",
        "unimq_order_key": "o",
        "unimq_attempt": "2",
        "unimq_due": "3",
        "unimq_expires": "4",
        "unimq_reason": "failed",
        "unimq_error": "E",
        "unimq_failed_at": "5",
        "unimq_sweep": "s",
        "plain": "p",
        "unimq_header_unimq_id": "mine",
        "unimq_spill_0": "Yf9i",
    }
    packed = wire.pack(
        record, lambda name, _: name != "a", has_id=False, has_key=False, has_content_type=False
    )
    assert packed == (fields | {"unimq_seal": "dba80bb2e66c36710862575dc1129fd5"}, b"body")
    assert wire.unpack(Record("", b"body"), packed[0]) == record
    # Format 1 has no seal.
    assert wire.unpack(Record("other", b"other"), fields) == replace(record, body=b"other")
    in_body = wire.unpack(Record("i", b"a\xffbbody"), {"unimq_in_body": "3"})
    assert in_body == Record("i", b"body", headers={"a": "b"})


def test_each_brokers_own_fields_are_pinned():
    record = Record("i", b"", "k", {"a": "b"}, "text/x", 2000)
    seal = "00000000e66c36710862575dc1129fd5"
    properties, _ = rabbitmq.encode(record, routed_by_key=True)
    assert {name: value for name, value in vars(properties).items() if value} == {
        "message_id": "i",
        "content_type": "text/x",
        "delivery_mode": 2,
        "timestamp": 2,
        "headers": {"unimq_published_at": "2000", "unimq_seal": seal, "a": "b"},
    }
    assert activemq.encode(record)[0] == {
        "unimq_id": "i",
        "type": "k",
        "content-type": "text/x",
        "content-length": "0",
        "persistent": "true",
        "unimq_seal": f"{seal}:-1:",
        "unimq_published_at": "2000",
        "a": "b",
    }
    properties, body = rocketmq.encode(record)
    assert body == b"\0"
    assert dict(pair.split("\x01") for pair in properties.split("\x02")[:-1]) == {
        "UNIQ_KEY": "i",
        "TAGS": "k",
        "unimq_content_type": "text/x",
        "unimq_published_at": "2000",
        "unimq_empty": "true",
        "unimq_seal": seal,
        "a": "b",
    }


QUEUE, TOPIC, GROUP = Address("queue", "a.b"), Address("topic", "a.b"), Address("group", "a.b", "c.d")


def test_rabbitmq_names_are_pinned():
    names = rabbitmq_names
    assert names.exchange(TOPIC) == "a.b"
    assert names.exchange(Address("topic", "amq.topic")) == "amq.topic"
    assert names.exchange(Address("topic", "amq.x")) == "unimq.topic:amq.x"
    assert names.queue(QUEUE) == "a.b"
    assert names.queue(Address("queue", "amq.x")) == "unimq.queue:amq.x"
    assert names.queue(GROUP) == "a.b/c.d"
    assert names.queue(GROUP.dead_letters) == "unimq.dead:a.b/c.d"
    assert names.wait_queue(GROUP, 250) == "unimq.wait.250:a.b/c.d"
    assert names.tally_queue("0f") == "unimq.tally:0f"
    assert (*names.WAITS[:3], names.WAITS[-1]) == (125, 250, 500, 2_097_152_000)


def test_activemq_names_are_pinned():
    names = activemq_names
    assert names.destination(TOPIC) == "/topic/VirtualTopic.a.b"
    assert names.destination(QUEUE) == "/queue/a.b"
    assert names.destination(Address("queue", "a..b")) == "/queue/a~~b"
    assert (
        names.destination(Address("queue", "Consumer.a.VirtualTopic.b")) == "/queue/Consumer~a~VirtualTopic~b"
    )
    assert names.destination(GROUP) == "/queue/Consumer.c~d.VirtualTopic.a.b"
    assert names.destination(GROUP.dead_letters) == "/queue/unimq.dead:a~b/c~d"
    assert names.wait_queue(GROUP, 8) == "/queue/unimq.wait.8:a~b/c~d"
    assert names.tally_queue(GROUP) == "/queue/unimq.tally:a~b/c~d"
    assert names.WAITS == (1, 8, 64, 512, 4096, 32768, 262144)


def test_rocketmq_names_are_pinned():
    names = rocketmq_names
    assert names.target(TOPIC) == "a|b"
    assert names.target(Address("topic", "TBW102")) == "unimq%topic%TBW102"
    assert names.sources(QUEUE) == ["unimq%queue%a|b"]
    assert names.sources(GROUP) == ["a|b", "unimq%retry%a|b%c|d"]
    assert names.sources(GROUP.dead_letters) == ["unimq%dead%a|b%c|d"]
    assert names.consumer_group(GROUP) == "unimq%group%a|b%c|d"
    assert names.BROADCAST_GROUP == "unimq%broadcast"
    longest = names.consumer_group(Address("group", "t" * 100, "g" * 100))
    assert longest == f"unimq%group%{'t' * 74}%%19e137e0f3a6f9b79162fe841aafd03a"


def test_dedup_keys_marks_and_notes_of_format_2_are_as_documented():
    def key(text):
        return b"uq:" + hashlib.blake2b(text.encode(), digest_size=11).digest()

    record, mark = Record("id-1", b"123456789"), 9 * 2**32 + 0xCBF43926 + 2
    assert mark_for(record) == mark
    assert key_for(GROUP, record, "s") == key(f"{GROUP.path} in s\nid-1")
    assert key_for(GROUP, record, "s", by_body=True) == key(f"{GROUP.path} in s body {mark}\nid-1")
    text = '{"headers":{"h":"1"},"keys":["a.*"],"where":"n > 1"}'
    assert Filter("a.*", {"h": 1}, "n > 1").text == text
    note = {"newest": text, "readers": {text: {"me": 7}}, "scope": "s", "earlier": {"": 5}}
    assert Roster.parse(json.dumps(note)) == Roster(text, {text: {"me": 7}}, "s", {"": 5})


def test_dedup_keys_of_format_1_are_pinned():
    record = Record("id-1", b"", failed_at=5)
    assert key_for(QUEUE, record) == b"uq:" + bytes.fromhex("64f46f5763b506111ac7d4")
    assert key_for(GROUP, record) == b"uq:" + bytes.fromhex("b2cfd91b6b5d8b676fe9b9")
    assert key_for(GROUP.dead_letters, record) == b"uq:" + bytes.fromhex("f9f4662613cdb159157f27")
