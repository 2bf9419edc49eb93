"""AMQP's own properties, between unimq and a plain client."""

import gzip

import pika
import pytest

import unimq
from unimq.testing import eventually
from unimq_contract.support import listen
from unimq_pytest import shared_servers
from unimq_pytest.targets import isolate

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

OWN = {"content_encoding": "gzip, GBK", "correlation_id": "c", "reply_to": "answers", "type": "t"}
BODY = gzip.compress("实时".encode("gbk"))


@pytest.fixture
def rabbit(request):
    """A client, a plain channel, and the prefix of the client's names."""
    url = shared_servers(request.config).url("rabbitmq")
    own_url, prefix = isolate(url)
    with (
        unimq.connect(own_url, dedup="") as client,
        pika.BlockingConnection(pika.URLParameters(url)) as plain,
    ):
        for name in "in", "out":
            client.queue(name).depth()
        yield client, plain.channel(), prefix


def got(channel, queue):
    return eventually(lambda: (taken := channel.basic_get(queue, auto_ack=True))[0] and taken)[1:]


def test_properties_go_back_to_their_own_places(rabbit):
    client, channel, prefix = rabbit
    channel.basic_publish("", f"{prefix}in", BODY, pika.BasicProperties(message_id="i", **OWN))
    [message] = listen(client.queue("in")).wait()
    assert (message.text, message.headers) == ("实时", OWN)
    client.queue("out").publish(message)
    properties, body = got(channel, f"{prefix}out")
    assert vars(properties).items() >= (OWN | {"message_id": "i", "content_type": None}).items()
    assert body == BODY


def test_copied_headers_do_not_override_a_new_messages_properties(rabbit):
    client, channel, prefix = rabbit
    client.queue("out").publish(BODY, key="old", headers=OWN | {"reply_to": "amq.rabbitmq.reply-to"})
    headers = got(channel, f"{prefix}out")[0].headers
    assert headers["type"] == "t"
    channel.basic_publish("", f"{prefix}in", b"new", pika.BasicProperties(headers=headers, type="answer"))
    [message] = listen(client.queue("in")).wait()
    assert (message.text, message.key, message.headers["type"]) == ("new", "", "answer")


def test_copied_encoding_property_does_not_describe_a_new_body(rabbit):
    client, channel, prefix = rabbit
    client.queue("out").publish(BODY, headers=OWN)
    channel.basic_publish("", f"{prefix}in", b"new", got(channel, f"{prefix}out")[0])
    [message] = listen(client.queue("in")).wait()
    assert (message.text, message.headers["type"]) == ("new", "t")
