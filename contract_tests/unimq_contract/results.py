"""The behaviour-by-broker table, and the file that carries it from one run to the next."""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from unimq_pytest import CONTRACT

PASS, UNSUPPORTED, NOT_RUN, FAIL = "pass", "Unsupported", "not run", "FAIL"
#: A behaviour with several cases gets the last of these that any of them has.
_RANK = [PASS, UNSUPPORTED, NOT_RUN, FAIL]


class Result(NamedTuple):
    #: The test's module, without `test_`.
    area: str
    #: The test function.
    test: str
    broker: str
    #: The test's name with its class and parameters.
    case: str
    outcome: str
    note: str = ""


def identify(item, target):
    return {
        "area": item.path.stem.removeprefix("test_"),
        "test": item.originalname,
        "broker": target.label,
        "case": f"{item.cls.__name__}.{item.name}" if item.cls else item.name,
    }


def from_reports(reports):
    """A test that began and never reported its end, as when its worker died, has failed."""
    by_case = {}
    for report in reports:
        by_case.setdefault(report.nodeid, []).append(report)
    for phases in by_case.values():
        properties = dict(pair for report in phases for pair in report.user_properties)
        passed = all(report.passed for report in phases) and any(r.when == "call" for r in phases)
        note = properties.get(UNSUPPORTED, "") if passed else ""
        outcome = FAIL if not passed else UNSUPPORTED if note else PASS
        yield Result(**properties[CONTRACT], outcome=outcome, note=note)


def load(path):
    return [Result(**entry) for entry in json.loads(Path(path).read_text("utf-8"))]


def outcomes(path):
    """For each test in the file, the worst outcome among its cases."""
    return {r.test: r.outcome for r in sorted(load(path), key=lambda r: _RANK.index(r.outcome))}


def merge_into(path, results):
    """A case's newest result replaces its older one."""
    path = Path(path)
    merged = sorted({r[:4]: r for r in [*(load(path) if path.exists() else []), *results]}.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps([result._asdict() for result in merged], indent=1) + "\n", "utf-8")
    return merged


class Table:
    def __init__(self, results):
        self.brokers = sorted({result.broker for result in results})
        ranked = sorted(results, key=lambda result: _RANK.index(result.outcome))
        self._cells = dict(sorted({result[:3]: result for result in ranked}.items()))
        #: Each different note with its number.
        self.notes = {}
        #: For each area, its rows: a behaviour, then a cell for each broker.
        self.areas = {}
        for area, test in dict.fromkeys(key[:2] for key in self._cells):
            row = [test.removeprefix("test_").replace("_", " ")]
            row += [self._cell(self._cells.get((area, test, broker))) for broker in self.brokers]
            self.areas.setdefault(area.replace("_", " "), []).append(row)

    def _cell(self, result):
        if not result:
            return "-"
        if not result.note:
            return result.outcome
        return f"{result.outcome} ({self.notes.setdefault(result.note, len(self.notes) + 1)})"

    def totals(self, broker):
        counts = Counter(result.outcome for result in self._cells.values() if result.broker == broker)
        return ", ".join(f"{counts[outcome]} {outcome}" for outcome in _RANK if counts[outcome])

    def text(self):
        # The behaviour comes last, so that a narrow terminal wraps only that.
        rows = []
        for area, behaviours in self.areas.items():
            rows += [[*self.brokers, area.upper()], *([*cells, name] for name, *cells in behaviours)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines += ["", *(f"({number}) {note}" for note, number in self.notes.items())]
        return "\n".join(lines + [f"{broker}: {self.totals(broker)}" for broker in self.brokers])


def summarize(terminal, reports, not_run, path):
    results = [*from_reports(reports), *(Result(**entry) for entry in not_run)]
    terminal.section("unimq contract")
    terminal.line(Table(merge_into(path, results) if path else results).text())
