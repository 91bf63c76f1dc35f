"""Matrix products in vector registers. One micro-kernel computes, and loops move pointers."""

import operator
from collections.abc import Callable

from prim.codegen.tiles.matrix import Matrix, pieces
from prim.codegen.tiles.prefetch import Prefetcher
from prim.codegen.tiles.product import Size, Target, largest_steps
from prim.codegen.vector.control import Var, loop
from prim.codegen.vector.emitter import current
from prim.codegen.vector.lanes import cut, fold_each
from prim.codegen.vector.pointer import VectorType
from prim.codegen.vector.value import Value, as_value, minimum, opaque_integer
from prim.engine.tiers import TIERS

# Six wide rows of sums take three quarters of the registers, and the factors take the rest.
_WIDEST_HEIGHTS = 6, 4, 2, 1
_NARROW_HEIGHTS = 8, 4, 2, 1
FEW_HEIGHTS = 4, 3, 2, 1
_DOTS_AT_ONCE = 4

Instruction = Callable[[Value, Value, Value], Value]
"""Takes a word of each factor and some sums, and gives those with the words' products added."""


def _registers(vector: VectorType) -> int:
    """How many such vectors the tier holds."""
    tier = TIERS[current().tier]
    return tier.registers * tier.vector_bytes // (vector.lanes * vector.data_type.itemsize)


def _vector_bytes(factor: Matrix) -> int:
    """What one load takes from memory."""
    return factor.first.vector.lanes * factor.first.data_type.itemsize


def multiply(
    instruction: Instruction,
    a: Matrix,
    b: Matrix,
    size: Size,
    target: Target,
    prefetcher: Prefetcher,
    has_few_rows: bool,
) -> None:
    """Single words are read from `a`, which may have any steps, and whole vectors from `b`."""
    vector = target.tile.first.vector
    widths = [width for width in (4, 2, 1) if width <= _registers(vector) // 8]
    for first_vector, width in largest_steps(pieces(size.columns, vector.lanes), widths):
        column = first_vector * vector.lanes
        heights = _WIDEST_HEIGHTS if width == widths[0] else _NARROW_HEIGHTS
        for row, height in largest_steps(size.rows, FEW_HEIGHTS if has_few_rows else heights):
            a_rows = [a.row_apart(row + line) for line in range(height)]
            zeros = vector.full(0.0, width)
            b_columns = b.starting_at(0, column)
            sums = _micro_kernel(instruction, a_rows, b_columns, zeros, size.depth, prefetcher)
            for line, total in enumerate(sums):
                target.put(row + line, column, total)


def _micro_kernel(
    instruction: Instruction,
    a_rows: list[Matrix],
    b: Matrix,
    zeros: Value,
    depth: Value,
    prefetcher: Prefetcher,
) -> list[Value]:
    """Each row's product with as many vectors of b as `zeros` has, added up in registers."""
    width = len(zeros.parts)
    sums = [Var(zeros) for _ in a_rows]
    a_offset = Var(0)
    b_offset = Var(0)
    prefetcher.begin(depth)
    for _ in loop(0, depth):
        prefetcher.advance(width * _vector_bytes(b))
        b_row = b.moved(b_offset.value).first.load(parts=width)
        for a_row, total in zip(a_rows, sums, strict=True):
            total.value = instruction(a_row.moved(a_offset.value).first[0], b_row, total.value)
        # If LLVM saw through the offsets, it would multiply them out in each step.
        a_offset.value = opaque_integer(a_offset.value + a_rows[0].column_step)
        b_offset.value = opaque_integer(b_offset.value + b.row_step)
    return [total.value for total in sums]


def _heights_of_dots(vector: VectorType) -> list[int]:
    """A row takes a register for each of its sums, and one for itself."""
    return [height for height in FEW_HEIGHTS if (_DOTS_AT_ONCE + 1) * height < _registers(vector)]


def multiply_by_transpose(
    instruction: Instruction,
    a: Matrix,
    b: Matrix,
    size: Size,
    target: Target,
    prefetcher: Prefetcher,
) -> None:
    """a @ b.T for an `a` of few rows, with the depth across the lanes and b read only once.

    The rows of both must be contiguous, and hold whole vectors. The target gets four columns at a
    time. Past the last column, they repeat it.
    """
    vector = target.tile.first.vector
    for row, height in largest_steps(size.rows, _heights_of_dots(vector)):
        for column in loop(0, size.columns, _DOTS_AT_ONCE):
            last = as_value(size.columns - 1)
            b_rows = [b.at(minimum(column + i, last)) for i in range(_DOTS_AT_ONCE)]
            sums = [Var(vector.full(0.0, _DOTS_AT_ONCE)) for _ in range(height)]
            for level in loop(0, size.depth, vector.lanes):
                prefetcher.advance(_DOTS_AT_ONCE * _vector_bytes(b))
                b_parts = Value.join(b_row.load(level) for b_row in b_rows)
                for line, total in enumerate(sums):
                    total.value = instruction(a.at(row + line).load(level), b_parts, total.value)
            parts = [part for total in sums for part in total.value.split()]
            for line, dots in enumerate(_sum_each(parts)[:height]):
                target.put(row + line, column, dots)


def _sum_each(vectors: list[Value]) -> list[Value]:
    """The sum of each vector's lanes, four to a value."""
    lanes = vectors[0].lanes
    sums = []
    for start in range(0, len(vectors), lanes):
        # LLVM drops the work for vectors that are only repeated to make up the number.
        square = (vectors[start : start + lanes] * lanes)[:lanes]
        sums += cut(fold_each(operator.add, square), _DOTS_AT_ONCE)
    return sums
