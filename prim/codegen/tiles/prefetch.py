"""Fetches the next matrices into the cache while a product runs.

A core can have only a dozen lines on their way, so a burst of prefetches stalls it. Here each step
of a product's inner loop asks for a few.
"""

from prim.codegen.compiler.native import WORD
from prim.codegen.tiles.matrix import Matrix, pieces
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike, as_value, minimum, where
from prim.desc.data_type import DataType
from prim.engine.tiers import LINE_BYTES

_SECOND_LEVEL = 2
_MOST_RUNS = 128
_LONG_ROW_BYTES = 1024
"""The CPU follows such rows by itself, and fetching them early evicts the tiles in use."""


class Prefetcher:
    """Walks through memory in even steps. At first it stays on a line of its own."""

    def __init__(self) -> None:
        self._home = Pointer.stack(WORD, 1).as_integer()
        self._address = Var(self._home)
        self._step = Var(0)

    def begin(self, steps: Value) -> None:
        """Called before an inner loop of so many steps."""

    def advance(self, loaded_bytes: int) -> None:
        """Called in each step, with how much of the second factor that loads. Fetches one line."""
        Pointer.at(self._address.value, DataType.u8, WORD).prefetch(level=_SECOND_LEVEL)
        self._address.value += self._step.value


class Streaming(Prefetcher):
    """For a product that reads a matrix from memory: it fetches another at the same pace."""

    def __init__(self, matrix: Matrix, columns: Value, passes: Value) -> None:
        """The product reads its own matrix in so many `passes`. Rows with gaps are left alone."""
        super().__init__()
        is_dense = columns * matrix.first.data_type.itemsize == matrix.row_step
        self._address.value = matrix.first.as_integer()
        self._step.value = where(is_dense, pieces(as_value(LINE_BYTES), passes), 0)

    def advance(self, loaded_bytes: int) -> None:
        for _ in range(0, loaded_bytes, LINE_BYTES):
            super().advance(LINE_BYTES)


class PrefetchQueue(Prefetcher):
    """For products of tiles: it fetches the matrices that it is given, the latest first.

    An inner loop takes one run, which has one line from each row.
    """

    def __init__(self) -> None:
        super().__init__()
        self._addresses, self._steps, self._rows = (
            Pointer.stack(WORD, _MOST_RUNS) for _ in range(3)
        )
        self._runs = Var(0)
        self._rows_left = Var(0)

    def add(self, matrix: Matrix, rows: ValueLike, columns: Value) -> None:
        start = matrix.first.as_integer()
        row_bytes = columns * matrix.first.data_type.itemsize
        end = where((as_value(rows) > 0) & (row_bytes < _LONG_ROW_BYTES), start + row_bytes, 0)
        for address in loop(start & -LINE_BYTES, end, LINE_BYTES):
            run = minimum(self._runs.value, _MOST_RUNS - 1)
            self._addresses[run] = address
            self._steps[run] = matrix.row_step
            self._rows[run] = rows
            self._runs.value = run + 1

    def begin(self, steps: Value) -> None:
        with when(self._rows_left.value <= 0):
            self._address.value = self._home
            self._step.value = as_value(0)
            with when(self._runs.value > 0):
                self._runs.value -= 1
                self._address.value = self._addresses[self._runs.value]
                self._step.value = self._steps[self._runs.value]
                self._rows_left.value = self._rows[self._runs.value]
        self._rows_left.value -= steps
