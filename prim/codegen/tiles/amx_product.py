"""Matrix products in AMX's tile registers: up to four of sums, and two of each factor."""

import itertools

from prim.codegen.tiles.matrix import Matrix, pieces
from prim.codegen.tiles.prefetch import Prefetcher
from prim.codegen.tiles.product import Add, Size, Store, Target, largest_steps
from prim.codegen.vector import amx
from prim.codegen.vector.control import loop, when
from prim.codegen.vector.lanes import any_lane
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, minimum

_SIDE = amx.ROWS
"""A register holds a square of words."""
_SPANS = 2, 1
"""The heights and widths of the micro-kernel, in registers."""
_SUMS = (0, 1), (2, 3)
_LEFT = 4, 5
_RIGHT = 6, 7


def multiply(
    a: Matrix, b: Matrix, size: Size, target: Target, prefetcher: Prefetcher, has_few_rows: bool
) -> None:
    """Both factors need contiguous rows, and `a` room for its rows rounded up to a register's.

    Whole registers of sums go straight to the target. Any other rows pass through a buffer, so no
    row beyond the product's is touched.
    """
    assert not isinstance(target, Store) or target.scale is None, "the registers cannot scale"
    if isinstance(target, Add) and target.column_factors:
        _rescale_columns(target.tile, target.column_factors, size)
        target = Add(target.tile)
    is_direct = isinstance(target, Store) or not target.row_factors
    whole = size.rows // _SIDE if is_direct else size.rows.zeros()
    buffer = Matrix.dense(Pointer.stack(target.tile.first.vector, 2 * _SIDE**2), 2 * _SIDE)
    for square, width in largest_steps(pieces(size.columns, _SIDE), _SPANS):
        column = square * _SIDE
        b_columns = b.starting_at(0, column)
        for first, height in largest_steps(whole, _SPANS):
            row = first * _SIDE
            place = target._replace(tile=target.tile.starting_at(row, column))
            shape = height, width
            _micro_kernel(a.starting_at(row), b_columns, shape, size.depth, place, prefetcher)
        for row in loop(whole * _SIDE, size.rows, _SIDE):
            place = Store(buffer)
            _micro_kernel(a.starting_at(row), b_columns, (1, width), size.depth, place, prefetcher)
            for line in loop(0, minimum(size.rows - row, _SIDE)):
                target.put(row + line, column, buffer.at(line).load(parts=width))


def _micro_kernel(
    a: Matrix,
    b: Matrix,
    shape: tuple[int, int],
    depth: Value,
    target: Target,
    prefetcher: Prefetcher,
) -> None:
    """The first rows of a times the first columns of b. `shape` counts the registers of sums."""
    squares = list(itertools.product(*map(range, shape)))
    sums = target.tile
    for i, j in squares:
        if isinstance(target, Add):
            amx.load(_SUMS[i][j], sums.at(i * _SIDE, j * _SIDE), sums.row_step)
        else:
            amx.zero(_SUMS[i][j])
    prefetcher.begin(depth)
    for level in loop(0, depth, _SIDE):
        # Each load comes just before its first use, so it overlaps the products before it.
        for i, j in squares:
            if j == 0:
                amx.load(_LEFT[i], a.at(i * _SIDE, level), a.row_step)
            if i == 0:
                amx.load(_RIGHT[j], b.at(level, j * _SIDE), b.row_step)
            amx.add_product(_SUMS[i][j], _LEFT[i], _RIGHT[j])
            for _ in range(_SIDE // len(squares)):
                prefetcher.advance(max(shape) * amx.ROW_BYTES)
    for i, j in squares:
        amx.store(_SUMS[i][j], sums.at(i * _SIDE, j * _SIDE), sums.row_step)


def _rescale_columns(tile: Matrix, factors: Pointer, size: Size) -> None:
    """It takes a pass of its own, so columns whose factors are 1 are skipped."""
    for column in loop(0, size.columns, _SIDE):
        own = factors.load(column)
        with when(any_lane(own != 1.0)):
            for row in loop(0, size.rows):
                tile.at(row, column).store(0, tile.at(row, column).load() * own)
