"""What a broker or a dedup store has thrown away is an error and a metric."""

import json

PROGRAM = """
import itertools, json, logging, unimq
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from unimq.dedup.memory import MemoryStore
from unimq.port import Loss
from unimq.testing import eventually
from unimq_memory.connection import MemoryConnection

def counted():
    scopes = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return sorted(
        [metric.name, point.value, point.attributes.get("unimq.dead_letters", False)]
        for metric in scopes[0].metrics
        if "lost" in metric.name or "forgotten" in metric.name
        for point in metric.data.data_points
    )

logging.basicConfig(format="%(levelname)s %(message)s")
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
losses, evictions = iter([[Loss(7, "retention"), Loss(2, "a policy", dead=True)]]), iter([10])
MemoryConnection.losses = lambda _: next(losses, ())
MemoryStore.evicted = lambda _: next(evictions, 15)
with unimq.connect("memory://x", dedup="memory://x?lease=1") as mq:
    mq.queue("jobs").publish("x")
    mq.queue("jobs").consume(bool)
    eventually(lambda: len(counted()) == 3)
print(json.dumps(counted()))
"""


def test_losses_are_logged_and_counted_with_their_sizes(python):
    result = python("-c", PROGRAM)
    assert result.stderr.splitlines()[:2] == [
        "ERROR the broker lost 7 messages of queue 'jobs': retention",
        "ERROR the broker lost 2 messages of the dead letters of queue 'jobs': a policy",
    ]
    assert json.loads(result.stdout) == [
        ["unimq.dedup_keys_forgotten", 5, False],
        ["unimq.lost", 2, True],
        ["unimq.lost", 7, False],
    ]
