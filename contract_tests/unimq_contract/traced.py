"""An application under OpenTelemetry's SDK. It reads a URL, and prints its spans and metrics as JSON."""

import json
import logging
import sys

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import unimq
from unimq_contract.blocking import connecting
from unimq_contract.support import dead, listen


def story(mq, name):
    topic, follow_up = mq.topic(name), mq.queue(f"{name}-next")

    def handler(message):
        if message.id == "hopeless":
            raise unimq.Reject("confidential")
        if message.attempt == 1:
            raise ValueError("confidential")
        follow_up.publish("confidential")

    group = topic.group("g")
    inboxes = listen(group, handler, retry=unimq.Retry(delay=0.1)), listen(follow_up)
    with trace.get_tracer("application").start_as_current_span("story"):
        topic.publish("confidential", id="flaky")
    for inbox in inboxes:
        inbox.wait(1)
    # Closing waits for the mark, without which the copy would meet a live claim and wait.
    inboxes[0].consumer.close()
    listen(group, handler)
    topic.publish_many([unimq.Outgoing("confidential", id="flaky"), unimq.Outgoing("", id="hopeless")])
    dead(group)


def main():
    logging.disable()
    spans, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(tracing)
    metrics.set_meter_provider(MeterProvider([reader]))
    name, interface = sys.argv[1:]
    with connecting(interface) as connect, connect(input(), dedup="memory://traced") as mq:
        story(mq, name)
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    totals = {
        metric.name: sum(getattr(point, "count", None) or point.value for point in metric.data.data_points)
        for metric in scope.metrics
    }
    described = [
        {
            "id": span.context.span_id,
            "parent": span.parent and span.parent.span_id,
            "name": span.name,
            "kind": span.kind.name,
            "failed": not span.status.is_ok,
            "attributes": dict(span.attributes),
            "all": span.to_json(),
        }
        for span in spans.get_finished_spans()
    ]
    print(json.dumps({"spans": described, "metrics": totals}))


if __name__ == "__main__":
    main()
