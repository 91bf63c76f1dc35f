"""Copies between tensors and tiles. A tile's rows hold whole vectors, and are padded with zeros."""

from collections.abc import Callable

from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector import lanes
from prim.codegen.vector.control import loop
from prim.codegen.vector.convert import Narrowing
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, ValueLike

RowFinder = Callable[[Value], Pointer]
"""Gives the start of a row, from its number. The rows need not be evenly spaced."""


def store_rows(
    tile: Matrix,
    target: RowFinder,
    rows: Value,
    columns: Value,
    factor: Callable[[Value], ValueLike] = lambda row: 1.0,
) -> None:
    for row in loop(0, rows):
        start = target(row)
        own_factor = factor(row)
        for column, count in sweep(start.vector, columns):
            values = tile.at(row).load(column) * own_factor
            start.store(column, values, count, narrowing=Narrowing.MAY_FLUSH)


def transpose(tile: Matrix, target: Matrix, rows: ValueLike, columns: ValueLike) -> None:
    """It moves whole squares of vectors, so both tiles need room for the rounded-up size."""
    size = tile.first.vector.lanes
    for row in loop(0, rows, size):
        for column in loop(0, columns, size):
            square = [tile.at(row + line, column).load() for line in range(size)]
            for line, vector in enumerate(lanes.transpose(square)):
                target.at(column + line, row).store(0, vector)
