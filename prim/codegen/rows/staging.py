"""Moves rows between memory and a tile that has one lane for each row. Nothing is converted."""

from collections.abc import Callable, Sequence

from prim.codegen.vector.control import either, loop
from prim.codegen.vector.lanes import concatenate, cut, regroup, transpose_quads
from prim.codegen.vector.pointer import Pointer, copy_elements
from prim.codegen.vector.value import Value, ValueLike, minimum


def copy_rows(memory: Pointer, stride: Value, count: Value, tile: Pointer, inward: bool) -> None:
    """Move one element of each of `count` rows, into the tile or out of it."""
    lanes = tile.vector.lanes
    with either((count == lanes) & (stride == 1)) as (then, otherwise):
        with then:
            source, target = (memory, tile) if inward else (tile, memory)
            target.write(0, source.read(0, lanes))
        with otherwise:
            rows = memory.every(stride)
            copy_elements(*((rows, tile) if inward else (tile, rows)), count)


class Transposer:
    """Moves `count` rows of `length` elements. Element j of the rows is at `tile + j * pitch`."""

    def __init__(
        self,
        memory: Pointer,
        row_stride: Value,
        step: Value,
        tile: Pointer,
        pitch: ValueLike,
        inward: bool,
    ) -> None:
        self.memory = memory
        self.row_stride = row_stride
        self.step = step
        self.tile = tile
        self.pitch = pitch
        self.inward = inward
        self.lanes = tile.vector.lanes

    def move(self, count: Value, length: Value) -> None:
        dense = (count == self.lanes) & (self.step == 1)
        packed = dense & (self.row_stride == length)
        _first_that_holds(
            [
                (dense & (length >= 4), lambda: self._quads(length)),
                (packed & (length == 2), lambda: self._packed(2)),
                (packed & (length == 3), lambda: self._packed(3)),
            ],
            lambda: self._columns(count, length),
        )

    def _columns(self, count: Value, length: Value) -> None:
        for j in loop(0, length):
            column = self.memory + j * self.step
            copy_rows(column, self.row_stride, count, self.tile + j * self.pitch, self.inward)

    def _quads(self, length: Value) -> None:
        """Four elements of each row at a time; the last four may overlap those before."""
        for unclamped in loop(0, length, 4):
            j = minimum(unclamped, length - 4)
            tile = self.tile + j * self.pitch
            rows = (self.memory + j).every(self.row_stride)
            quads = [[(rows + r).every(1) for r in range(k, self.lanes, 4)] for k in range(4)]
            if self.inward:
                loaded = [concatenate([row.read(0, 4) for row in quad]) for quad in quads]
                self._fill(tile, transpose_quads(loaded))
                continue
            for quad, vector in zip(quads, transpose_quads(self._drain(tile, 4)), strict=True):
                for row, piece in zip(quad, cut(vector, 4), strict=True):
                    row.write(0, piece)

    def _packed(self, length: int) -> None:
        """Rows that follow one another without a gap, and so fill whole vectors."""
        lanes = self.lanes
        if self.inward:
            loaded = [self.memory.read(k * lanes, lanes) for k in range(length)]
            self._fill(self.tile, regroup(loaded, lambda i: i % lanes * length + i // lanes))
            return
        columns = self._drain(self.tile, length)
        for k, vector in enumerate(regroup(columns, lambda i: i % length * lanes + i // length)):
            self.memory.write(k * lanes, vector)

    def _fill(self, tile: Pointer, columns: Sequence[Value]) -> None:
        for j, column in enumerate(columns):
            tile.write(j * self.pitch, column)

    def _drain(self, tile: Pointer, count: int) -> list[Value]:
        return [tile.read(j * self.pitch, self.lanes) for j in range(count)]


def _first_that_holds(
    cases: Sequence[tuple[Value, Callable[[], None]]], default: Callable[[], None]
) -> None:
    if not cases:
        default()
        return
    with either(cases[0][0]) as (then, otherwise):
        with then:
            cases[0][1]()
        with otherwise:
            _first_that_holds(cases[1:], default)
