"""The short cut for deliveries, against pika's own way with the same bytes."""

from contextlib import closing
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from pika import frame
from pika.spec import Basic, BasicProperties

from unimq_rabbitmq.shortcuts import QuickConnection

READ, OTHER = 1, 2


def marshal(channel, method, properties, parts):
    header = frame.Header(channel, sum(map(len, parts)), properties)
    frames = [frame.Method(channel, method), header, *(frame.Body(channel, part) for part in parts)]
    return [each.marshal() for each in frames]


texts = st.text(max_size=5)
deliver = st.builds(Basic.Deliver, texts, st.integers(1, 2**40), st.booleans(), texts, texts)
returned = st.builds(Basic.Return, st.just(312), texts, texts, texts)
properties = st.builds(BasicProperties, headers=st.dictionaries(texts, texts), message_id=st.none() | texts)
# A body may look like a delivery itself.
part = st.binary(min_size=1, max_size=20) | st.just(
    b"".join(marshal(READ, Basic.Deliver("", 1, False, "", ""), BasicProperties(), [b"x"]))
)
messages = st.builds(
    marshal, st.sampled_from([READ, OTHER]), deliver | returned, properties, st.lists(part, max_size=3)
)
between = st.sampled_from([frame.Heartbeat().marshal(), frame.Method(OTHER, Basic.Ack(1)).marshal()])


def receive(chunks):
    """Every frame as it was understood, and how many deliveries took the short cut."""
    seen = SimpleNamespace(frames=[], short=0)

    def on_delivery(method, properties, body):
        seen.frames += marshal(READ, method, properties, [body])
        seen.short += 1

    connection = QuickConnection(internal_connection_workflow=False)
    connection.readers[READ] = on_delivery
    connection._process_frame = lambda each: seen.frames.append(each.marshal())
    with closing(connection.ioloop):
        for chunk in chunks:
            connection._on_data_available(chunk)
    return seen


@given(st.lists(messages, max_size=5), st.data())
def test_frames_keep_their_content_and_order_however_they_arrive(messages, data):
    frames = [each for message in messages for each in message]
    for extra in data.draw(st.lists(between, max_size=3)):
        frames.insert(data.draw(st.integers(0, len(frames))), extra)
    stream = b"".join(frames)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=6)))
    chunks = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert receive(chunks).frames == frames


@given(st.lists(st.builds(marshal, st.just(READ), deliver, properties, st.tuples(part)), max_size=5))
def test_plain_deliveries_take_the_short_cut(messages):
    assert receive([b"".join(each for message in messages for each in message)]).short == len(messages)
