"""Keeps packed tiles that are costly to make, for the worker's later tasks."""

from collections.abc import Callable

from prim.codegen.compiler.native import WORD
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector.control import when
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value

MOST_SLOTS = 256


class TileCache:
    """Direct-mapped. Its tags are on the stack, so it is empty whenever a kernel starts."""

    def __init__(self, slots: Value, tile_of: Callable[[Value], Matrix]) -> None:
        self._slots = slots
        self._tile_of = tile_of
        self._addresses = Pointer.stack(WORD, MOST_SLOTS)
        self._rows = Pointer.stack(WORD, MOST_SLOTS)

    def get(
        self, number: Value, block: Matrix, rows: Value, pack: Callable[[Matrix], object]
    ) -> Matrix:
        """The tile that `pack` fills from these rows. Near `number`s never evict each other."""
        slot = number % self._slots
        tile = self._tile_of(slot)
        address = block.first.as_integer()
        with when((self._addresses[slot] != address) | (self._rows[slot] != rows)):
            self._addresses[slot] = address
            self._rows[slot] = rows
            pack(tile)
        return tile
