"""Copies between tensors and tiles. A tile's rows hold whole vectors, and are padded with zeros."""

from collections.abc import Callable

import attrs

from prim.desc.data_type import DataType
from prim.impl.tiles.matrix import Matrix, pieces
from prim.impl.vector import lanes
from prim.impl.vector.control import loop, when
from prim.impl.vector.convert import Narrowing
from prim.impl.vector.emitter import F32, I32
from prim.impl.vector.pointer import Pointer, VectorType
from prim.impl.vector.sweep import sweep
from prim.impl.vector.value import Value, ValueLike, as_value, minimum, where

# Rows that lie a multiple of this apart share a few sets of a first-level cache, on every CPU.
_COLLIDING_STEP = 1024

RowFinder = Callable[[Value], Pointer]
"""Gives the start of a row, from its number. The rows need not be evenly spaced."""


def load_rows(source: RowFinder, tile: Matrix, rows: Value, columns: Value) -> None:
    for row in loop(0, rows):
        start = source(row)
        for column, count in sweep(start.vector, columns):
            tile.at(row).store(column, start.load(column, count))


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


def transpose(tile: Matrix, target: Matrix, rows: Value, columns: Value) -> None:
    """It moves whole squares of vectors, so both tiles need room for the rounded-up size."""
    size = tile.first.vector.lanes
    for row in loop(0, rows, size):
        for column in loop(0, columns, size):
            square = [tile.at(row + line, column).load() for line in range(size)]
            for line, vector in enumerate(lanes.transpose(square)):
                target.at(column + line, row).store(0, vector)


def read_down(block: Matrix, tile: Matrix, rows: Value, columns: Value) -> Matrix:
    """A block's transpose, in place unless its rows would push each other out of the cache."""
    own_step = as_value(block.row_step)
    collides = (own_step % _COLLIDING_STEP == 0) & (own_step != tile.row_step)
    with when(collides):
        load_rows(block.at, tile, rows, columns)
    address = where(collides, tile.first.as_integer(), block.first.as_integer())
    first = Pointer.at(address, tile.first.data_type, tile.first.vector)
    row_step = where(collides, tile.row_step, own_step)
    return Matrix(first, row_step, tile.column_step).transposed()


@attrs.frozen
class Packing:
    """How tiles hold the factors of a product: as `vector`'s type, or as bf16 numbers in pairs.

    A pair is one s32 word, and its two numbers are neighbours in the product's depth.
    """

    vector: VectorType
    in_pairs: bool

    @property
    def word(self) -> VectorType:
        """The vector of a factor's elements."""
        return self.vector.of(DataType.s32) if self.in_pairs else self.vector

    def depth(self, count: Value) -> Value:
        """The words that hold so many numbers."""
        return pieces(count, 2) if self.in_pairs else count

    def words(self, matrix: Matrix) -> Matrix:
        """A matrix with contiguous rows as a factor whose depth runs along them."""
        return matrix.cast(DataType.s32, self.word) if self.in_pairs else matrix

    def numbers(self, tile: Matrix) -> Matrix:
        """The inverse of `words`: a view through which vectors can be stored along the depth."""
        return tile.cast(DataType.bf16, self.vector) if self.in_pairs else tile

    def pack_along(self, source: RowFinder, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        """Copy rows into a tile, and give it as a factor whose depth runs along them."""
        if not self.in_pairs:
            load_rows(source, tile, rows, columns)
            return tile
        halves = VectorType(DataType.bf16, 2 * self.vector.lanes)
        for row in loop(0, rows):
            start = source(row)
            for column, count in sweep(halves, columns):
                self.numbers(tile).at(row).write(column, _bits(start, column, halves, count))
        return self.words(tile)

    def pack_down(self, source: RowFinder, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        """Copy rows into a tile, and give it as a factor whose depth runs down the columns."""
        if not self.in_pairs:
            return self.pack_along(source, tile, rows, columns)
        for row in loop(0, rows, 2):
            starts = source(row), source(minimum(row + 1, rows - 1))
            second_bits = where(row + 1 < rows, -1, 0)
            for column, count in sweep(self.vector, columns):
                first, second = (
                    _bits(start, column, self.vector, count).to(I32, signed=False)
                    for start in starts
                )
                pairs = first | (second << 16) & second_bits
                self.words(tile).at(row // 2).store(column, pairs)
        return self.words(tile)

    def store_along(self, tile: Matrix, row: Value, column: Value, values: Value) -> None:
        """Store each part in a row of its own, from `row` on, with the depth along the rows."""
        for line, part in enumerate(values.split()):
            self.numbers(tile).at(row + line, column).store(0, part, narrowing=Narrowing.MAY_FLUSH)

    def store_down(self, tile: Matrix, row: Value, column: Value, values: Value) -> None:
        """As `store_along`, with the depth down the columns. It takes pairs of whole rows."""
        if not self.in_pairs:
            self.store_along(tile, row, column, values)
            return
        parts = values.split()
        for line, (first, second) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            pairs = (first.bits + 0x8000) >> 16 | (second.bits + 0x8000) & 0xFFFF0000
            tile.at(row // 2 + line, column).store(0, pairs.view(F32))


def _bits(start: Pointer, index: Value, vector: VectorType, count: Value | None) -> Value:
    """A vector's worth of elements as they are stored, with zeros after the first `count`."""
    stored = start.read(index, vector.lanes, count)
    return stored if count is None else where(vector.first(count), stored, 0)
