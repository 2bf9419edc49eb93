"""Consumer groups, offsets, and a master's own settings."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

from unimq.port import Refused
from unimq_rocketmq import names
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.remoting import BATCH, Channel, Code, Reply, Request, Status

_NOTE_TYPE = "unimq"
_WITH_FILTER, _MAY_WAIT = 4, 2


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
    if (reply := channel.call(Code.CREATE_GROUP, body=json.dumps(body).encode())).status == Status.DENIED:
        raise _no_group(group)
    reply.ok()


def create_group(channel: Channel, group: str) -> bool:
    """Unless it exists. False if this user may not see to that."""
    settings, _ = read_group(channel, group)
    if settings == {}:
        reply = channel.call(Code.CREATE_GROUP, body=json.dumps({"groupName": group}).encode())
        if reply.status == Status.DENIED:
            return False
        reply.ok()
    return settings is not None


def require_group(channel: Channel, group: str, topic: str) -> None:
    if not create_group(channel, group):
        # A stock broker creates a group for whoever pulls with it.
        reply = channel.wait(pull(channel, group, topic, 0, max_offset(channel, topic)))
        if reply.status == Status.NO_GROUP:
            raise _no_group(group)
        pulled(reply)


def _no_group(group: str) -> Refused:
    return Refused(f"an administrator must create the RocketMQ consumer group {group!r}")


def group_offsets(channel: Channel, group: str, topic: str, queues: int) -> list[int | None]:
    return get_offsets(channel, group, topic, range(queues))


def get_offset(channel: Channel, group: str, topic: str, queue: int) -> int | None:
    return get_offsets(channel, group, topic, [queue])[0]


def get_offsets(channel: Channel, group: str, topic: str, queues: Iterable[int]) -> list[int | None]:
    return [offset_in(channel.wait(request)) for request in ask_offsets(channel, group, topic, queues)]


def ask_offsets(channel: Channel, group: str, topic: str, queues: Iterable[int]) -> list[Request]:
    fields = {"consumerGroup": group, "topic": topic, "setZeroIfNotFound": "false"}
    return [channel.request(Code.GET_OFFSET, {**fields, "queueId": queue}) for queue in queues]


def ask_ends(channel: Channel, topic: str, queues: Iterable[int]) -> list[Request]:
    return [channel.request(Code.MAX_OFFSET, {"topic": topic, "queueId": queue}) for queue in queues]


def offset_in(reply: Reply) -> int | None:
    return None if reply.status == Status.NO_OFFSET else int(reply.ok().fields["offset"])


def set_offset(channel: Channel, group: str, topic: str, queue: int, offset: int) -> None:
    set_offsets(channel, group, topic, {queue: offset})


def set_offsets(channel: Channel, group: str, topic: str, offsets: Mapping[int, int]) -> None:
    for request in ask_to_set(channel, group, topic, offsets):
        if (reply := channel.wait(request)).status == Status.NO_GROUP:
            raise _no_group(group)
        reply.ok()


def ask_to_set(channel: Channel, group: str, topic: str, offsets: Mapping[int, int]) -> list[Request]:
    fields = {"consumerGroup": group, "topic": topic}
    return [
        channel.request(Code.SET_OFFSET, {**fields, "queueId": queue, "commitOffset": offset})
        for queue, offset in offsets.items()
    ]


def max_offset(channel: Channel, topic: str) -> int:
    """Of its first queue, as far as that is indexed."""
    return offset_in(channel.wait(*ask_ends(channel, topic, [0]))) or 0


def max_offsets(cluster: Cluster, channel: Channel, topic: str, queues: int) -> list[int]:
    """Past every message that has been confirmed so far."""
    if queues:
        _wait_for_index(cluster, channel)
    return indexed(channel, topic, queues)


def indexed(channel: Channel, topic: str, queues: int) -> list[int]:
    return [offset_in(channel.wait(request)) or 0 for request in ask_ends(channel, topic, range(queues))]


def offsets_at(channel: Channel, topic: str, queues: int, time_ms: int) -> list[int]:
    """Of the first messages that the master has stored since then."""
    requests = ask_offsets_at(channel, topic, range(queues), time_ms)
    return [offset_in(channel.wait(request)) or 0 for request in requests]


def ask_offsets_at(channel: Channel, topic: str, queues: Iterable[int], time_ms: int) -> list[Request]:
    fields = {"topic": topic, "timestamp": time_ms}
    return [channel.request(Code.OFFSET_AT, fields | {"queueId": queue}) for queue in queues]


def pull(
    channel: Channel, group: str, topic: str, queue: int, offset: int, wait_ms: int = 0, most: int = BATCH
) -> Request:
    place = {
        "consumerGroup": group,
        "topic": topic,
        "queueId": queue,
        "queueOffset": offset,
        "maxMsgNums": most,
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
    if not (end := max_offset(channel, name)):
        return range(0)
    # Only an administrator is told the oldest. For others, the next poll skips what has been deleted.
    oldest = int(channel.call(Code.MIN_OFFSET, {"topic": name, "queueId": 0}).fields.get("offset", 0))
    return range(max(oldest, get_offset(channel, group, name, 0) or 0), end)


def settings(channel: Channel) -> dict[str, str]:
    """A master's own. Only an administrator gets any."""
    return settings_in(channel.call(Code.SETTINGS))


def settings_in(reply: Reply) -> dict[str, str]:
    lines = reply.body.decode(errors="replace").splitlines() if reply.status == Status.OK else []
    return dict(line.split("=", 1) for line in lines if "=" in line)


def has_controller(channel: Channel) -> bool:
    """Only an administrator is told."""
    return channel.call(Code.EPOCHS).status == Status.OK


def clock_ms(channel: Channel) -> int | None:
    return clock_in(statistics(channel))


def clock_in(table: Mapping[str, str]) -> int | None:
    """A master's time, up to a second behind. It tells an administrator when it started, and its uptime."""
    uptime = [int(re.sub(r"\D", "", part) or 0) for part in table.get("runtime", "").split(", ")]
    if len(uptime) != 4 or "bootTimestamp" not in table:
        return None
    days, hours, minutes, seconds = uptime
    return int(table["bootTimestamp"]) + (((days * 24 + hours) * 60 + minutes) * 60 + seconds) * 1000


def statistics(channel: Channel) -> dict[str, str]:
    """Only an administrator gets any, and a master has none just after it has started."""
    return statistics_in(channel.call(Code.STATISTICS))


def statistics_in(reply: Reply) -> dict[str, str]:
    return dict(json.loads(reply.body)["table"]) if reply.status == Status.OK else {}
