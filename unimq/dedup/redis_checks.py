"""What `unimq doctor` checks on Redis."""

from collections.abc import Callable, Iterator
from typing import Any

from unimq.dedup.redis_client import RedisClient
from unimq.dedup.redis_nodes import Nodes
from unimq.diagnostics import Finding, clock_skew, node_loss, setting, unseen
from unimq.port import Refused

_REPEATS = "so duplicates are handled again"
_NO_EVICTION = "Set maxmemory-policy noeviction, on a Redis that is not also a cache"
_APPEND_ONLY = "Set appendonly yes"
_BY_HAND = "Something else must promote it, and move this address to it"
_SYNC = "Set appendfsync everysec or always"


def checks(nodes: Nodes) -> Iterator[Finding]:
    masters = nodes.attempt(lambda: {master: _settings(master.call) for master in nodes.masters})
    for master, known in masters.items():
        for finding in (*_memory(known), *_persistence(known), *_clock(master, known)):
            place = f" at {_place(master)}" if len(masters) > 1 else ""
            yield finding._replace(check=finding.check + place)
    yield node_loss(*_survival(nodes, masters), what="a mark")._replace(check="loss of a Redis node")


def _place(master: RedisClient) -> str:
    return str(master.endpoint).partition("://")[2]


def _survival(nodes: Nodes, masters: dict[RedisClient, dict[str, str]]) -> tuple[bool | None, str, str]:
    add_replica = "Give every master a replica on another machine, under Sentinel or in a Cluster"
    for master, known in masters.items():
        if "connected_slaves" not in known:
            return None, f"A master with no replica loses its marks with its disk, {_REPEATS}", add_replica
        if not any(name.startswith("slave") and "state=online" in about for name, about in known.items()):
            return False, f"the Redis at {_place(master)} has no replica that is in step", add_replica
    try:
        if obstacle := nodes.obstacle_to_failover():
            return False, obstacle, "Run at least three Sentinels, or three masters, on different machines"
    except Refused as error:
        return None, str(error), "Let the Sentinels' user run SENTINEL CKQUORUM"
    if not nodes.fails_over:
        return True, f"a replica has all but the last moment's. {_BY_HAND}", ""
    return True, "every master has a replica that can take over, with all but the last moment's", ""


def _clock(master: RedisClient, known: dict[str, str]) -> Iterator[Finding]:
    # From INFO, which unimq's user may run anyway.
    if "server_time_usec" in known:
        yield clock_skew("Redis", lambda: int(info(master.call("INFO", "server"))["server_time_usec"]) / 1e6)


def _memory(known: dict[str, str]) -> Iterator[Finding]:
    policy, limit = known.get("maxmemory_policy"), int(known.get("maxmemory", -1))
    if policy is None:
        yield unseen("Redis maxmemory-policy", f"Eviction forgets IDs, {_REPEATS}", _NO_EVICTION)
    else:
        value = policy if limit else f"{policy}, with no maxmemory"
        risk = f"a full Redis forgets IDs and claims, {_REPEATS}"
        yield setting(
            "Redis maxmemory-policy", value, policy == "noeviction" or not limit, risk, _NO_EVICTION
        )
    if evicted := int(known.get("evicted_keys", 0)):
        detail = f"it has evicted {evicted:,} keys, {_REPEATS}"
        yield Finding(
            "Redis evictions", "failed", detail, f"{_NO_EVICTION}. CONFIG RESETSTAT clears the count"
        )
    if limit > 0 and "used_memory" in known:
        share = int(known["used_memory"]) / limit
        risk = "a full Redis pauses consuming, or evicts"
        remedy = "Raise maxmemory, or shorten dedup_window"
        yield setting("Redis memory", f"{share:.0%} used", share < 0.8, risk, remedy)


def _persistence(known: dict[str, str]) -> Iterator[Finding]:
    risk = f"a crash forgets the IDs since the last snapshot, {_REPEATS}"
    if "appendonly" not in known:
        yield unseen("Redis appendonly", f"Without it {risk}", _APPEND_ONLY)
    else:
        yield setting(
            "Redis appendonly", known["appendonly"], known["appendonly"] == "yes", risk, _APPEND_ONLY
        )
    if known.get("appendonly") == "yes":
        risk = "a power cut can forget half a minute of IDs"
        if sync := known.get("appendfsync"):
            yield setting("Redis appendfsync", sync, sync != "no", risk, _SYNC)
        else:
            yield unseen("Redis appendfsync", f"If it is no, {risk}", _SYNC)


def info(answer: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in answer.decode(errors="replace").splitlines() if ":" in line)


def _settings(call: Callable[..., Any]) -> dict[str, str]:
    """From both INFO and CONFIG, since a hosted Redis often forbids one of them."""

    def ask(*command: str) -> Any:
        try:
            return call(*command)
        except Refused:
            return b""

    known = info(ask("INFO"))
    if "aof_enabled" in known:
        known["appendonly"] = "yes" if known["aof_enabled"] == "1" else "no"
    for name in ("maxmemory", "maxmemory-policy", "appendonly", "appendfsync"):
        if answer := ask("CONFIG", "GET", name):
            known[name.replace("-", "_")] = answer[1].decode()
    return known
