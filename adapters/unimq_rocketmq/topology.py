"""Creating and deleting what a queue, topic or group is made of."""

from contextlib import suppress

from unimq.port import Address, Deadline, Missing, Refused, Unavailable
from unimq_rocketmq import admin, groups, names, order_keys, terms
from unimq_rocketmq.cluster import Cluster, Share
from unimq_rocketmq.remoting import Channel, Code, Reply, Status

#: Ordered messages are handled in parallel across this many queues per master.
_QUEUES = 8
#: A replica indexes a message when it next hears from its master, which is within 5 s.
_TO_INDEX = 10


def ensure_topic(cluster: Cluster, topic: str, queues: int = _QUEUES, *, keyed: bool = False) -> list[Share]:
    """Creating overwrites, so a topic that any master has is used as it is. Absent masters get none."""

    def restore(share: Share) -> None:
        """A route outlives a topic that was deleted on its master, or that a promoted replica never got."""
        if _look_up(channel := cluster.channel(share.address), topic).status == Status.NO_TOPIC:
            _create(channel, topic, share.read_queues or queues)

    def create(master: str) -> None:
        if _look_up(channel := cluster.channel(masters[master]), topic).status != Status.OK:
            _create(channel, topic, queues)

    with suppress(Missing):
        cluster.on_each(shares := cluster.route(topic, fresh=True), restore)
        if keyed:
            order_keys.fix(cluster, topic)
        return shares
    masters = cluster.masters()
    made = cluster.on_each(masters, create)
    while True:
        with suppress(Missing):
            shares = cluster.route(topic, fresh=True)
            if made.keys() & cluster.masters(fresh=False).keys() <= {share.master for share in shares}:
                if keyed:
                    order_keys.fix(cluster, topic, is_new=True)
                return shares
        cluster.pause(0.005, f"the name server has not listed the new topic {topic!r}")


def _look_up(channel: Channel, topic: str) -> Reply:
    return channel.call(Code.GET_TOPIC, {"topic": topic, "lo": "false"})


def _create(channel: Channel, topic: str, queues: int) -> None:
    settings = {"readQueueNums": queues, "writeQueueNums": queues, "perm": 6, "order": "false"}
    fixed = {"defaultTopic": "TBW102", "topicFilterType": "SINGLE_TAG", "topicSysFlag": 0}
    reply = channel.call(Code.CREATE_TOPIC, {"topic": topic} | settings | fixed)
    if reply.status == Status.DENIED:
        raise Refused(f"an administrator must create the RocketMQ topic {topic!r}. {reply.error()}")
    reply.ok()


def declare(cluster: Cluster, address: Address) -> None:
    shared: list[Share] = []
    if address.kind != "queue":
        shared = ensure_topic(cluster, names.shared_topic(address), keyed=True)
        cluster.on_each(
            shared, lambda it: admin.create_group(cluster.channel(it.address), names.BROADCAST_GROUP)
        )
    own: list[Share] = []
    if address.kind != "topic":
        own += ensure_topic(cluster, names.target(address), keyed=address.ordered)
        own += ensure_topic(cluster, names.target(address.dead_letters), queues=1)
        groups.ensure(cluster, address, shared, own)
    cluster.on_each({it.master: it for it in shared + own}.values(), lambda it: terms.begin(cluster, it))


def delete(cluster: Cluster, address: Address) -> None:
    """On replicas too. One that kept a topic's index would not index a new topic of that name."""
    group = names.consumer_group(address)
    topics = [names.target(address)]
    if address.kind != "topic":
        topics += [names.target(address.dead_letters), names.note_topic(address)]
        topics += [names.lapsed_topic(group, topic) for topic in names.sources(address)]
    cluster.masters()
    for name, brokers in list(cluster.brokers.items()):
        if not brokers.master:
            raise Unavailable(f"{name!r} has no master")
        master, replicas = cluster.channel(brokers.master), list(cluster.replicas(name))
        for replica in replicas:
            _await_index(cluster, master, replica, topics)
        for channel in (master, *replicas):
            for topic in topics:
                channel.call(Code.DELETE_TOPIC, {"topic": topic}).ok()
            for each in () if address.kind == "topic" else {group, names.note_group(address)}:
                channel.call(Code.DELETE_GROUP, {"groupName": each, "cleanOffset": "true"}).ok()
    for topic in topics:
        cluster.name_servers.tell_all(
            Code.DELETE_ROUTE, topic=topic, clusterName=cluster.name_servers.cluster
        )
        cluster.forget(topic)
        cluster.endpoint.memory.pop(("queues", topic), None)


def _await_index(cluster: Cluster, master: Channel, replica: Channel, topics: list[str]) -> None:
    """What the replica indexed after the deletion would begin a new index."""
    patience = Deadline(_TO_INDEX)
    for topic in topics:
        found = _look_up(master, topic)
        queues = found.json()["writeQueueNums"] if found.status == Status.OK else 0
        goals = admin.indexed(master, topic, queues)
        while any(map(int.__lt__, admin.indexed(replica, topic, queues), goals)) and patience.left:
            cluster.pause(0.05, f"the replica {replica.address} is behind")
