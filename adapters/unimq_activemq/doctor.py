"""What `unimq doctor` checks on ActiveMQ. STOMP shows the version, and few of the settings."""

import re
from collections.abc import Iterator

from unimq.diagnostics import Finding, setting, unseen
from unimq.port import Refused
from unimq_activemq.connection import ActiveMQConnection


def _scheduler(connection: ActiveMQConnection) -> Finding:
    risk = "Without it, consumers that are not unimq do not get delayed messages on time"
    remedy = 'If you have such consumers, set schedulerSupport="true" on <broker>'
    try:
        if connection.destinations.has_scheduler():
            return Finding("scheduler", "ok", "on")
    except Refused:
        return unseen("scheduler", risk, remedy)
    return Finding("scheduler", "ok", f"off. {risk}. {remedy}")


def checks(connection: ActiveMQConnection) -> Iterator[Finding]:
    server = connection.session.server
    version = re.match(r"ActiveMQ/(\d+)\.(\d+)", server)
    yield setting(
        "ActiveMQ version",
        server,
        bool(version and (int(version[1]), int(version[2])) >= (5, 17)),
        "the guarantees are not tested on this server",
        "Use ActiveMQ Classic 5.17 or later",
    )
    yield setting(
        "advisories",
        "on" if (listed := connection.destinations.listed() is not None) else "off, or not for this user",
        listed,
        "a mistyped address cannot be told from an empty one",
        'Keep advisorySupport="true", and let this user read and create the topics ActiveMQ.Advisory.>',
    )
    yield _scheduler(connection)
    yield unseen(
        "enableAckCompaction",
        "While it is on, as by default, kill -9 can lose the last 5 s of confirmed messages",
        'Set enableAckCompaction="false" on <kahaDB> in activemq.xml',
    )
    yield unseen(
        "persistence",
        "Without it, a restart or a power cut loses confirmed messages",
        'Keep the defaults: persistent="true" on <broker>, and journalDiskSyncStrategy="always" on <kahaDB>',
    )
    yield unseen(
        "gcInactiveDestinations",
        "It removes an idle, empty group, which then misses messages",
        "Leave it off, as it is by default, in every <policyEntry> for unimq's queues",
    )
    yield unseen(
        "selectorAware",
        "With it, a group misses what is published while it has no consumer",
        "Leave it off, as it is by default, on the <virtualTopic>",
    )
    yield unseen(
        "storeUsage",
        "A full store blocks every publisher, and an abandoned group fills it",
        "Watch StorePercentUsage, and remove the queues of groups that nobody reads",
    )
