"""`unimq compare`."""

import logging
import os
import platform
import signal
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import unimq
from unimq.adapter import adapters, load
from unimq.cli.output import note, printable, show
from unimq.compare import results
from unimq.compare.results import Comparison, Workload
from unimq.compare.tables import setting, tables
from unimq.compare.trial import INTERRUPTED, Trial
from unimq.dedup import open_store
from unimq.testing import start
from unimq.testing.runtime import is_in_process
from unimq.testing.target import Target

_EXTRA = "unimq[compare]"
_FULL = Workload(1024, 20_000, 500, 1, rounds=5, warm_up_rounds=2, latency_seconds=4, prefetch=256)
_QUICK = replace(_FULL, count=3000, rounds=2, latency_seconds=1)
#: For the defaults, so that large messages do not fill a broker's disk.
_MOST_BYTES_A_RUN, _MOST_BYTES_A_SECOND = 500_000_000, 50_000_000


def _workload(quick: bool, changes: dict[str, int | None]) -> Workload:
    usual = _QUICK if quick else _FULL
    size, concurrency = changes["size"] or usual.size, changes["concurrency"] or usual.concurrency
    fitted = {
        "count": min(usual.count, _MOST_BYTES_A_RUN // size),
        "rate": min(usual.rate, _MOST_BYTES_A_SECOND // size),
        "prefetch": max(usual.prefetch, 2 * concurrency),
    }
    return replace(usual, **fitted | {name: value for name, value in changes.items() if value})


def measure(
    choices: list[str], dedup_url: str, quick: bool, contract: bool, replicated: bool, **changes: int | None
) -> Comparison:
    workload = _workload(quick, changes)
    real = [name for name in sorted(adapters()) if not is_in_process(name)]
    targets = [Target.parse(choice) for choice in dict.fromkeys(choices or real)]
    if contract and any(target.prefix for target in targets):
        raise unimq.ConfigError("the contract suite takes no URL with a prefix. Add --no-contract")
    if replicated:
        _check_replicable(targets)
    store_name = f"your {dedup_url.partition(':')[0]} store" if dedup_url else "a local Redis"
    comparison = Comparison(
        1,
        datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        f"unimq {version('unimq')}, Python {platform.python_version()}, dedup in {store_name}",
        _hardware(),
        workload,
        [],
    )
    if contract:
        load("pytest_timeout", _EXTRA)
    # So that it cleans up, as after Ctrl-C. Under nohup a hang-up stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    # The outages are of its own making, and a real failure is in the report.
    logging.disable()
    # What was measured before an interruption is still reported.
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if dedup_url:
            store = open_store(dedup_url, 5)
            stack.callback(store.close)
            # A full or read-only Redis answers a ping.
            store.claim([(b"uq:probe", "compare")], 1)
        else:
            dedup_url = stack.enter_context(start("redis")).url
        for target in targets:
            trial = Trial(target, workload, dedup_url, note)
            comparison.brokers.append(trial.result)
            trial.run(contract=contract, whole_contract=not quick)
            if replicated:
                trial = Trial(target, workload, dedup_url, note, replicated=True)
                comparison.brokers.append(trial.result)
                trial.run(contract=False, whole_contract=False)
    if not comparison.brokers:
        raise KeyboardInterrupt
    return comparison


def _check_replicable(targets: list[Target]) -> None:
    for target in targets:
        if target.url:
            raise unimq.ConfigError("--replicated kills a node, so it takes brokers' names, and no URL")
        if not target.can_replicate:
            raise unimq.ConfigError(f"{target.broker} has no replicated form. Leave it out, or --replicated")


def _hardware() -> str:
    processor = load("cpuinfo:get_cpu_info", _EXTRA)().get("brand_raw", "an unknown processor")
    memory = load("psutil:virtual_memory", _EXTRA)().total / 2**30
    return (
        f"{os.cpu_count()} cores of {processor}, {memory:.0f} GiB, {platform.system()} {platform.machine()}"
    )


def check_outputs(json: Path | None, html: Path | None, svg: Path | None) -> None:
    """Before the measuring, which takes minutes."""
    # On the other commands --json takes no value. The errors below would show a password.
    if any(":/" in str(path) for path in (json, html, svg)):
        raise unimq.ConfigError("--json, --html and --svg each take a file, and one was given a URL")
    paths = [path.resolve() for path in (json, html, svg) if path]
    if len(set(paths)) < len(paths):
        raise unimq.ConfigError("give --json, --html and --svg a file each")
    for path in paths:
        if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
            raise unimq.ConfigError(f"cannot write {path}: its folder is missing, or it is read-only")
    if html or svg:
        load("unimq.compare.charts", _EXTRA)


def reopen(path: Path, html: Path | None, svg: Path | None) -> Comparison:
    if path.resolve() in [other.resolve() for other in (html, svg) if other]:
        raise unimq.ConfigError(f"that would write over the saved results in {path}")
    return results.load(path)


def report(comparison: Comparison, json: Path | None, html: Path | None, svg: Path | None) -> None:
    # The files come first, so that a closed pipe cannot cost them. Nor can a full disk cost the table.
    try:
        _write(comparison, json, html, svg)
    finally:
        _print(comparison)


def end(comparison: Comparison, *, just_measured: bool) -> None:
    if just_measured and any(broker.failure == INTERRUPTED for broker in comparison.brokers):
        raise KeyboardInterrupt
    if unsound := [broker.name for broker in comparison.brokers if not broker.sound]:
        raise unimq.Error(f"failed, lost a message or broke the contract: {', '.join(unsound)}")


def _write(comparison: Comparison, json: Path | None, html: Path | None, svg: Path | None) -> None:
    if json:
        json.write_bytes(comparison.to_json())
    if html:
        html.write_text(load("unimq.compare.page:html", _EXTRA)(comparison), "utf-8")
    if svg:
        charts = load("unimq.compare.charts", _EXTRA)
        panels = [panel for name, panel in charts.panels(comparison).items() if name != "cpu"]
        svg.write_text(charts.svg(comparison, *panels), "utf-8")


def _print(comparison: Comparison) -> None:
    console = Console(color_system=None)
    console.width = console.width if console.is_terminal else 130
    for line in setting(comparison):
        show(line)
    for title, explanation, rows in tables(comparison):
        table = Table(box=box.MARKDOWN, show_edge=False, pad_edge=False)
        for name in [title, *(broker.name for broker in comparison.brokers)]:
            table.add_column(Text(printable(name)), overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        with console.capture() as captured:
            console.print(table)
        for line in ["", *captured.get().splitlines(), *filter(None, [explanation])]:
            show(line.rstrip())
