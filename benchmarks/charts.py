"""Softmax's speed against the axis's length and the call's size, and attention's against tokens."""

import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.report import COLUMNS, Row


def _shape(row: Row) -> list[int]:
    return [int(extent) for extent in row["case"].split("x")]


def _plot(axes: Any, rows: list[Row], point: Callable[[Row, float], tuple[float, float]]) -> None:
    for colour, name in enumerate(COLUMNS):
        points = [point(row, row["seconds"][name]) for row in rows if name in row["seconds"]]
        if points:
            axes.plot(*zip(*points, strict=True), f"C{colour}.-", label=name)
    axes.grid(alpha=0.3)


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right")
    figure.suptitle(f"{title}, one thread", fontsize="medium")
    figure.savefig(path, dpi=110)


def against_length(rows: list[Row], title: str, path: Path) -> None:
    def speed(row: Row, seconds: float) -> tuple[float, float]:
        return _shape(row)[1], math.prod(_shape(row)) / seconds / 1e9

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, data_type in zip(figure.subplots(1, 2, sharey=True), ("f32", "bf16"), strict=True):
        _plot(axes, [row for row in rows if row["type"] == data_type], speed)
        axes.set(xscale="log", xlabel="axis length", title=f"softmax of 2^20 {data_type} elements")
    figure.axes[0].set(ylabel="billion elements per second", ylim=(0, None))
    _save(figure, title, path)


def against_size(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    _plot(axes, rows, lambda row, seconds: (math.prod(_shape(row)), seconds * 1e6))
    axes.set(xscale="log", yscale="log", title="f32 softmax, with prim through its function")
    axes.set(xlabel="elements", ylabel="microseconds a call")
    _save(figure, title, path)


def against_tokens(rows: list[Row], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    _plot(axes, rows, lambda row, seconds: (_shape(row)[2], row["flops"] / seconds / 1e9))
    rate = statistics.median(row["sgemm_rate"] for row in rows) / 1e9
    axes.axhline(rate, color="black", linestyle="--", label="a large sgemm")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="tokens", ylabel="GFLOP/s, of the visible scores", ylim=(0, None))
    axes.set(title="causal attention in f32, 4 heads of 64")
    _save(figure, title, path)
