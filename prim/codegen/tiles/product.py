"""What every way of multiplying shares: a product's size, where it goes, and how it is cut up."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector.control import loop
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike, muladd


class Size(NamedTuple):
    """The product has rows x columns elements. `depth` is the factors' common dimension."""

    rows: Value
    columns: Value
    depth: Value


class Store(NamedTuple):
    """The product, times a number, replaces a tile's values."""

    tile: Matrix
    scale: Value | None = None

    def put(self, row: Value, column: Value, sums: Value) -> None:
        self.tile.at(row, column).write(0, sums if self.scale is None else sums * self.scale)


class Add(NamedTuple):
    """The product is added to a tile's values, after any table of factors has rescaled those."""

    tile: Matrix
    row_factors: Pointer | None = None
    column_factors: Pointer | None = None

    def put(self, row: Value, column: Value, sums: Value) -> None:
        place = self.tile.at(row, column)
        parts = len(sums.parts)
        old = place.load(parts=parts)
        if self.row_factors:
            place.store(0, muladd(old, self.row_factors[row], sums))
        elif self.column_factors:
            place.store(0, muladd(old, self.column_factors.load(column, parts=parts), sums))
        else:
            place.store(0, old + sums)


Target = Store | Add
"""`put` takes the vectors of the product that start at a row and a column."""


def largest_steps(length: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover a length with the largest steps that fit. The body is emitted once for each size."""
    start: ValueLike = 0
    for size in sizes:
        stop = length - (length - start) % size
        for index in loop(start, stop, size):
            yield index, size
        start = stop
