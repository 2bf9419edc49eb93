"""Topics, consumer groups and their offsets."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from unimq.port import Address, ConfigError, Missing, Refused
from unimq_rocketmq import names
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.remoting import BATCH, Channel, Code, Reply, Request, Status

#: Ordered messages are handled in parallel across this many queues per master.
_QUEUES = 8
_NOTE_TYPE = "unimq"
_WITH_FILTER, _MAY_WAIT = 4, 2


def ensure_topic(cluster: Cluster, topic: str, queues: int = _QUEUES) -> list[Share]:
    """Creating overwrites, so a topic that any master has is used as it is."""
    with suppress(Missing):
        shares = cluster.route(topic, fresh=True)
        # A topic that was deleted on its master can still have a route.
        if cluster.channel(shares[0].address).call(Code.GET_TOPIC, _topic(topic)).status != Status.NO_TOPIC:
            return shares
    masters = cluster.masters()
    for address in masters.values():
        channel = cluster.channel(address)
        if channel.call(Code.GET_TOPIC, _topic(topic)).status != Status.OK:
            settings = {"readQueueNums": queues, "writeQueueNums": queues, "perm": 6, "order": "false"}
            fixed = {"defaultTopic": "TBW102", "topicFilterType": "SINGLE_TAG", "topicSysFlag": 0}
            reply = channel.call(Code.CREATE_TOPIC, {"topic": topic} | settings | fixed)
            if reply.status == Status.DENIED:
                raise Refused(f"an administrator must create the RocketMQ topic {topic!r}. {reply.error()}")
            reply.ok()
    while True:
        with suppress(Missing):
            if len(shares := cluster.route(topic, fresh=True)) >= len(masters):
                return shares
        cluster.pause(0.005, f"the name server has not listed the new topic {topic!r}")


def _topic(topic: str) -> dict[str, str]:
    return {"topic": topic, "lo": "false"}


def declare(cluster: Cluster, address: Address) -> None:
    if address.kind == "topic":
        ensure_topic(cluster, names.target(address))
        return
    routes = [ensure_topic(cluster, topic) for topic in names.sources(address)]
    routes.append(ensure_topic(cluster, names.target(address.dead_letters), queues=1))
    shared = {share.address: share.read_queues for share in routes[0]} if address.kind == "group" else {}
    for master in sorted({share.address for route in routes for share in route}):
        _ensure_group(cluster, cluster.channel(master), address, shared.get(master, 0))


def _ensure_group(cluster: Cluster, channel: Channel, address: Address, shared_queues: int) -> None:
    """A group starts at the oldest message unless its offsets are set, and kill -9 forgets new offsets.

    So they are also noted in the group's settings, which reach the disk at once.
    """
    group, topic = names.consumer_group(address), names.shared_topic(address)
    settings, note = read_group(channel, group)
    if note and note["ordered"] != address.ordered:
        raise ConfigError(f"{address} exists with ordered={note['ordered']}. Use that, or delete it first")
    starts = note["starts"] if note else max_offsets(cluster, channel, topic, shared_queues)
    # Read after the maximum, so that of two first declarers neither skips the other's messages.
    offsets = group_offsets(channel, group, topic, shared_queues)
    if not note and settings is not None:
        starts = [start if offset is None else offset for start, offset in zip(starts, offsets, strict=True)]
        write_group(
            channel, group, settings, names.target(address), {"ordered": address.ordered, "starts": starts}
        )
    for queue, (start, offset) in enumerate(zip(starts, offsets, strict=False)):
        if offset is None:
            set_offset(channel, group, topic, queue, start)


def read_group(channel: Channel, group: str) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """Its settings and our note in them. A user who may only publish and subscribe sees neither."""
    reply = channel.call(Code.GET_GROUP, {"group": group})
    if reply.status == Status.DENIED:
        return None, None
    settings = json.loads(reply.body) if reply.status == Status.OK else {}
    entries = settings.get("subscriptionDataSet") or []
    notes = [
        json.loads(entry["expression"]) for entry in entries if entry.get("expressionType") == _NOTE_TYPE
    ]
    return settings, notes[0] if notes else None


def write_group(channel: Channel, group: str, settings: dict[str, Any], topic: str, note: object) -> None:
    entry = {"topic": topic, "expressionType": _NOTE_TYPE, "expression": json.dumps(note), "version": 1}
    body = settings | {"groupName": group, "subscriptionDataSet": [entry]}
    channel.call(Code.CREATE_GROUP, body=json.dumps(body).encode()).ok()


def group_offsets(channel: Channel, group: str, topic: str, queues: int) -> list[int | None]:
    return get_offsets(channel, group, topic, range(queues))


def get_offset(channel: Channel, group: str, topic: str, queue: int) -> int | None:
    return get_offsets(channel, group, topic, [queue])[0]


def get_offsets(channel: Channel, group: str, topic: str, queues: Iterable[int]) -> list[int | None]:
    fields = {"consumerGroup": group, "topic": topic, "setZeroIfNotFound": "false"}
    replies = channel.call_each(Code.GET_OFFSET, [{**fields, "queueId": queue} for queue in queues])
    return [
        None if reply.status == Status.NO_OFFSET else int(reply.ok().fields["offset"]) for reply in replies
    ]


def set_offset(channel: Channel, group: str, topic: str, queue: int, offset: int) -> None:
    reply = channel.call(
        Code.SET_OFFSET, {"consumerGroup": group, "topic": topic, "queueId": queue, "commitOffset": offset}
    )
    if reply.status == Status.NO_GROUP:
        raise Refused(f"an administrator must create the RocketMQ consumer group {group!r}")
    reply.ok()


def max_offsets(cluster: Cluster, channel: Channel, topic: str, queues: int) -> list[int]:
    """Past every message that has been confirmed so far."""
    if queues:
        _wait_for_index(cluster, channel)
    replies = channel.call_each(
        Code.MAX_OFFSET, [{"topic": topic, "queueId": queue} for queue in range(queues)]
    )
    return [int(reply.ok().fields["offset"]) for reply in replies]


def pull(channel: Channel, group: str, topic: str, queue: int, offset: int, wait_ms: int = 0) -> Request:
    place = {
        "consumerGroup": group,
        "topic": topic,
        "queueId": queue,
        "queueOffset": offset,
        "maxMsgNums": BATCH,
    }
    waiting = {"sysFlag": _WITH_FILTER | (wait_ms and _MAY_WAIT), "suspendTimeoutMillis": wait_ms}
    everything = {"subscription": "*", "subVersion": 0, "expressionType": "TAG", "commitOffset": 0}
    return channel.request(Code.PULL, place | waiting | everything)


def pulled(reply: Reply) -> Reply:
    return reply if reply.status in (Status.PULL_EMPTY, Status.PULL_AGAIN, Status.PULL_MOVED) else reply.ok()


def _wait_for_index(cluster: Cluster, channel: Channel) -> None:
    """A queue's offsets lag the log, where a message is confirmed."""
    goal = None
    while table := statistics(channel):
        written, behind = int(table["commitLogMaxOffset"]), int(table["dispatchBehindBytes"])
        goal = written if goal is None else goal
        if written - behind >= goal:
            return
        cluster.pause(0.002, "RocketMQ is far behind in indexing its log")
    # Only an administrator may ask, and not just after a start. The lag is about a millisecond.
    time.sleep(0.05)


