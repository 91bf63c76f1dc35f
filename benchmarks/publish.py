"""Writes a whole run into the docs: the page of cases, the charts, and the marked tables."""

import re
from pathlib import Path

from benchmarks import charts, report
from benchmarks.report import Row

_SWEEPS = ("length", "size", "tokens")


def publish(docs: Path, title: str, peers: str, rows: list[Row], tables: dict[str, str]) -> None:
    """In performance.md, a table lies between the comments `<!-- name -->` and `<!-- end -->`."""
    by_sweep = {name: [row for row in rows if row["group"] == name] for name in _SWEEPS}
    charts.against_length(by_sweep["length"], title, docs / "softmax-speed.png")
    charts.against_size(by_sweep["size"], title, docs / "call-size.png")
    charts.against_tokens(by_sweep["tokens"], title, docs / "attention-speed.png")
    (docs / "cases.md").write_text(
        "# Every benchmark case\n\n"
        "The benchmark writes this page; [Performance](performance.md) has the method. Times are "
        "microseconds,\nand the axis is the last unless given.\n\n"
        f"{report.table(report.CASE_HEADER, map(report.case_cells, rows))}\n"
    )
    cases = [row for row in rows if row["group"] not in _SWEEPS]
    left_out = dict.fromkeys(report.TABLES, "Not measured: a library that it needs was missing.")
    blocks = {
        **left_out,
        **tables,
        "machine": f"{title}; {peers}.",
        "summary": report.summary(cases),
        "losses": report.losses(rows),
    }
    page = docs / "performance.md"
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.S)
    page.write_text(
        marked.sub(lambda m: f"<!-- {m[1]} -->\n\n{blocks[m[1]]}\n\n<!-- end -->", page.read_text())
    )
