"""Markdown tables from measured rows."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from benchmarks.peers import PEERS

Row = dict[str, Any]
COLUMNS = ("prim", *PEERS)
CASE_HEADER = ("op", "case", "type", "threads", *COLUMNS, "copy", "ratio")


class Table(NamedTuple):
    """Measurements of another kind than the cases. The module of its name has `lines()`.

    `--publish` writes it where the docs have the comment `<!-- its name -->`.
    """

    on_one_thread: bool
    needs: tuple[str, ...] = ()
    """The peers without which it is left out."""
    is_headline: bool = False


TABLES = {
    "calls": Table(on_one_thread=True),
    "new_shapes": Table(on_one_thread=True, needs=("PyTorch",)),
    "relatives": Table(on_one_thread=True),
    "cliffs": Table(on_one_thread=True),
    "in_njit": Table(on_one_thread=True),
    "small_tensors": Table(on_one_thread=True, needs=("PyTorch",)),
    "plugins": Table(on_one_thread=True, needs=("PyTorch",)),
    "sampling": Table(on_one_thread=True, needs=("PyTorch",), is_headline=True),
    "fixed_costs": Table(on_one_thread=False),
    "busy": Table(on_one_thread=False),
    "torch_bridge": Table(on_one_thread=False, needs=("PyTorch",)),
    "row_functions": Table(on_one_thread=False, needs=("PyTorch",)),
    "attention_tasks": Table(on_one_thread=False, needs=("PyTorch",)),
    "ragged": Table(on_one_thread=False, needs=("PyTorch",)),
    "score_functions": Table(on_one_thread=False, needs=("PyTorch",)),
    "whole_programs": Table(on_one_thread=False, needs=("PyTorch",)),
    "tasks": Table(on_one_thread=False, needs=("PyTorch",)),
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
    times = [*map(row["seconds"].get, COLUMNS), row["copy"]]
    return [*labels, *map(microseconds, times), _times(ratio(row))]


def _mean(rows: Iterable[Row]) -> str:
    ratios = [found for row in rows if (found := ratio(row))]
    return _times(statistics.geometric_mean(ratios) if ratios else None)


def summary(rows: list[Row]) -> str:
    lines = []
    compared = [row for row in rows if ratio(row)]
    for group, threads in dict.fromkeys((row["group"], row["threads"]) for row in compared):
        own = [row for row in compared if (row["group"], row["threads"]) == (group, threads)]
        by_type = [_mean(row for row in own if row["type"] == name) for name in ("f32", "bf16")]
        worst = _times(min(ratio(row) or 0 for row in own))
        runner_up = statistics.mode(map(fastest_peer, own))
        lines.append([group, threads, _mean(own), *by_type, worst, runner_up])
    header = "op", "threads", "geometric mean", "f32", "bf16", "worst case", "usual fastest peer"
    return table(header, lines)


def losses(rows: list[Row]) -> str:
    """The cases in which a peer is faster by more than the noise."""
    lost = [row for row in rows if (ratio(row) or 1) < 0.9]
    labels = "group", "case", "type", "threads"
    lines = [[*map(row.get, labels), _times(ratio(row)), fastest_peer(row)] for row in lost]
    return table(("op", "case", "type", "threads", "ratio", "against"), lines)
