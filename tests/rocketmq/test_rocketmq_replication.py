"""What doctor makes of a master's settings. Live masters are judged in test_rocketmq_controller.py."""

import pytest

from unimq_rocketmq.replication import AWAY, Verdict, finding, judge

STOCK = {"brokerRole": "ASYNC_MASTER", "inSyncReplicas": "1", "minInSyncReplicas": "1"}
SYNC = STOCK | {"brokerRole": "SYNC_MASTER"}
CONTROLLED = SYNC | {"enableControllerMode": "true"}


@pytest.mark.parametrize(
    ("settings", "in_sync", "survives", "remedy"),
    [
        (SYNC, 1, False, "inSyncReplicas=2"),
        (STOCK | {"inSyncReplicas": "2"}, 1, False, "SYNC_MASTER"),
        (SYNC | {"inSyncReplicas": "2"}, 1, True, ""),
        (SYNC | {"inSyncReplicas": "2"}, 0, False, "Check its replicas"),
        (CONTROLLED, 1, False, "allAckInSyncStateSet=true"),
        (CONTROLLED | {"inSyncReplicas": "2"}, 2, False, "allAckInSyncStateSet=true"),
        (CONTROLLED | {"allAckInSyncStateSet": "true"}, 2, True, ""),
        ({}, None, None, "allAckInSyncStateSet=true"),
    ],
)
def test_master_must_wait_for_any_replica_that_could_follow_it(settings, in_sync, survives, remedy):
    verdict = judge(settings, in_sync, listed=in_sync or 1)
    assert verdict.survives is survives and remedy in verdict.remedy


def test_master_that_fares_worst_decides():
    verdicts = {"a": Verdict(True, "waits"), "b": AWAY}
    assert finding(verdicts).status == "not checked"
    worst = finding(verdicts | {"c": judge(SYNC, 0, listed=0)})
    assert worst.status == "warning" and worst.detail.endswith(": c has no running replica")
