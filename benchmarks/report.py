"""Markdown tables and the chart, from measured rows."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers import PEERS

Row = dict[str, Any]
_COLUMNS = ("prim", *PEERS)
CASE_HEADER = ("op", "case", "type", "threads", *_COLUMNS, "copy", "ratio")


class Table(NamedTuple):
    """Measurements of another kind than the cases. The module of its name has `lines()`."""

    on_one_thread: bool
    needs: tuple[str, ...] = ()


TABLES = {
    "calls": Table(on_one_thread=True),
    "relatives": Table(on_one_thread=True),
    "cliffs": Table(on_one_thread=True),
    "in_njit": Table(on_one_thread=True),
    "small_tensors": Table(on_one_thread=True, needs=("PyTorch",)),
    "sampling": Table(on_one_thread=True, needs=("PyTorch",)),
    "fixed_costs": Table(on_one_thread=False),
    "busy": Table(on_one_thread=False),
    "torch_bridge": Table(on_one_thread=False, needs=("PyTorch",)),
    "scale": Table(on_one_thread=False),
}


def fastest_peer(row: Row) -> str | None:
    return min(row["seconds"].keys() - {"prim"}, key=row["seconds"].get, default=None)


def ratio(row: Row) -> float | None:
    """The fastest peer's time over prim's."""
    peer = fastest_peer(row)
    return row["seconds"][peer] / row["seconds"]["prim"] if peer else None


def table_line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], lines: Iterable[Iterable[object]]) -> str:
    return "\n".join(map(table_line, [header, ["---"] * len(header), *lines]))


def microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:.{1 if seconds < 1e-4 else 0}f}"


def _times(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def case_cells(row: Row) -> list[object]:
    labels = [row[key] for key in ("group", "case", "type", "threads")]
    times = [*map(row["seconds"].get, _COLUMNS), row["copy"]]
    return [*labels, *map(microseconds, times), _times(ratio(row))]


def _mean(rows: Iterable[Row]) -> str:
    ratios = [found for row in rows if (found := ratio(row))]
    return _times(statistics.geometric_mean(ratios) if ratios else None)


def summary(rows: list[Row]) -> str:
    lines = []
    for group in dict.fromkeys(row["group"] for row in rows if ratio(row)):
        own = [row for row in rows if row["group"] == group and ratio(row)]
        by_type = [_mean(row for row in own if row["type"] == name) for name in ("f32", "bf16")]
        worst = _times(min(ratio(row) or 0 for row in own))
        lines.append([group, _mean(own), *by_type, worst, statistics.mode(map(fastest_peer, own))])
    return table(("op", "geometric mean", "f32", "bf16", "worst case", "most often next"), lines)


def draw_chart(rows: list[Row], title: str, path: Path) -> None:
    """Elements per second against the axis length, from the "length" sweep on the most threads."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if row["group"] == "length"]
    threads = max(row["threads"] for row in rows)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, data_type in zip(figure.subplots(1, 2, sharey=True), ("f32", "bf16"), strict=True):
        own = [row for row in rows if (row["type"], row["threads"]) == (data_type, threads)]
        for colour, name in enumerate(_COLUMNS):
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
    figure.suptitle(f"{title}, threads: {threads}, about 2^20 elements", fontsize="medium")
    figure.savefig(path, dpi=110)
