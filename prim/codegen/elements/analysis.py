"""Turns a program into what a kernel is compiled for, and the numbers that it reads at run time."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prim.codegen.programs.integers import DIVISIONS, S64, Interval, interval_of
from prim.desc.data_type import DataType
from prim.desc.ops.rowwise.indexing import is_integer
from prim.desc.ops.rowwise.program import Node, Program

_SPECIALISED_ON_SECOND = "power", "array_power", *DIVISIONS


class Varies(enum.IntFlag):
    """What a node's value changes with, within a tile."""

    NEVER = 0
    QUERY = 1
    KEY = 2
    SCORE = 4


class Facts(NamedTuple):
    varies: int
    is_diagonal: bool
    """Whether it varies with the distance from query to key, and with nothing else."""
    is_wide: bool
    """Whether it is an integer that needs 64 bits."""
    may_wrap: bool
    """Whether even those may be too few."""
    may_be_negative: bool


class Table(NamedTuple):
    name: str
    """Of the launch's value that describes it."""
    data_type: DataType
    is_large: bool
    """Whether its byte offsets need 64 bits."""
    fault: int
    """The status bit that reports an index outside it."""


class Function(NamedTuple):
    program: Program
    """Most constants have become named numbers, so that other values compile nothing."""
    facts: tuple[Facts, ...]
    tables: tuple[Table, ...]
    real: DataType
    is_mask: bool


def analyse(
    name: str,
    program: Program,
    tables: Sequence[Table],
    real: DataType,
    largest_index: int,
    *,
    is_mask: bool,
    mixes_heads: bool,
) -> tuple[Function, dict[str, float]]:
    """`name` is its numbers' prefix. With `mixes_heads`, a tile has queries of several heads."""
    leaves = {"query": Varies.QUERY, "key": Varies.KEY, "score": Varies.SCORE}
    leaves["head"] = Varies.QUERY if mixes_heads else Varies.NEVER
    facts: list[Facts] = []
    intervals: list[Interval] = []
    slopes: list[tuple[int, int] | None] = []
    for node in program.nodes:
        varies = leaves.get(node.label, 0) if node.op in ("int_index", "tensor") else 0
        for place in node.arguments:
            varies |= facts[place].varies
        slopes.append(_slopes(node, varies, slopes))
        moving = [facts[place] for place in node.arguments if facts[place].varies]
        is_diagonal = bool(moving) and all(each.is_diagonal for each in moving)
        if (slope := slopes[-1]) and slope[0] == -slope[1] != 0:
            is_diagonal = not mixes_heads  # the queries of several heads do not follow one another
        low, high = _interval(node, intervals, program, tables, largest_index)
        may_wrap = low < S64[0] or high > S64[1]
        intervals.append(S64 if may_wrap else (low, high))
        is_wide = low < -(2**31) or high >= 2**31
        facts.append(Facts(int(varies), is_diagonal, is_wide, may_wrap, intervals[-1][0] < 0))
    needs_f64 = any(node.op == "to_f64" for node in program.nodes)
    needs_f64 |= any(table.data_type is DataType.f64 for table in tables)
    lifted, numbers = _with_named_numbers(name, program)
    real = DataType.f64 if needs_f64 else real
    return Function(lifted, tuple(facts), tuple(tables), real, is_mask), numbers


def _slopes(
    node: Node, varies: int, earlier: Sequence[tuple[int, int] | None]
) -> tuple[int, int] | None:
    """How an integer rises with the query and with the key, if it does so evenly."""
    if not varies:
        return 0, 0
    if node.op == "int_index":
        return {"query": (1, 0), "key": (0, 1)}.get(node.label)
    if node.op not in ("int_add", "int_subtract"):
        return None
    left, right = (earlier[place] for place in node.arguments)
    sign = 1 if node.op == "int_add" else -1
    return left and right and (left[0] + sign * right[0], left[1] + sign * right[1])


def _interval(
    node: Node,
    earlier: Sequence[Interval],
    program: Program,
    tables: Sequence[Table],
    largest_index: int,
) -> Interval:
    if not is_integer(node):
        return 0, 0
    if node.op == "int_constant":
        return int(node.label), int(node.label)
    if node.op == "int_index":
        return 0, largest_index
    if node.op == "int_place":
        return 0, 2**31 - 1
    if node.op == "int_gather":
        limits = np.iinfo(tables[int(node.label)].data_type.numpy)
        return limits.min, limits.max
    if node.op == "int_of":
        return (0, 1) if program.nodes[node.arguments[0]].is_bool else S64
    return interval_of(node.op, [earlier[place] for place in node.arguments])


def _with_named_numbers(name: str, program: Program) -> tuple[Program, dict[str, float]]:
    """A divisor or an exponent stays, since a known one is many times faster. So does a slope."""
    kept = {node.arguments[1] for node in program.nodes if node.op in _SPECIALISED_ON_SECOND}
    kept.update(program.results[1:])
    nodes = []
    numbers = {}
    for place, node in enumerate(program.nodes):
        if node.op in ("constant", "int_constant") and place not in kept:
            label = f"{name} {place}"
            numbers[label] = int(node.label) if is_integer(node) else float.fromhex(node.label)
            node = node._replace(op=node.op.replace("constant", "number"), label=label)
        nodes.append(node)
    return program._replace(nodes=tuple(nodes)), numbers
