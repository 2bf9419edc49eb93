"""A comparison as one self-contained HTML page."""

from html import escape

from unimq.compare import charts
from unimq.compare.results import Comparison
from unimq.compare.tables import Table, setting, tables

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Brokers compared with unimq</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 58rem;
  margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 .2rem; }
p { margin: .2rem 0 .6rem; color: #555; overflow-wrap: anywhere; }
section { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; min-width: 40rem; table-layout: fixed; }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem .3rem 0; border-bottom: 1px solid #ddd;
  font-variant-numeric: tabular-nums; overflow-wrap: anywhere; }
tbody th { font-weight: normal; color: #555; }
svg { width: 100%; min-width: 36rem; height: auto; margin-top: 1rem; }
</style>
<h1>Brokers compared with unimq</h1>
"""


def html(comparison: Comparison) -> str:
    names = [broker.name for broker in comparison.brokers]
    first, *others = [_table(table, names) for table in tables(comparison)] or [""]
    drawn = [charts.svg(comparison, panel) for panel in charts.panels(comparison).values()]
    return "\n".join(
        [
            _HEAD,
            *(f"<p>{escape(line)}</p>" for line in setting(comparison)),
            *(f"<section>{part}</section>" for part in (first, *drawn, *others)),
            "</html>\n",
        ]
    )


def _table(table: Table, names: list[str]) -> str:
    head = "".join(f"<th>{escape(name)}</th>" for name in names)
    rows = "\n".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for name, *cells in table.rows
    )
    return (
        f"<h2>{escape(table.title)}</h2><p>{escape(table.note)}</p>\n"
        f"<table><thead><tr><td></td>{head}</tr></thead><tbody>\n{rows}\n</tbody></table>"
    )
