"""Markdown tables and the chart, from measured rows."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.cases import GROUPS

Row = dict[str, Any]
_COLUMNS = ("prim", "oneDNN", "PyTorch", "SciPy/NumPy")
CASE_HEADER = ("op", "case", "type", "threads", *_COLUMNS, "copy", "ratio")


def ratio(row: Row, peer: str = "") -> float | None:
    """The fastest peer's time, or the named one's, over prim's."""
    times = [t for name, t in row["seconds"].items() if name != "prim" and peer in name]
    return min(times) / row["seconds"]["prim"] if times else None


def table_line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], lines: Iterable[Iterable[object]]) -> str:
    return "\n".join(map(table_line, [header, ["---"] * len(header), *lines]))


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:.{1 if seconds < 1e-4 else 0}f}"


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def case_cells(row: Row) -> list[object]:
    seconds = row["seconds"]
    times = [*map(seconds.get, _COLUMNS[:3]), seconds.get("SciPy") or seconds.get("NumPy")]
    labels = [row[key] for key in ("group", "case", "type", "threads")]
    return [*labels, *map(_microseconds, [*times, row["copy"]]), _times(ratio(row))]


def _mean(rows: Iterable[Row], peer: str = "") -> str:
    ratios = [found for row in rows if (found := ratio(row, peer))]
    return _times(statistics.geometric_mean(ratios) if ratios else None)


def summary(rows: list[Row]) -> str:
    lines = []
    for group in GROUPS:
        if own := [row for row in rows if row["group"] == group.name and ratio(row)]:
            by_type = [_mean(r for r in own if r["type"] == name) for name in ("f32", "bf16")]
            worst = _times(min(ratio(row) or 0 for row in own))
            lines.append(
                [group.name, f"{group.goal:g}x", _mean(own), *by_type, worst, _mean(own, "oneDNN")]
            )
    header = "op", "goal", "geometric mean", "f32", "bf16", "worst case", "against oneDNN alone"
    return table(header, lines)


def draw_chart(rows: list[Row], title: str, path: Path) -> None:
    """Elements per second against the axis length, from the "length" sweep on the most threads."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["group"] == "length"]
    threads = max(row["threads"] for row in rows)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, data_type in zip(figure.subplots(1, 2, sharey=True), ("f32", "bf16"), strict=True):
        own = [row for row in rows if (row["type"], row["threads"]) == (data_type, threads)]
        for colour, name in enumerate(("prim", "oneDNN", "PyTorch", "SciPy")):
            points = []
            for row in own:
                count, length = map(int, row["case"].split("x"))
                if name in row["seconds"]:
                    points.append((length, count * length / row["seconds"][name] / 1e9))
            if points:
                axes.plot(*zip(*points, strict=True), f"C{colour}.-", label=name)
        axes.set(xscale="log", xlabel="axis length", title=f"softmax, {data_type}")
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="billion elements per second", ylim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right")
    figure.suptitle(f"{title}, {threads} threads, about 2^20 elements", fontsize="medium")
    figure.savefig(path, dpi=110)
