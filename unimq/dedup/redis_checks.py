"""What `unimq doctor` checks on Redis."""

from collections.abc import Callable, Iterator
from typing import Any

from unimq.diagnostics import Finding, setting, unseen
from unimq.port import Refused

_REPEATS = "so duplicates are handled again"
_NO_EVICTION = "Set maxmemory-policy noeviction, on a Redis that is not also a cache"
_APPEND_ONLY = "Set appendonly yes"
_SYNC = "Set appendfsync everysec or always"


def checks(call: Callable[..., Any]) -> Iterator[Finding]:
    known = _settings(call)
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
    if known.get("cluster_enabled") == "1":
        detail = "claims are made in batches, whose keys a cluster refuses to mix"
        yield Finding("Redis cluster-enabled", "failed", detail, "Use a Redis that is not a cluster")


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
