"""Where a message waits until it is due, and how it is taken out of there early.

The scheduler, which is off by default, holds a delayed message for every consumer. Wait queues need one of
unimq's, so they serve where there is no scheduler, and for retries, which they time more exactly.
"""

from collections.abc import Iterator
from urllib.parse import quote, unquote

from unimq.port import Address, TakeWaiting, steady_time
from unimq.record import Record, new_id, now_ms
from unimq_activemq import codec, names
from unimq_activemq.session import Session

Frame = tuple[dict[str, str], bytes]

_DELAY = "AMQ_SCHEDULED_DELAY"
_MANAGEMENT = "/topic/ActiveMQ.Scheduler.Management"
#: The scheduler overwrites `type`, which has the key, on the copies that it lists.
_TYPE = "AMQ_UNIMQ_TYPE"
#: On a job that only says that a group has had its copy of a topic's job: that group's queue and job ID.
_TAKEN = "AMQ_UNIMQ_TAKEN"
_BATCH = 200
_DAY_MS = 86_400_000


def postpone(headers: dict[str, str], address: Address, record: Record, has_scheduler: bool) -> None:
    """Change a message's headers so that it waits. Only a group's consumer can park a topic's message."""
    if (remaining := record.due - (now := now_ms())) <= 0:
        return
    if address.kind == "topic" or (has_scheduler and record.attempt == 1):
        headers[_DELAY] = str(remaining)
        if "type" in headers:
            headers[_TYPE] = quote(headers["type"])
    else:
        headers["destination"] = names.wait_queue(address, names.wait_for(remaining))
        headers["timestamp"] = str(now)


def take_parked(session: Session, address: Address, take: TakeWaiting) -> int:
    """Returns how many are in a consumer's hands."""
    queues = [names.wait_queue(address, wait) for wait in names.WAITS]
    arrived: list[Frame] = []
    options = {"ack": "client-individual", "activemq.prefetchSize": _BATCH}
    subscriptions = [
        session.subscribe(queue, lambda *frame: arrived.append(frame), options) for queue in queues
    ]
    session.confirm()
    heard_at = steady_time()
    while arrived or steady_time() - heard_at < 0.3:
        session.idle(0 if arrived else 0.05)
        if arrived:
            take([codec.decode(*frame) for frame in arrived])
            for headers, _ in arrived:
                session.write("ACK", {"id": headers["ack"]}, receipt=False)
            arrived.clear()
            heard_at = steady_time()
    for subscription in subscriptions:
        session.unsubscribe(subscription)
    held: list[None] = []
    for queue in queues:
        session.browse(queue, lambda *_: held.append(None))
    return len(held)


def take_scheduled(session: Session, address: Address, take: TakeWaiting) -> int:
    """Returns how many jobs stay, because others scheduled them and their time and key cannot be read."""
    own = names.destination(address)
    topic = names.destination(Address("topic", address.name)) if address.kind == "group" else own
    jobs: list[Frame] = []
    taken = set()
    for headers, body in _all_jobs(session, take):
        taken.add(headers.get(_TAKEN))
        if headers.get("original-destination") in (own, topic):
            # A listed copy has a new ID, and the seal names the sender, as the job's ID does.
            as_sent = {"type": unquote(headers.get(_TYPE, "")), "message-id": headers["scheduledJobId"]}
            jobs.append((headers | as_sent, body))
    records = [
        (job[0], codec.decode(*job)) for job in jobs if f"{own} {job[0]['scheduledJobId']}" not in taken
    ]
    ours = [(headers, record) for headers, record in records if record.due]
    for start in range(0, len(ours), _BATCH):
        take([record for _, record in ours[start : start + _BATCH]])
        for headers, record in ours[start : start + _BATCH]:
            job = headers["scheduledJobId"]
            if headers["original-destination"] == own:
                fields = {"destination": _MANAGEMENT, "AMQ_SCHEDULER_ACTION": "REMOVE", "scheduledJobId": job}
            else:
                # The topic's other groups still need the job. This mark outlives it, and then goes by itself.
                lasts = max(0, record.due - now_ms()) + _DAY_MS
                fields = {"destination": names.DISCARD, _TAKEN: f"{own} {job}", _DELAY: str(lasts)}
            session.write("SEND", fields)
        session.confirm()
    return len(records) - len(ours)


def _all_jobs(session: Session, take: TakeWaiting) -> Iterator[Frame]:
    """The broker lists everybody's jobs or none."""
    replies, end = f"/temp-queue/{new_id()}", new_id()
    arrived: list[Frame] = []
    subscription = session.subscribe(replies, lambda *frame: arrived.append(frame), {})
    session.write("SEND", {"destination": _MANAGEMENT, "AMQ_SCHEDULER_ACTION": "BROWSE", "reply-to": replies})
    session.confirm()
    session.write("SEND", {"destination": replies, "correlation-id": end})
    while True:
        session.wait(lambda: arrived)
        frames, arrived[:] = arrived[:], []
        for frame in frames:
            if frame[0].get("correlation-id") == end:
                session.unsubscribe(subscription)
                session.confirm()
                return
            yield frame
        take([])