def unread(cluster: Cluster, share: Share, group: str, topic: str) -> list[range]:
    """For each queue, the offsets that the group has not passed."""
    channel, queues = cluster.channel(share.address), share.read_queues
    ends = max_offsets(cluster, channel, topic, queues)
    # Only an administrator may ask for the oldest offset, but an empty pull tells it too.
    pulls = [pull(channel, group, topic, queue, end) for queue, end in enumerate(ends)]
    oldest = [int(pulled(channel.wait(request)).fields["minOffset"]) for request in pulls]
    offsets = group_offsets(channel, group, topic, queues)
    return [
        range(max(first, offset or 0), end) for first, offset, end in zip(oldest, offsets, ends, strict=True)
    ]


def lapsed(channel: Channel, group: str, topic: str) -> range:
    """Like `unread`, for the messages whose lease ran out.

    The name server hears of their topic up to 30 s late, and a broker with ACLs refuses to pull from it.
    """
    name = names.lapsed_topic(group, topic)
    place = {"topic": name, "queueId": 0}
    if not (end := int(channel.call(Code.MAX_OFFSET, place).ok().fields["offset"])):
        return range(0)
    # Only an administrator is told the oldest. For others, the next poll skips what has been deleted.
    oldest = int(channel.call(Code.MIN_OFFSET, place).fields.get("offset", 0))
    return range(max(oldest, get_offset(channel, group, name, 0) or 0), end)


def delete(cluster: Cluster, address: Address) -> None:
    group = names.consumer_group(address)
    topics = [names.target(address)]
    if address.kind != "topic":
        topics.append(names.target(address.dead_letters))
        topics += [names.lapsed_topic(group, topic) for topic in names.sources(address)]
    for master in cluster.masters().values():
        channel = cluster.channel(master)
        for topic in topics:
            channel.call(Code.DELETE_TOPIC, {"topic": topic}).ok()
        for name in () if address.kind == "topic" else (group, names.note_group(address)):
            channel.call(Code.DELETE_GROUP, {"groupName": name, "cleanOffset": "true"}).ok()
    for topic in topics:
        cluster.ask_name_server(Code.DELETE_ROUTE, topic=topic).ok()
        cluster.forget(topic)


def settings(channel: Channel) -> dict[str, str]:
    """A master's own. Only an administrator gets any."""
    reply = channel.call(Code.SETTINGS)
    lines = reply.body.decode(errors="replace").splitlines() if reply.status == Status.OK else []
    return dict(line.split("=", 1) for line in lines if "=" in line)


def statistics(channel: Channel) -> dict[str, str]:
    """Only an administrator gets any, and a master has none just after it has started."""
    reply = channel.call(Code.STATISTICS)
    return dict(json.loads(reply.body)["table"]) if reply.status == Status.OK else {}
