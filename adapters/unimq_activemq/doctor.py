"""What `unimq doctor` checks on ActiveMQ. STOMP shows the version, and few of the settings."""

import re
from collections.abc import Iterator
from dataclasses import replace

from unimq.diagnostics import Finding, clock_skew, node_loss, setting, unseen
from unimq.port import Error, Refused, Unavailable
from unimq_activemq import probes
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


def _node_loss(connection: ActiveMQConnection) -> Finding:
    """A standby does not listen, so a client can refute that there is one, but never confirm it."""
    endpoint = connection.endpoint
    remedy = "Run a primary and a standby on one shared store, and list those two in the URL"
    others = [replace(endpoint, host=host, port=port) for host, port in endpoint.hosts]
    others = [other for other in others if str(other) != str(endpoint)]
    if not others:
        return node_loss(
            None, "The URL has one host, and STOMP does not show whether it has a standby", remedy
        )
    seconds = min(2, connection.deadline.left / 4 / len(others))
    for other in others:
        try:
            is_apart = probes.answering(other, connection.deadline, seconds) not in (
                None,
                connection.session.broker,
            )
        except Error:  # only a running broker can turn a client away
            is_apart = True
        if is_apart:
            why = (
                f"{endpoint} and {other} both take clients, so neither is the other's standby. "
                "A message stays on the one that took it, where a consumer of the other may never get it"
            )
            return node_loss(False, why, remedy)
    return node_loss(
        None,
        "One broker answers at the URL's hosts, as a primary with a standby does. "
        "A host that is down looks the same",
        "Check that the standby logs that the database is locked, and that the store outlives either machine",
    )


def _clock(connection: ActiveMQConnection) -> Finding:
    try:
        with connection.destinations.briefly() as aside:
            return clock_skew("ActiveMQ", lambda: probes.clock(aside))
    except (Refused, Unavailable):
        risk = "If it differs from this machine's, delays and times to live are off"
        return unseen("clock of ActiveMQ", risk, "Run NTP on every machine that has a server or a client")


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
    yield _node_loss(connection)
    yield _clock(connection)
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
