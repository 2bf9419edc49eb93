"""What `unimq doctor` checks on each master of a RocketMQ cluster."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from unimq.diagnostics import Finding, clock_skew, setting, unseen
from unimq.port import Address, Missing, Refused, Unavailable
from unimq_rocketmq import admin, chores, names, replication, retention
from unimq_rocketmq.cluster import Cluster
from unimq_rocketmq.connection import RocketMQConnection
from unimq_rocketmq.remoting import Channel, Code


class _Rule(NamedTuple):
    is_fine: Callable[[str], bool]
    risk: str
    advice: str


_RULES = {
    "fileReservedTime": _Rule(
        lambda hours: int(hours) >= 30 * 24,
        "unread messages are deleted after that many hours, and so are dead letters while no consumer runs",
        "840",
    ),
    "flushDiskType": _Rule("SYNC_FLUSH".__eq__, "a power cut can lose confirmed messages", "SYNC_FLUSH"),
    "transientStorePoolEnable": _Rule("false".__eq__, "kill -9 can lose confirmed messages", "false"),
    "timerWheelEnable": _Rule("true".__eq__, "delays and retries need the timer", "true"),
    "timerMaxDelaySec": _Rule(lambda most: int(most) >= 86_400, "a long delay is refused", "259200"),
    "maxMessageSize": _Rule(lambda size: int(size) >= 4_100_000, "a large body is refused", "4194304"),
}
_DISK_RISK = "from 85% the broker deletes old messages, read or not, and from 90% it refuses new ones"
_DISK_REMEDY = "Free some space on the broker's disk, or enlarge it"


def checks(connection: RocketMQConnection) -> Iterator[Finding]:
    cluster = connection.cluster
    cluster.masters()
    verdicts = {}
    for master, brokers in sorted(cluster.brokers.items()):
        if not brokers.master:
            yield Finding(master, "failed", "only replicas are running", "Start its master")
            continue
        try:
            channel = cluster.channel(brokers.master)
            yield from _settings(master, known := admin.settings(channel))
            yield _disk(master, channel)
            yield _clock(master, channel)
            verdicts[master] = replication.judge(known, replication.in_sync(channel), len(brokers.replicas))
        except Unavailable as error:
            remedy = "Start it, or set its brokerIP1 to an address that clients can reach"
            yield Finding(master, "failed", str(error), remedy)
    yield replication.finding(
        {name: verdicts.get(name, replication.AWAY) for name in sorted(cluster.brokers)}
    )
    yield from _losses(cluster)


def _losses(cluster: Cluster) -> list[Finding]:
    findings: list[Finding] = []
    looked_at = 0
    for topic in sorted(json.loads(cluster.name_servers.ask(Code.TOPICS).ok().body)["topicList"]):
        if (source := names.source_of(topic)) and source.name.startswith(cluster.endpoint.prefix):
            try:
                # It may have been deleted just now, or be another user's.
                with suppress(Missing, Refused):
                    for address in (source, source.dead_letters):
                        findings += _lost(cluster, address)
                    looked_at += 1
            except Unavailable as error:
                return [*findings, Finding("retention", "not checked", str(error), "Run the doctor again")]
    return findings or [Finding("retention", "ok", f"nothing is missing from {looked_at} queues and groups")]


def _lost(cluster: Cluster, address: Address) -> Iterator[Finding]:
    group, new, reported = names.consumer_group(address), 0, 0
    for topic in names.sources(address):
        for share in cluster.route(topic, fresh=True):
            channel, is_shared = cluster.channel(share.address), topic != names.target(address)
            watch = retention.Watch(channel, group, topic, share.read_queues, is_shared=is_shared)
            for each in [watch] if address.dead else [watch, watch.lapsed()]:
                gaps = chores.run(channel, each.unreported(chores.run(channel, each.gaps())))
                new += sum(map(len, gaps.values()))
                reported += chores.run(channel, each.recently_reported())
    if new or reported:
        detail = f"{new + reported} messages were lost: {retention.CAUSE}"
        # Nothing brings them back, so once a consumer has logged the error, this only reminds.
        yield Finding(f"retention of {address}", "failed" if new else "warning", detail, retention.REMEDY)


def _settings(master: str, known: dict[str, str]) -> Iterator[Finding]:
    for name, rule in _RULES.items():
        check, remedy = f"{name} on {master}", f"Set {name}={rule.advice} in broker.conf"
        if name in known:
            yield setting(check, known[name], rule.is_fine(known[name]), rule.risk, remedy)
        else:
            yield unseen(check, f"If it is wrong, {rule.risk}", remedy)


def _clock(master: str, channel: Channel) -> Finding:
    if admin.clock_ms(channel) is None:
        risk = "Delays are off by as much as the clocks differ"
        return unseen(f"clock of {master}", risk, "Run NTP on every machine that has a server or a client")
    return clock_skew(master, lambda: (admin.clock_ms(channel) or 0) / 1000, resolution=1)


def _disk(master: str, channel: Channel) -> Finding:
    check = f"disk of {master}"
    if (share := float(admin.statistics(channel).get("commitLogDiskRatio", -1))) < 0:
        return unseen(check, _DISK_RISK.capitalize(), _DISK_REMEDY)
    return setting(check, f"{share:.0%} used", share < 0.75, _DISK_RISK, _DISK_REMEDY)
