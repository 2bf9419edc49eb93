"""A comparison as tables of plain text, for the terminal and the page alike."""

import statistics
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from unimq.compare.results import REPLICATED, BrokerResult, Comparison

PERCENTILES = ("p50_ms", "p99_ms", "p99.9_ms")


class Table(NamedTuple):
    title: str
    note: str
    #: Each starts with its name, and has a cell for each broker.
    rows: list[list[str]]


class Spread(NamedTuple):
    median: float
    least: float
    most: float


def spread(broker: BrokerResult, work: str, figure: str) -> Spread | None:
    values = [run.figures[figure] for run in broker.runs.get(work, ()) if figure in run.figures]
    return Spread(statistics.median(values), min(values), max(values)) if values else None


def works(comparison: Comparison, figure: str | None = None) -> list[str]:
    """Those that have the figure, in the order that they were run."""
    return list(
        dict.fromkeys(
            work
            for broker in comparison.brokers
            for work in broker.runs
            if not figure or spread(broker, work, figure)
        )
    )


def setting(comparison: Comparison) -> list[str]:
    load = comparison.workload
    return [
        f"{load.count:,} messages of {load.size:,} bytes, concurrency {load.concurrency}, "
        f"prefetch {load.prefetch}. Rounds: {load.rounds}, after {load.warm_up_rounds} to warm up.",
        f"{comparison.hardware}. {comparison.software}. {comparison.measured_at}.",
        *(f"{broker.name} FAILED: {broker.failure}" for broker in comparison.brokers if broker.failure),
    ]


def tables(comparison: Comparison) -> list[Table]:
    def row(name: str, cell: Callable[..., str], *arguments: str) -> list[str]:
        cells = [(cell(broker, *arguments), broker) for broker in comparison.brokers]
        measured = any(text for text, _ in cells)
        return [name, *(text or ("failed" if b.failure else "-") for text, b in cells)] if measured else []

    rated = works(comparison, "per_second")
    jobs = dict.fromkeys(job for broker in comparison.brokers for job in broker.jobs)
    unusual = dict.fromkeys(t for b in comparison.brokers for t, o in b.contract.items() if o == "FAIL")
    every = [
        Table(
            "Brokers",
            "",
            [row("version", lambda b: b.version), row("confirms a message", lambda b: b.durability)],
        ),
        Table(
            "Messages a second",
            "The median round, then the slowest and the fastest.",
            [row(work, _with_spread, work, "per_second", ",.0f") for work in rated],
        ),
        Table(
            "Client CPU, µs a message",
            "With the share of one core. Near 100%, Python is the limit and not the broker.",
            [row(work, _cpu, work) for work in rated],
        ),
        Table(
            f"Latency at {comparison.workload.rate:,} a second, ms",
            "From each message's scheduled send time to its handler, in another process. "
            f"A round has {comparison.workload.rate * comparison.workload.latency_seconds:,.0f} messages.",
            [row(p.removesuffix("_ms"), _with_spread, "latency", p, ".2f") for p in PERCENTILES],
        ),
        Table(
            "Replication",
            "Speed is a share of the same broker's on one node. All the nodes share this machine. "
            "The pause is how long a steady stream of messages stood still after kill -9 of the leader.",
            [
                row("pause at a failover, s", _with_spread, "failover", "seconds", ".1f"),
                *(row(work, partial(_share_of_one_node, comparison), work) for work in rated),
            ],
        ),
        Table(
            "Lost / duplicated / reordered",
            "In all rounds. Bulk publish and consume share their messages. An unordered source may reorder"
            + (
                ", and so do parallel publishers and handlers."
                if comparison.workload.concurrency > 1
                else "."
            ),
            [row(work, _faults, work) for work in works(comparison)],
        ),
        Table(
            "Server",
            "Memory leaves out mapped files. Recovery ends when what was confirmed has been handled.",
            [
                row("start, s", _server, "start_s", ".1f"),
                row("memory when new, MB", _server, "idle_mb", ",.0f"),
                row("memory after, MB", _server, "loaded_mb", ",.0f"),
                row("recovery from kill -9, s", _with_spread, "recovery", "seconds", ".1f"),
            ],
        ),
        Table(
            "Behaviour",
            "The contract's result, and whether the broker, unimq or both do the job.",
            [
                *(row(job, _job, job) for job in jobs),
                row("contract tests", _totals),
                *(row(test, lambda b, test: b.contract.get(test, ""), test) for test in unusual),
            ],
        ),
    ]
    return [table._replace(rows=rows) for table in every if (rows := list(filter(None, table.rows)))]


def _with_spread(broker: BrokerResult, work: str, figure: str, form: str) -> str:
    if not (found := spread(broker, work, figure)):
        return ""
    median, least, most = (format(value, form) for value in found)
    return f"{median} ({least} to {most})" if len(broker.runs[work]) > 1 else median


def _cpu(broker: BrokerResult, work: str) -> str:
    cpu, rate = spread(broker, work, "cpu_us"), spread(broker, work, "per_second")
    return f"{cpu.median:,.0f} ({cpu.median * rate.median / 1e6:.0%})" if cpu and rate else ""


def _share_of_one_node(comparison: Comparison, broker: BrokerResult, work: str) -> str:
    single = next((each for each in comparison.brokers if each.name + REPLICATED == broker.name), None)
    alone, together = single and spread(single, work, "per_second"), spread(broker, work, "per_second")
    return f"{together.median / alone.median:.0%}" if alone and alone.median and together else ""


def _faults(broker: BrokerResult, work: str) -> str:
    counts = [(run.lost, run.duplicated, run.reordered) for run in broker.runs.get(work, ())]
    return " / ".join(f"{sum(column):,}" for column in zip(*counts, strict=True))


def _server(broker: BrokerResult, figure: str, form: str) -> str:
    return format(broker.server[figure], form) if figure in broker.server else ""


def _job(broker: BrokerResult, job: str) -> str:
    if not (found := broker.jobs.get(job)):
        return ""
    return found.outcome if found.done_by == "nobody" else f"{found.outcome}, {found.done_by}"


def _totals(broker: BrokerResult) -> str:
    return ", ".join(f"{n} {outcome}" for outcome, n in Counter(broker.contract.values()).most_common())
