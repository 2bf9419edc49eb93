"""What `unimq doctor` checks on RabbitMQ. AMQP shows few of a broker's settings."""

from collections.abc import Iterator
from contextlib import suppress

from unimq.diagnostics import Finding, clock_skew, node_loss, setting, unseen
from unimq.port import Error, Missing, Refused
from unimq_rabbitmq import dropped, names, peers, probe
from unimq_rabbitmq.connection import RabbitMQConnection
from unimq_rabbitmq.session import Locked, Session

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
    yield _node_loss(connection.session)
    yield _clock(connection.session)
    if connection.session.is_cluster:
        yield unseen(
            "net_ticktime",
            "The cluster waits about this long, a minute by default, before it gives up on a frozen node "
            "and passes on the messages that its consumers hold",
            "Set net_ticktime = 5 in rabbitmq.conf on every node, and start it with -kernel net_setuptime 2. "
            "On 3.x, also set cluster_partition_handling = autoheal, or a node that thaws stays apart",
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
        "Where no consumer is unimq, a restart can make a delayed message this late: 3 minutes by default",
        "Lower it for the application rabbit in advanced.config, such as to 10000",
    )
    yield _dropped(connection)
    yield unseen(
        "policies",
        "On a queue that unimq did not create or created in format 1, one with max-length, message-ttl or "
        "delivery-limit drops messages unnoticed. One with expires deletes any queue",
        dropped.REMEDY,
    )


def _node_loss(session: Session) -> Finding:
    remedy = "Run three nodes as one cluster, and list them all in the URL"
    if not session.is_cluster:
        why = "The URL has one host, and AMQP does not show other nodes. If it has none, messages go with it"
        return node_loss(None, why, remedy)
    try:
        witness = probe.own_queue(session)
    except Refused as refusal:
        return node_loss(None, str(refusal), "Let this user use the names unimq-doctor.*")
    nodes = set()
    for peer in peers.visit(session):
        try:
            with suppress(Locked):
                peer.call("queue_declare", witness, passive=True)
            nodes.add(probe.stamps(peer).node)
        except Missing:
            why = f"{session.endpoint} and {peer.endpoint} are not one cluster, so each has its own messages"
            return node_loss(False, why, remedy)
        except Error:
            continue
    found = f"the URL's {len(session.endpoint.hosts)} hosts lead to {len(nodes)}"
    if len(nodes) < 2:
        return node_loss(None, f"It takes two nodes, and {found} now", remedy)
    return node_loss(
        True,
        f"{found} nodes of one cluster, and a quorum queue confirms once most of its members have a message. "
        "A queue that is older than a node needs `rabbitmq-queues grow`",
    )


def _clock(session: Session) -> Finding:
    try:
        return clock_skew("RabbitMQ", lambda: probe.stamps(session).time, resolution=1)
    except Refused:
        risk = "If it differs from this machine's, times to live are off"
        return unseen("clock of RabbitMQ", risk, "Run NTP on every machine that has a server or a client")


def _dropped(connection: RabbitMQConnection) -> Finding:
    check, count, problem = "dropped messages", None, f"the node that has {names.ALL_DROPPED} is down"
    try:
        with connection.session.briefly("dropped"):
            count = connection.session.call("queue_declare", names.ALL_DROPPED, passive=True).message_count
    except Missing:
        count = 0
    except Refused as error:
        problem = str(error)
    if count is None:
        return Finding(check, "not checked", problem, f"See that the queue {names.ALL_DROPPED} is empty")
    if not count:
        return Finding(check, "ok", "none in the last week")
    return Finding(
        check,
        "failed",
        f"RabbitMQ dropped at least {count} in the last week, each {dropped.CAUSES}",
        f"{dropped.WHICH}, and have their queue's name as their routing key. Purge it to clear this. "
        f"{dropped.REMEDY}",
    )
