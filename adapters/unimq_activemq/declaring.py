"""Making destinations, and telling whether they exist. The broker itself makes any that it hears of."""

from contextlib import AbstractContextManager, suppress

from unimq.port import Address, ConfigError, Deadline, Endpoint, Missing, Refused, Unavailable, steady_time
from unimq.record import new_id
from unimq_activemq import names, probes
from unimq_activemq.probes import SEED
from unimq_activemq.session import Session

#: By then KahaDB has saved a new queue by itself.
_CHECKPOINT = 5.0
_NO_VIRTUAL_TOPICS = (
    "ActiveMQ does not copy the messages of {topic} to {queue}, so {address} would get none. A broker's own "
    "<destinationInterceptors> replace the default virtual topics. In activemq.xml, add "
    '<virtualTopic name="VirtualTopic.>" prefix="Consumer.*."/> to the <virtualDestinations> of a '
    "<virtualDestinationInterceptor> there"
)


def touch(session: Session, destination: str) -> None:
    """Create a queue if it is missing, and prompt the broker to load its next page."""
    session.unsubscribe(session.subscribe(destination, lambda *_: None, {"activemq.prefetchSize": 0}))


class Destinations:
    def __init__(self, session: Session, endpoint: Endpoint, deadline: Deadline) -> None:
        self._session = session
        self._endpoint = endpoint
        self._deadline = deadline
        self._findings = probes.findings(session.run)

    def briefly(self) -> AbstractContextManager[Session]:
        """For what a full broker blocks. Consumers must still start there, or nobody could drain it."""
        seconds = min(_CHECKPOINT, self._endpoint.heartbeat, self._deadline.left / 2)
        return probes.aside(self._endpoint, self._deadline, seconds)

    def declare(self, address: Address) -> None:
        destination = names.destination(address)
        if address.kind == "group":
            with suppress(Refused, Unavailable), self.briefly() as aside:
                self._set_up_group(aside, address)
        try:
            touch(self._session, destination)
            self._session.confirm()
        except Refused:
            # A user who may only send cannot subscribe, and a first send creates the destination anyway.
            if address.kind == "group":
                raise
        self._findings.destinations.add(destination)

    def _set_up_group(self, session: Session, address: Address) -> None:
        queue, topic = names.destination(address), names.destination(Address("topic", address.name))
        token, taken = new_id(), []
        options = {"selector": f"{SEED} = '{token}'", "activemq.prefetchSize": 1}
        session.subscribe(queue, lambda *_: taken.append(True), options)
        session.confirm()
        if topic not in self._findings.feeding_topics:
            with suppress(Refused):
                if not probes.feeds(session, topic, queue, token):
                    shown = {"topic": names.bare(topic), "queue": names.bare(queue)}
                    raise ConfigError(_NO_VIRTUAL_TOPICS.format(address=address, **shown))
            self._findings.feeding_topics.add(topic)
        # A killed broker forgets a new queue unless a message has been through it.
        session.write("SEND", {"destination": queue, "persistent": "true", SEED: token})
        session.confirm()
        # If it is behind a backlog or goes to a consumer, that consumer drops it.
        end = steady_time() + 0.05
        while not taken and steady_time() < end:
            session.idle(0.01)

    def require(self, address: Address) -> None:
        """Raises `Missing` before anything can create an address that was only opened by its path."""
        known = self._findings.destinations
        if not address.never_declare or (destination := names.destination(address.source)) in known:
            return
        listed = self.listed(with_topics=address.kind not in ("queue", "group"))
        if listed is not None and not names.shows(listed, address):
            raise Missing(f"{address.source} does not exist: ActiveMQ has no {names.bare(destination)}")
        known.add(destination)

    def listed(self, *, with_topics: bool = False) -> set[str] | None:
        """None if the broker will not tell."""
        with (
            suppress(Refused, Unavailable),
            probes.aside(self._endpoint, self._deadline, self._deadline.left) as aside,
        ):
            return probes.destinations(aside, with_topics=with_topics)
        # A broker without XStream hangs up. If this fails too, the fault is an outage.
        self._session.ping()
        return None

    def has_scheduler(self) -> bool:
        if self._findings.has_scheduler is None:
            with self.briefly() as aside:
                self._findings.has_scheduler = probes.has_scheduler(aside)
        return self._findings.has_scheduler
