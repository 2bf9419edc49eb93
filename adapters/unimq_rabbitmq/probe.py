"""Asking a node for its name and its time. AMQP has no command for either, but a message picks up both."""

import base64
import re
from typing import Any, NamedTuple

from pika.spec import BasicProperties

from unimq.port import Refused
from unimq.record import new_id
from unimq_rabbitmq import topology
from unimq_rabbitmq.session import Channel, Session

_DIRECT_REPLY = "amq.rabbitmq.reply-to"


class Stamps(NamedTuple):
    #: Differs between the nodes of a cluster. Empty if this version writes it in another way.
    node: bytes
    #: In whole seconds since 1970.
    time: float


def own_queue(session: Session, **arguments: str) -> str:
    name = f"unimq-doctor.{new_id()}"
    session.call("queue_declare", name, exclusive=True, arguments=topology.CLASSIC | arguments)
    return name


def stamps(session: Session) -> Stamps:
    """A reply address holds the node's name, and a message that is rejected gets the time of that."""
    queue, channel = own_queue(session, **{"x-dead-letter-exchange": ""}), Channel(session)
    arrived: list[tuple[Any, ...]] = []
    channel.call("basic_consume", _DIRECT_REPLY, lambda *_: None, auto_ack=True)
    channel.call("basic_consume", queue, lambda _, *message: arrived.append(message))
    channel.pika.basic_publish("", queue, b"", BasicProperties(reply_to=_DIRECT_REPLY))
    channel.wait(lambda: arrived)
    channel.pika.basic_reject(arrived[0][0].delivery_tag, requeue=False)
    channel.wait(lambda: arrived[1:])
    session.call("queue_delete", queue)
    channel.close()
    try:
        properties = arrived[1][1]
        process = base64.b64decode(properties.reply_to.removeprefix(f"{_DIRECT_REPLY}.").split(".")[0])
        node = re.search(rb"reply@\d+", process)
        return Stamps(node[0] if node else b"", properties.headers["x-death"][0]["time"].timestamp())
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refused(f"this version of RabbitMQ stamps a message in another way: {error!r}") from None
