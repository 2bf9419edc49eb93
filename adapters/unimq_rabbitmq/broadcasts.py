"""The queue that one subscriber of a broadcast has to itself."""

from unimq.port import Address
from unimq_rabbitmq import names, topology
from unimq_rabbitmq.session import Session

_UNUSED_FOR_MS = 10_000


def declare(session: Session, address: Address) -> str:
    """Returns its name.

    An exclusive queue lives on one node, and a topic's publishes wait for each queue that is bound to it. So
    in a cluster they would hang while that node is frozen, and on 4.x be refused for as long as it is dead.
    """
    queue = names.broadcast_queue(address)
    if session.is_cluster:
        arguments = topology.QUORUM | {"x-expires": _UNUSED_FOR_MS}
        session.call("queue_declare", queue, durable=True, arguments=arguments)
    else:
        session.call("queue_declare", queue, exclusive=True, auto_delete=True, arguments=topology.CLASSIC)
    topology.bind(session, address, queue)
    return queue
