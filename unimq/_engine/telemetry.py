"""OpenTelemetry spans and metrics, by its messaging conventions. Callers skip it all unless `on` is set."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from opentelemetry import metrics, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from unimq._model.address import Address
from unimq.record import Record

Attributes = dict[str, str | int]

_W3C = TraceContextTextMapPropagator()
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
_COUNTERS = {
    "published": ("messaging.client.sent.messages", "Messages sent. Unconfirmed ones have error.type."),
    "consumed": ("messaging.client.consumed.messages", "Messages given to the application."),
    "handled": ("unimq.handled", "Messages handled with success."),
    "retried": ("unimq.retried", "Failed attempts that will be followed by another."),
    "duplicates": ("unimq.duplicates_dropped", "Copies that dedup dropped."),
    "dead_lettered": ("unimq.dead_lettered", "Messages given up on, by unimq.reason."),
    "lost": ("unimq.lost", "Messages that the broker threw away before they were settled."),
    "forgotten": ("unimq.dedup_keys_forgotten", "Keys that the dedup store has evicted."),
    "reconnects": ("unimq.reconnects", "Connections to the broker that came back after a loss."),
}
_UNITS = {"reconnects": "{reconnect}", "forgotten": "{key}"}


class Telemetry:
    def __init__(self, system: str) -> None:
        self.on = False
        self._system = system
        # Until an SDK is configured these are stand-ins, which then pass everything on to it.
        self._tracer = trace.get_tracer("unimq")
        meter = metrics.get_meter("unimq")
        self._counters = {
            event: meter.create_counter(name, _UNITS.get(event, "{message}"), about)
            for event, (name, about) in _COUNTERS.items()
        }
        self._handler_time = meter.create_histogram(
            "messaging.process.duration", "s", "Handler time.", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self.look_for_sdk()

    def look_for_sdk(self) -> None:
        """Even the API's empty spans would cost more than the rest of a message's handling."""
        providers = trace.get_tracer_provider(), metrics.get_meter_provider()
        stand_ins = (trace.__name__, metrics.__name__)
        self.on = not all(type(provider).__module__.startswith(stand_ins) for provider in providers)

    def count(self, event: str, address: Address | None = None, amount: int = 1, **details: str) -> None:
        if self.on:
            named = {f"unimq.{name}": value for name, value in details.items()}
            self._counters[event].add(amount, self._about(address) | named)

    def _about(self, address: Address | None, operation: str = "") -> Attributes:
        attributes: Attributes = {"messaging.system": self._system}
        if address:
            attributes["messaging.destination.name"] = address.name
            if address.group:
                attributes["messaging.consumer.group.name"] = address.group
            if address.dead:
                attributes["unimq.dead_letters"] = True
        if operation:
            attributes["messaging.operation.name"] = attributes["messaging.operation.type"] = operation
        return attributes

    def sending(self, address: Address, records: Sequence[Record]) -> Callable[[BaseException | None], None]:
        """Put the trace into the records' headers. Call the result with the outcome."""
        about, count = self._about(address, "send"), len(records)
        span = self._tracer.start_span(
            f"send {address.name}", kind=SpanKind.PRODUCER, attributes=about | _describe(records)
        )
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(span))
        for record in records:
            if "traceparent" not in record.headers:
                record.headers |= carrier

        def end(error: BaseException | None) -> None:
            self._counters["published"].add(count, about | _fail(span, error))
            span.end()

        return end

    @contextmanager
    def processing(self, address: Address, record: Record) -> Iterator[None]:
        about, parent = self._about(address, "process"), _W3C.extract(record.headers, Context())
        span = self._tracer.start_span(
            f"process {address.name}",
            parent,
            SpanKind.CONSUMER,
            about | _describe([record]) | {"unimq.attempt": record.attempt},
            _links([record]),
        )
        self._counters["consumed"].add(1, about)
        began = time.perf_counter()
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield
            except BaseException as error:
                about |= _fail(span, error)
                raise
            finally:
                self._handler_time.record(time.perf_counter() - began, about)

    def received(self, address: Address, records: Sequence[Record], began_ns: int) -> None:
        about = self._about(address, "receive")
        self._counters["consumed"].add(len(records), about)
        self._tracer.start_span(
            f"receive {address.name}",
            kind=SpanKind.CLIENT,
            attributes=about | _describe(records),
            links=_links(records),
            start_time=began_ns,
        ).end()


def _describe(records: Sequence[Record]) -> Attributes:
    if len(records) > 1:
        return {"messaging.batch.message_count": len(records)}
    return {"messaging.message.id": records[0].id, "messaging.message.body.size": len(records[0].body)}


def _links(records: Sequence[Record]) -> list[Link]:
    spans = [trace.get_current_span(_W3C.extract(record.headers, Context())) for record in records]
    return [Link(context) for span in spans if (context := span.get_span_context()).is_valid]


def _fail(span: trace.Span, error: BaseException | None) -> Attributes:
    """Only the type goes out: an error's text may quote the body."""
    if error is None:
        return {}
    span.set_status(StatusCode.ERROR)
    span.set_attribute("error.type", kind := type(error).__qualname__)
    return {"error.type": kind}
