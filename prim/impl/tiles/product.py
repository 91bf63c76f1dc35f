"""Matrix products. One micro-kernel does the arithmetic, and the loops round it move pointers.

The factors' common dimension is the *depth*. If the second factor's elements are s32 words, then
both factors hold pairs of bf16 numbers that are neighbours in depth (see `packing`).
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prim.desc.data_type import DataType
from prim.engine.tiers import TIERS
from prim.impl.tiles.matrix import Matrix, pieces
from prim.impl.tiles.prefetch import Prefetcher
from prim.impl.vector import x86
from prim.impl.vector.control import Var, loop
from prim.impl.vector.emitter import current
from prim.impl.vector.lanes import cut, fold_each
from prim.impl.vector.pointer import VectorType
from prim.impl.vector.value import Value, ValueLike, as_value, minimum, muladd, opaque_integer

# Six wide rows of sums take three quarters of the registers, and the factors take the rest.
_WIDEST_HEIGHTS = 6, 4, 2, 1
_NARROW_HEIGHTS = 8, 4, 2, 1
_FEW_HEIGHTS = 4, 3, 2, 1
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


def passes_of_few_rows(rows: Value) -> Value:
    """About how often a product with so few rows reads its second factor."""
    return pieces(rows, _FEW_HEIGHTS[0])


def _sum_type(factor: Matrix) -> VectorType:
    vector = factor.first.vector
    return vector.of(DataType.f32) if vector.data_type is DataType.s32 else vector


def _vector_bytes(factor: Matrix) -> int:
    """What one load takes from memory."""
    return factor.first.vector.lanes * factor.first.data_type.itemsize


def _add_products(total: Var, x: Value, y: Value, factor: Matrix) -> None:
    is_paired = factor.first.data_type is DataType.s32
    total.value = (x86.add_pair_products if is_paired else muladd)(x, y, total.value)


def multiply(
    a: Matrix,
    b: Matrix,
    size: Size,
    finish: Finish,
    prefetcher: Prefetcher,
    has_few_rows: bool = False,
) -> None:
    """a @ b. Single elements are read from `a`, which may have any steps, and whole vectors from b.

    So the rows of `b` must be contiguous, and have room for the columns rounded up to vectors.
    """
    vector = _sum_type(b)
    widths = [width for width in (4, 2, 1) if width <= _registers(vector) // 8]
    for first_vector, width in _steps(pieces(size.columns, vector.lanes), widths):
        column = first_vector * vector.lanes
        heights = _WIDEST_HEIGHTS if width == widths[0] else _NARROW_HEIGHTS
        for row, height in _steps(size.rows, _FEW_HEIGHTS if has_few_rows else heights):
            a_rows = [a.row_apart(row + line) for line in range(height)]
            sums = _micro_kernel(a_rows, b.starting_at(0, column), width, size.depth, prefetcher)
            for line, total in enumerate(sums):
                finish(row + line, column, total)


def _micro_kernel(
    a_rows: list[Matrix], b: Matrix, width: int, depth: Value, prefetcher: Prefetcher
) -> list[Value]:
    """Each row's product with the first `width` vectors of b, added up in registers."""
    sums = [Var(_sum_type(b).full(0.0, width)) for _ in a_rows]
    a_offset = Var(0)
    b_offset = Var(0)
    prefetcher.begin(depth)
    for _ in loop(0, depth):
        prefetcher.advance(width * _vector_bytes(b))
        b_row = b.moved(b_offset.value).first.load(parts=width)
        for a_row, total in zip(a_rows, sums, strict=True):
            _add_products(total, a_row.moved(a_offset.value).first[0], b_row, b)
        # If LLVM saw through the offsets, it would multiply them out in each step.
        a_offset.value = opaque_integer(a_offset.value + a_rows[0].column_step)
        b_offset.value = opaque_integer(b_offset.value + b.row_step)
    return [total.value for total in sums]


def _heights_of_dots(vector: VectorType) -> list[int]:
    """A row takes a register for each of its sums, and one for itself."""
    return [height for height in _FEW_HEIGHTS if (_DOTS_AT_ONCE + 1) * height < _registers(vector)]


def multiply_by_transpose(
    a: Matrix, b: Matrix, size: Size, finish: Finish, prefetcher: Prefetcher
) -> None:
    """a @ b.T for an `a` of few rows, with the depth across the lanes and b read only once.

    The rows of both must be contiguous, and hold whole vectors. `finish` gets four columns at a
    time. Past the last column, they repeat it.
    """
    vector = _sum_type(a)
    for row, height in _steps(size.rows, _heights_of_dots(vector)):
        for column in loop(0, size.columns, _DOTS_AT_ONCE):
            last = as_value(size.columns - 1)
            b_rows = [b.at(minimum(column + i, last)) for i in range(_DOTS_AT_ONCE)]
            sums = [Var(vector.full(0.0, _DOTS_AT_ONCE)) for _ in range(height)]
            for level in loop(0, size.depth, vector.lanes):
                prefetcher.advance(_DOTS_AT_ONCE * _vector_bytes(b))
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
