"""Writes a whole run into the docs: the charts, and the marked tables."""

import re
from pathlib import Path

from benchmarks import charts, report
from benchmarks.report import Row

_SWEEPS = ("length", "size", "tokens")
_MARKED = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.S)


def publish(docs: Path, title: str, peers: str, rows: list[Row], tables: dict[str, str]) -> None:
    """In either page, a table lies between the comments `<!-- name -->` and `<!-- end -->`."""
    by_sweep = {name: [row for row in rows if row["group"] == name] for name in _SWEEPS}
    charts.against_length(by_sweep["length"], title, docs / "softmax-speed.png")
    charts.against_size(by_sweep["size"], title, docs / "call-size.png")
    charts.against_tokens(by_sweep["tokens"], title, docs / "attention-speed.png")
    cases = [row for row in rows if row["group"] not in _SWEEPS]
    left_out = dict.fromkeys(report.TABLES, "Not measured: a library that it needs was missing.")
    blocks = {
        **left_out,
        **tables,
        "machine": f"{title}; {peers}.",
        "cases": report.table(report.CASE_HEADER, map(report.case_cells, rows)),
        "summary": report.summary(cases),
        "losses": report.losses(rows),
    }
    for page in (docs / "performance.md", docs / "cases.md"):
        page.write_text(_MARKED.sub(lambda m: _marked(m[1], blocks[m[1]]), page.read_text()))


def _marked(name: str, block: str) -> str:
    return f"<!-- {name} -->\n\n{block}\n\n<!-- end -->"
