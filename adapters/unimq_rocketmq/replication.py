"""For doctor: whether a master has copied a message by the time that it confirms it."""

from collections.abc import Mapping
from typing import NamedTuple

from unimq.diagnostics import Finding, node_loss
from unimq_rocketmq.remoting import Channel, Code, Status

_ALL_ACK = "Set allAckInSyncStateSet=true in broker.conf"
_WAIT_FOR_REPLICAS = (
    "With a controller, set allAckInSyncStateSet=true in broker.conf. "
    "Without one, set brokerRole=SYNC_MASTER, totalReplicas=2 and inSyncReplicas=2"
)
_ADD_A_REPLICA = f"Run a replica. {_WAIT_FOR_REPLICAS}"


class Verdict(NamedTuple):
    survives: bool | None
    #: It follows the master's name.
    why: str
    remedy: str = ""


AWAY = Verdict(None, "does not answer", "Start it, and run the doctor again")


def in_sync(channel: Channel) -> int | None:
    """How many of its replicas are connected and have caught up. Only an administrator is told."""
    reply = channel.call(Code.REPLICAS)
    if reply.status != Status.OK:
        return None
    return sum(replica["inSync"] for replica in reply.json().get("haConnectionInfo", []))


def judge(settings: Mapping[str, str], in_sync: int | None, listed: int) -> Verdict:
    """`listed` is the number of its replicas that the name server knows."""
    if not (listed or in_sync):
        return Verdict(False, "has no running replica", _ADD_A_REPLICA)
    if not settings:
        return Verdict(None, "shows only an administrator whether it waits for replicas", _WAIT_FOR_REPLICAS)
    if settings.get("popConsumerKVServiceEnable") == "true":
        why = "does not copy leases, so a failover skips the messages that consumers hold"
        return Verdict(False, why, "Set popConsumerKVServiceEnable=false in broker.conf")
    if settings.get("enableDLegerCommitLog") == "true":
        if listed < 2:
            return Verdict(False, "has too few replicas left to elect another", "Run three or more brokers")
        return Verdict(True, "waits for a majority of its Raft group")
    if in_sync is None:
        return Verdict(None, "does not tell which replicas have caught up", _WAIT_FOR_REPLICAS)
    if not in_sync:
        return Verdict(False, "has no replica that has caught up", "Check its replicas and their link to it")
    awaited = int(settings.get("inSyncReplicas", 1)) - 1
    if settings.get("enableControllerMode") == "true":
        if settings.get("allAckInSyncStateSet") != "true" and awaited < in_sync:
            return Verdict(False, "confirms before every replica that could be elected has it", _ALL_ACK)
        why = f"waits for the replicas that are in sync, now {in_sync}"
        is_strict = max(int(settings.get("minInSyncReplicas", 1)) - 1, 0) or (
            awaited and settings.get("allAckInSyncStateSet") != "true"
        )
        return Verdict(
            True, why if is_strict else f"{why}, but confirms alone if none is (minInSyncReplicas=1)"
        )
    if settings.get("brokerRole") != "SYNC_MASTER" or not awaited:
        return Verdict(False, "confirms before a replica has it", _WAIT_FOR_REPLICAS)
    return Verdict(True, "waits for a replica. With no controller, its messages wait until it is back")


def finding(verdicts: Mapping[str, Verdict]) -> Finding:
    """The masters that fare worst decide."""
    worst = min((verdict.survives for verdict in verdicts.values()), key=[False, None, True].index)
    deciding = {master: verdict for master, verdict in verdicts.items() if verdict.survives is worst}
    why = "; ".join(f"{master} {verdict.why}" for master, verdict in deciding.items())
    return node_loss(worst, why, ". ".join(dict.fromkeys(verdict.remedy for verdict in deciding.values())))
