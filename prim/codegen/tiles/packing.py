"""How tiles hold the factors of a product.

The factors' common dimension is the *depth*. It runs *along* the rows of the first factor, and
*down* the columns of the second.
"""

from prim.codegen.tiles.copies import RowFinder, transpose
from prim.codegen.tiles.matrix import Matrix, pieces, rounded_up
from prim.codegen.vector import amx
from prim.codegen.vector.control import loop, when
from prim.codegen.vector.convert import Narrowing
from prim.codegen.vector.emitter import F32, I32
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, ValueLike, as_value, minimum, where
from prim.desc.data_type import DataType
from prim.engine.tiers import COLLIDING_STRIDE


class Packing:
    """Each number is a word of its own, in the arithmetic type."""

    has_one_layout = True
    """Whether a tile can serve with its depth either way."""

    def depth(self, count: Value) -> Value:
        """The words that a product reads for so many numbers."""
        return count

    def words(self, matrix: Matrix) -> Matrix:
        """A matrix with contiguous rows, as a factor."""
        return matrix

    def numbers(self, tile: Matrix) -> Matrix:
        """A view of a factor's numbers, if its depth runs along the rows."""
        return tile

    def as_first_factor(self, block: Matrix, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        """A block of a tensor, with the depth along its rows: in place, or else in the tile."""
        if block.first.data_type is tile.first.data_type and block.has_contiguous_rows:
            return block
        return self.pack_along(block.at, tile, rows, columns)

    def transposed(self, block: Matrix, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        """As `as_first_factor`, for the block's transpose."""
        block = self.as_first_factor(block, tile, rows, columns)
        step = as_value(block.row_step)
        collides = (step % COLLIDING_STRIDE == 0) & (step != tile.row_step)
        return self._packed_if(collides, block, tile, rows, columns).transposed()

    def pack_along(self, source: RowFinder, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        """Copy rows into a tile, and give it as a factor whose depth runs along them."""
        for row in loop(0, rows):
            start = source(row)
            for column, count in sweep(start.vector, columns):
                tile.at(row).store(column, start.load(column, count))
        return tile

    def pack_down(self, source: RowFinder, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        """Copy rows into a tile, and give it as a factor whose depth runs down the columns."""
        return self.pack_along(source, tile, rows, columns)

    def store_along(self, tile: Matrix, row: Value, column: Value, values: Value) -> None:
        """Store each part in a row of its own, from `row` on, with the depth along the rows."""
        for line, part in enumerate(values.split()):
            self.numbers(tile).at(row + line, column).store(0, part, narrowing=Narrowing.MAY_FLUSH)

    def store_down(self, tile: Matrix, row: Value, column: Value, values: Value) -> None:
        """As `store_along`, with the depth down the columns. It takes an even number of rows."""
        self.store_along(tile, row, column, values)

    def pad_along(self, tile: Matrix, rows: ValueLike, columns: Value) -> None:
        """Zero the depth that a product reads beyond what `store_along` has filled."""

    def pad_down(self, tile: Matrix, rows: Value, columns: Value) -> None:
        """As `pad_along`, after `store_down`."""

    def _packed_if(
        self, condition: Value, block: Matrix, tile: Matrix, rows: Value, columns: Value
    ) -> Matrix:
        """The block as a factor: in the tile if the condition holds, and else in place."""
        with when(condition):
            packed = self.pack_along(block.at, tile, rows, columns)
        address = where(condition, tile.first.as_integer(), block.first.as_integer())
        first = Pointer.at(address, packed.first.data_type, packed.first.vector)
        return Matrix(first, where(condition, tile.row_step, block.row_step), packed.column_step)


class PairPacking(Packing):
    """An s32 word holds two bf16 numbers that are neighbours in depth."""

    has_one_layout = False
    depth_step = 2
    """A product reads a multiple of so many numbers in depth."""
    row_step = 1
    """And of so many rows of the first factor."""

    def depth(self, count: Value) -> Value:
        return rounded_up(count, self.depth_step) // 2

    def words(self, matrix: Matrix) -> Matrix:
        return matrix.cast(DataType.s32, matrix.first.vector.of(DataType.s32))

    def numbers(self, tile: Matrix) -> Matrix:
        return tile.cast(DataType.bf16, tile.first.vector.of(DataType.f32))

    def as_first_factor(self, block: Matrix, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        if not block.has_contiguous_rows:
            return self.pack_along(block.at, tile, rows, columns)
        would_overrun = (rows % self.row_step != 0) | (columns % self.depth_step != 0)
        return self._packed_if(would_overrun, block, tile, rows, columns)

    def transposed(self, block: Matrix, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        return self.pack_down(block.at, tile, rows, columns).transposed()

    def pack_along(self, source: RowFinder, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        halves = VectorType(DataType.bf16, 2 * tile.first.vector.lanes)
        for row in loop(0, rows):
            start = source(row)
            for column, count in sweep(halves, columns):
                self.numbers(tile).at(row).write(column, _bits(start, column, halves, count))
        return self.words(tile)

    def pack_down(self, source: RowFinder, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        vector = tile.first.vector
        for row in loop(0, rows, 2):
            starts = source(row), source(minimum(row + 1, rows - 1))
            second_bits = where(row + 1 < rows, -1, 0)
            for column, count in sweep(vector, columns):
                first, second = (
                    _bits(start, column, vector, count).to(I32, signed=False) for start in starts
                )
                pairs = first | (second << 16) & second_bits
                self.words(tile).at(row // 2).store(column, pairs)
        self.pad_down(tile, rows, columns)
        return self.words(tile)

    def store_down(self, tile: Matrix, row: Value, column: Value, values: Value) -> None:
        parts = values.split()
        for line, (first, second) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            pairs = (first.bits + 0x8000) >> 16 | (second.bits + 0x8000) & 0xFFFF0000
            tile.at(row // 2 + line, column).store(0, pairs.view(F32))


class AmxPacking(PairPacking):
    """Pairs, in whole tile registers. The padding must be zeros: 0 times a stale NaN is NaN."""

    depth_step = amx.ROW_BYTES // 2
    row_step = amx.ROWS

    def transposed(self, block: Matrix, tile: Matrix, rows: Value, columns: Value) -> Matrix:
        """A register loads only contiguous rows, so the words really move."""
        words = self.words(tile)
        square = Matrix.dense(Pointer.stack(words.first.vector, amx.ROWS**2), amx.ROWS)
        for row in loop(0, rows, self.depth_step):
            for column in loop(0, columns, amx.ROWS):
                self.pack_down(
                    block.starting_at(row, column).at,
                    square,
                    minimum(rows - row, self.depth_step),
                    minimum(columns - column, amx.ROWS),
                )
                transpose(square, words.starting_at(column, row // 2), amx.ROWS, amx.ROWS)
        return words

    def pad_along(self, tile: Matrix, rows: ValueLike, columns: Value) -> None:
        filled = rounded_up(columns, tile.first.vector.lanes)
        padding = self.numbers(tile).starting_at(0, filled)
        with when(filled % self.depth_step != 0):
            padding.fill(0.0, rows, tile.first.vector.lanes)

    def pad_down(self, tile: Matrix, rows: Value, columns: Value) -> None:
        filled = pieces(rows, 2)
        self.words(tile).starting_at(filled).fill(0, self.depth(rows) - filled, columns)


def _bits(start: Pointer, index: Value, vector: VectorType, count: Value | None) -> Value:
    """A vector's worth of elements as they are stored, with zeros after the first `count`."""
    stored = start.read(index, vector.lanes, count)
    return stored if count is None else where(vector.first(count), stored, 0)
