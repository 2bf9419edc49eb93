"""Creating and deleting what a queue, topic or group is made of."""

from contextlib import suppress

from unimq.port import Address, ConfigError, Missing, Refused
from unimq_rocketmq import admin, names, order_keys
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.remoting import Channel, Code, Status

#: Ordered messages are handled in parallel across this many queues per master.
_QUEUES = 8
#: The group's offset for this queue of its dead letters' topic is 1 if the source is ordered, or else 0.
_ORDERED = 999


def ensure_topic(cluster: Cluster, topic: str, queues: int = _QUEUES, *, keyed: bool = False) -> list[Share]:
    """Creating overwrites, so a topic that any master has is used as it is."""
    with suppress(Missing):
        shares = cluster.route(topic, fresh=True)
        # A topic that was deleted on its master can still have a route.
        if cluster.channel(shares[0].address).call(Code.GET_TOPIC, _topic(topic)).status != Status.NO_TOPIC:
            if keyed:
                order_keys.fix(cluster, topic)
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
                if keyed:
                    order_keys.fix(cluster, topic, is_new=True)
                return shares
        cluster.pause(0.005, f"the name server has not listed the new topic {topic!r}")


def _topic(topic: str) -> dict[str, str]:
    return {"topic": topic, "lo": "false"}


def declare(cluster: Cluster, address: Address) -> None:
    routes = []
    if address.kind != "queue":
        routes.append(ensure_topic(cluster, names.shared_topic(address), keyed=True))
        for share in routes[0]:
            admin.create_group(cluster.channel(share.address), names.BROADCAST_GROUP)
    if address.kind == "topic":
        return
    routes.append(ensure_topic(cluster, names.target(address), keyed=address.ordered))
    routes.append(ensure_topic(cluster, names.target(address.dead_letters), queues=1))
    shared = {share.address: share.read_queues for share in routes[0]} if address.kind == "group" else {}
    for master in sorted({share.address for route in routes for share in route}):
        _ensure_group(cluster, cluster.channel(master), address, shared.get(master, 0))


def _ensure_group(cluster: Cluster, channel: Channel, address: Address, shared_queues: int) -> None:
    """A group starts at the oldest message unless its offsets are set, and kill -9 forgets new offsets.

    So they are also noted in the group's settings, which reach the disk at once.
    """
    group, topic = names.consumer_group(address), names.shared_topic(address)
    settings, note = admin.read_group(channel, group)
    dead = names.target(address.dead_letters)
    # Only an administrator can read the settings, so others go by the copy that it leaves in an offset.
    copy = admin.get_offset(channel, group, dead, _ORDERED)
    ordered = note["ordered"] if note else copy if settings is None else None
    if ordered is not None and ordered != address.ordered:
        raise ConfigError(f"{address} exists with ordered={bool(ordered)}. Use that, or delete it first")
    starts = note["starts"] if note else admin.max_offsets(cluster, channel, topic, shared_queues)
    # Read after the maximum, so that of two first declarers neither skips the other's messages.
    offsets = admin.group_offsets(channel, group, topic, shared_queues)
    if not note and settings is not None:
        starts = [start if offset is None else offset for start, offset in zip(starts, offsets, strict=True)]
        admin.write_group(
            channel, group, settings, names.target(address), {"ordered": address.ordered, "starts": starts}
        )
    if settings is not None:
        if copy != address.ordered:
            # This master may have the shared topic alone.
            with suppress(Missing):
                admin.set_offset(channel, group, dead, _ORDERED, int(address.ordered))
        if names.note_group(address) != group:
            admin.create_group(channel, names.note_group(address))
    for queue, (start, offset) in enumerate(zip(starts, offsets, strict=False)):
        if offset is None:
            admin.set_offset(channel, group, topic, queue, start)


def delete(cluster: Cluster, address: Address) -> None:
    group = names.consumer_group(address)
    topics = [names.target(address)]
    if address.kind != "topic":
        topics += [names.target(address.dead_letters), names.note_topic(address)]
        topics += [names.lapsed_topic(group, topic) for topic in names.sources(address)]
    for master in cluster.masters().values():
        channel = cluster.channel(master)
        for topic in topics:
            channel.call(Code.DELETE_TOPIC, {"topic": topic}).ok()
        for name in () if address.kind == "topic" else {group, names.note_group(address)}:
            channel.call(Code.DELETE_GROUP, {"groupName": name, "cleanOffset": "true"}).ok()
    for topic in topics:
        cluster.ask_name_server(Code.DELETE_ROUTE, topic=topic).ok()
        cluster.forget(topic)
        cluster.endpoint.memory.pop(("queues", topic), None)
