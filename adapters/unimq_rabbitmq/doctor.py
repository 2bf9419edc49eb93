"""What `unimq doctor` checks on RabbitMQ. AMQP shows few of a broker's settings."""

from collections.abc import Iterator

from unimq.diagnostics import Finding, setting, unseen
from unimq.port import Missing, Refused
from unimq_rabbitmq import dropped, names
from unimq_rabbitmq.connection import RabbitMQConnection
from unimq_rabbitmq.session import Down

#: A message's properties must fit in one frame, and ours stay below this.
_LEAST_FRAME = 32_768


def checks(connection: RabbitMQConnection) -> Iterator[Finding]:
    pika = connection.session.connection
    version = connection.session.version
    yield setting(
        "RabbitMQ version",
        version,
        connection.session.is_at_least(3, 10),
        "before 3.10, a restart can lose delayed messages and retries",
        "Upgrade to 3.10 or later",
    )
    yield setting(
        "frame_max",
        pika.params.frame_max,
        pika.params.frame_max >= _LEAST_FRAME,
        "a message with many headers closes the connection",
        "Set frame_max = 131072 in rabbitmq.conf",
    )
    yield unseen(
        "consumer_timeout",
        "A message that is held longer is delivered again. It is 30 minutes by default before 3.12, and on "
        "a queue that unimq did not create or created in format 1",
        "In rabbitmq.conf, keep it above the time that a consumer needs for all that it prefetches",
    )
    yield unseen(
        "max_message_size",
        "A larger body is refused",
        "In rabbitmq.conf, keep it at 4194304 or more, as it is by default",
    )
    yield unseen(
        "dead_letter_worker_publisher_confirm_timeout",
        "A retry or delay that falls due as the broker starts can be late by this much: 3 minutes by default",
        "Lower it for the application rabbit in advanced.config, such as to 10000",
    )
    yield _dropped(connection)
    yield unseen(
        "policies",
        "On a queue that unimq did not create or created in format 1, one with max-length, message-ttl or "
        "delivery-limit drops messages unnoticed. One with expires deletes any queue",
        dropped.REMEDY,
    )


def _dropped(connection: RabbitMQConnection) -> Finding:
    check = "dropped messages"
    try:
        count = connection.session.ready(names.ALL_DROPPED)
    except Missing:
        count = 0
    except (Down, Refused) as error:
        return Finding(check, "not checked", str(error), f"See that the queue {names.ALL_DROPPED} is empty")
    if not count:
        return Finding(check, "ok", "none in the last week")
    return Finding(
        check,
        "failed",
        f"RabbitMQ dropped at least {count} in the last week, each {dropped.CAUSES}",
        f"{dropped.WHICH}, and have their queue's name as their routing key. Purge it to clear this. "
        f"{dropped.REMEDY}",
    )
