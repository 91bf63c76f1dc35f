"""Matrix products. One micro-kernel does the arithmetic, and the loops round it move pointers.

The factors' common dimension is the *depth*. If the second factor's elements are s32 words, then
both factors hold pairs of bf16 numbers that are neighbours in depth (see `packing`).
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prim.desc.data_type import DataType
from prim.engine.tiers import TIERS
from prim.impl.tiles.matrix import Matrix
from prim.impl.vector import x86
from prim.impl.vector.control import Var, loop
from prim.impl.vector.emitter import current
from prim.impl.vector.lanes import cut, fold_each
from prim.impl.vector.pointer import VectorType
from prim.impl.vector.value import Value, ValueLike, as_value, minimum, muladd

# Six rows of sums take three quarters of the registers, and the factors take the rest.
_HEIGHTS = 6, 4, 2, 1
FEW_ROWS = 4, 3, 2, 1
"""The heights for a product that has hardly any rows, and should take them all at once."""
_DOTS_AT_ONCE = 4

Finish = Callable[[Value, Value, Value], None]
"""Takes a row, a column, and the vectors of the product that start there."""


class Size(NamedTuple):
    """The product has rows x columns elements."""

    rows: Value
    columns: Value
    depth: Value


def _registers(vector: VectorType) -> int:
    """How many such vectors the tier holds."""
    tier = TIERS[current().tier]
    return tier.registers * tier.vector_bytes // (vector.lanes * vector.data_type.itemsize)


def _steps(length: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover a length with the largest steps that fit. The body is emitted once for each size."""
    start: ValueLike = 0
    for size in sizes:
        stop = length - (length - start) % size
        for index in loop(start, stop, size):
            yield index, size
        start = stop


def _sum_type(factor: Matrix) -> VectorType:
    vector = factor.first.vector
    return vector.of(DataType.f32) if vector.data_type is DataType.s32 else vector


def _add_products(total: Var, x: Value, y: Value, factor: Matrix) -> None:
    is_paired = factor.first.data_type is DataType.s32
    total.value = (x86.add_pair_products if is_paired else muladd)(x, y, total.value)


def multiply(
    a: Matrix, b: Matrix, size: Size, finish: Finish, heights: Sequence[int] = _HEIGHTS
) -> None:
    """a @ b. Single elements are read from `a`, which may have any steps, and whole vectors from b.

    So the rows of `b` must be contiguous, and have room for the columns rounded up to vectors.
    """
    vector = _sum_type(b)
    widths = [width for width in (4, 2, 1) if width <= _registers(vector) // 8]
    vectors = (size.columns + (vector.lanes - 1)) // vector.lanes
    for first_vector, width in _steps(vectors, widths):
        column = first_vector * vector.lanes
        for row, height in _steps(size.rows, heights):
            sums = [Var(vector.full(0.0, width)) for _ in range(height)]
            a_rows = [a.starting_at(row + line) for line in range(height)]
            for level in loop(0, size.depth):
                b_row = b.at(level, column).load(parts=width)
                for a_row, total in zip(a_rows, sums, strict=True):
                    _add_products(total, a_row.at(0, level)[0], b_row, b)
            for line, total in enumerate(sums):
                finish(row + line, column, total.value)


def multiply_by_transpose(a: Matrix, b: Matrix, size: Size, finish: Finish) -> None:
    """a @ b.T for an `a` of few rows, with the depth across the lanes and b read only once.

    The rows of both must be contiguous, and hold whole vectors. `finish` gets four columns at a
    time. Past the last column, they repeat it.
    """
    vector = _sum_type(a)
    heights = [height for height in FEW_ROWS if 5 * height < _registers(vector)]
    for row, height in _steps(size.rows, heights):
        for column in loop(0, size.columns, _DOTS_AT_ONCE):
            last = as_value(size.columns - 1)
            b_rows = [b.at(minimum(column + i, last)) for i in range(_DOTS_AT_ONCE)]
            sums = [Var(vector.full(0.0, _DOTS_AT_ONCE)) for _ in range(height)]
            for level in loop(0, size.depth, vector.lanes):
                b_parts = Value.join(b_row.load(level) for b_row in b_rows)
                for line, total in enumerate(sums):
                    _add_products(total, a.at(row + line).load(level), b_parts, a)
            parts = [part for total in sums for part in total.value.split()]
            for line, dots in enumerate(_sum_each(parts)[:height]):
                finish(row + line, column, dots)


def _sum_each(vectors: list[Value]) -> list[Value]:
    """The sum of each vector's lanes, four to a value."""
    lanes = vectors[0].lanes
    sums = []
    for start in range(0, len(vectors), lanes):
        # LLVM drops the work for vectors that are only repeated to make up the number.
        square = (vectors[start : start + lanes] * lanes)[:lanes]
        sums += cut(fold_each(operator.add, square), _DOTS_AT_ONCE)
    return sums


def add_to(tile: Matrix, factor: Callable[[Value, Value, int], Value] | None = None) -> Finish:
    """Adds the product to a tile, whose old values are first multiplied by any `factor`.

    That takes the row, the column and the number of vectors.
    """

    def finish(row: Value, column: Value, sums: Value) -> None:
        place = tile.at(row, column)
        old = place.load(parts=len(sums.parts))
        new = muladd(old, factor(row, column, len(sums.parts)), sums) if factor else old + sums
        place.store(0, new)

    return finish


def store_to(tile: Matrix, factor: ValueLike = 1.0) -> Finish:
    """Stores the product, times a number, to a tile."""
    return lambda row, column, sums: tile.at(row, column).write(0, sums * factor)
