"""Noticing the messages that RabbitMQ drops, as under a policy.

AMQP shows no policy, but a queue dead-letters what it drops. One copy goes to a queue for its consumers
to count, and one to a queue of the whole virtual host, for `unimq doctor` and for whoever wants it back.
"""

from contextlib import suppress

from unimq.port import Address, Deadline, Loss, Missing, Refused
from unimq_rabbitmq import names
from unimq_rabbitmq.session import Down, Session

#: The policy is there to save space, so these keep only the newest.
_BOUNDED = {"x-queue-type": "classic", "x-max-length-bytes": 16_000_000, "x-max-length": 100_000}
_WEEK_MS = 7 * 24 * 3600 * 1000
#: Only each copy's own headers tell these apart, and a count does not read them.
CAUSES = "under a policy, at a message's own expiration, or as another client rejected it without requeue"
REMEDY = (
    "Find a policy with `rabbitmqctl list_policies` and `list_operator_policies`. Give it "
    '"overflow": "reject-publish", and no message-ttl or delivery-limit'
)
WHICH = f"The copies in the queue {names.ALL_DROPPED} give the reason in their x-death header"


def arguments(address: Address) -> dict[str, str]:
    """For the queue of a source or its dead letters."""
    return {
        "x-dead-letter-exchange": names.dropped_exchange(address),
        "x-dead-letter-routing-key": names.queue(address),
    }


def declare(session: Session, source: Address) -> None:
    exchange, both = names.dropped_exchange(source), (source, source.dead_letters)
    session.call("exchange_declare", exchange, "direct", durable=True)
    for address in both:
        with suppress(Down):
            # An answer would count the queue, for which 4.x waits a minute if its node is down.
            session.tell("queue_declare", names.dropped_queue(address), durable=True, arguments=_BOUNDED)
            session.call("queue_bind", names.dropped_queue(address), exchange, names.queue(address))
    with suppress(Down, Refused):
        kept = _BOUNDED | {"x-message-ttl": _WEEK_MS}
        session.tell("queue_declare", names.ALL_DROPPED, durable=True, arguments=kept)
        for address in both:
            session.call("queue_bind", names.ALL_DROPPED, exchange, names.queue(address))


class Watch:
    """Looks now and then. Each message is reported once, by whichever consumer looks first."""

    def __init__(self, session: Session, address: Address, every: float) -> None:
        self.found: list[Loss] = []
        self._session = session
        self._watched = {address, address.dead_letters}
        self._every = every
        self._rest = Deadline(0)

    def look(self) -> None:
        if self._rest.left:
            return
        self._rest.reset(self._every)
        for address in sorted(self._watched):
            try:
                count = self._take(names.dropped_queue(address))
            except (Missing, Refused):
                # Someone else has declared the source.
                self._watched.remove(address)
            else:
                if count:
                    cause = f"RabbitMQ dropped at least that many, each {CAUSES}. {WHICH}. {REMEDY}"
                    self.found.append(Loss(count, cause, address.dead))

    def _take(self, queue: str) -> int:
        """It is a classic queue, on one node. A purge that was given up on would go unreported."""
        found = 0
        with self._session.briefly("dropped"):
            found = self._session.call("queue_declare", queue, passive=True).message_count
        return int(found and self._session.call("queue_purge", queue).message_count)
