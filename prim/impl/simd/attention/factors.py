"""Queries, keys and values as the factors of products."""

from prim.codegen.compiler.native import WORD
from prim.codegen.tiles.copies import transpose
from prim.codegen.tiles.matrix import Matrix, pieces
from prim.codegen.tiles.tensor import COLUMNS
from prim.codegen.vector.control import when
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value
from prim.impl.simd.attention.call import BLOCK, Call
from prim.impl.simd.attention.queries import Keys, Queries

MOST_TRANSPOSES = 256
"""How many transposed blocks a worker can keep."""


def as_columns(call: Call, rows: Matrix, queries: Queries, size: Value) -> Matrix:
    """A new tile with the queries across the lanes, from one that `pack_along` has filled."""
    columns = call.packing.words(call.new_tile())
    transpose(rows, columns, queries.count, call.packing.depth(size))
    return columns


class KeyFactors:
    """Blocks of one head of "key" or "value", as first factors."""

    def __init__(self, call: Call, queries: Queries, name: str, tile: Matrix) -> None:
        """A factor that cannot be read in place is copied to `tile`."""
        self._call = call
        self._head = queries.kv_head
        self.matrix = queries.matrix_of(name)
        self._size = call.tensors[name].extent(COLUMNS)
        self._tile = tile

    def rows(self, keys: Keys) -> Matrix:
        """For a product that sums over the head size."""
        block = self.matrix.starting_at(keys.start)
        return self._call.packing.as_first_factor(block, self._tile, keys.count, self._size)

    def columns(self, keys: Keys, rows: Matrix | None = None) -> Matrix:
        """For a product that sums over the keys. Their `rows`, if at hand, are quicker to read."""
        call, packing = self._call, self._call.packing
        block = self.matrix.starting_at(keys.start)
        source = block if rows is None else packing.numbers(rows)
        if not call.multiplier.uses_tile_registers:
            return packing.transposed(source, self._tile, keys.count, self._size)
        # These cost much to make, so a direct-mapped cache keeps them for the worker's later tasks.
        # Its tags are on the stack, so it is empty whenever a kernel starts.
        number = self._head * pieces(call.keys, BLOCK) + keys.block
        slots = call.frame.integer("transposes")
        addresses, counts = (Pointer.stack(WORD, MOST_TRANSPOSES) for _ in range(2))
        slot = number % slots
        first = call.scratch("transposes", call.frame.worker * slots + slot)
        tile = packing.words(Matrix.dense(first, BLOCK // 2))
        address = block.first.as_integer()
        with when((addresses[slot] != address) | (counts[slot] != keys.count)):
            addresses[slot] = address
            counts[slot] = keys.count
            packing.transposed(source, tile, keys.count, self._size)
        return tile
