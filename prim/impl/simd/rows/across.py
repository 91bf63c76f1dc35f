"""Vectors run across rows: short rows, a strided axis, or a blocked one."""

from collections.abc import Callable, Iterator, Sequence

from prim.impl.jit.frame import Frame
from prim.impl.simd.geometry import SEGMENT_STRIDE
from prim.impl.simd.row_plan import RowLayout
from prim.impl.simd.rows.base import SUM, Reduction, Rows, Step, Tensor, Total
from prim.impl.simd.rows.records import scratch_area
from prim.impl.simd.rows.staging import Transposer
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Operand, Value, maximum, minimum, where

_BLOCK = 12  # so many additions in a row cannot lose a millionth of an f32 sum


class Across(Rows):
    """A group is a strip of `width` vectors of neighbouring rows."""

    def __init__(self, frame: Frame, layout: RowLayout) -> None:
        super().__init__(frame, layout)
        self.pitch = layout.width * self.lanes
        self.direct = [tensor for tensor in self.tensors.values() if tensor.access == "unit"]
        self.rereads_are_slow = bool(self.direct)
        self.tiles: dict[str, Pointer] = {}
        free = scratch_area(frame, frame.worker, self.vector)
        for name, tensor in self.tensors.items():
            if tensor.access == "staged" and tensor.role in ("in", "out"):
                self.tiles[name] = free.cast(tensor.data_type)
                free += self.length * (self.pitch * tensor.data_type.itemsize)
        self.kept = free.cast(layout.real)

    def __iter__(self) -> Iterator[Rows]:
        rows = self.frame.integer("rows")
        per_plane = (rows + self.pitch - 1) // self.pitch
        last_start = (per_plane - 1) * self.pitch
        if self.direct:
            # The last vector overlaps the one before it. Both must be in the same strip, or
            # an in-place run would read what the previous strip wrote.
            last_start = minimum(last_start, (rows - self.lanes) & -self.lanes)
        for strip in self._groups(self.frame.first, self.frame.last, per_plane):
            self.start = minimum(strip * self.pitch, last_start)
            following = minimum((strip + 1) * self.pitch, last_start)
            self.stop = where(strip == per_plane - 1, rows, following)
            self._stage("in")
            yield self
            self._stage("out")

    def _span(self, part: Operand) -> tuple[Value, Value]:
        start = self.start + part * self.lanes
        if self.direct:
            start = minimum(start, self.stop - self.lanes)
            return start, start.like(self.lanes)
        return start, maximum(minimum(self.stop - start, self.lanes), 0)

    def _stage(self, role: str) -> None:
        for name, tile in self.tiles.items():
            tensor = self.tensors[name]
            if tensor.role != role:
                continue
            segment, passed = self.frame.integer("segment"), Var(0)
            for j in loop(0, self.length, segment):
                for part, start, count in self._parts():
                    Transposer(
                        tensor.row(start) + passed.value,
                        tensor.row_stride,
                        tensor.step,
                        tile + (j * self.pitch + part * self.lanes),
                        self.pitch,
                        inward=role == "in",
                    ).move(count, minimum(segment, self.length - j))
                passed.value += tensor.record[SEGMENT_STRIDE]

    def _element(self, tensor: Tensor, row: Value, lane: Value, index: Value) -> Pointer:
        if tensor.name in self.tiles:
            return self.tiles[tensor.name] + (index * self.pitch + lane)
        return super()._element(tensor, row, lane, index)

    def _reduce(
        self,
        reduction: Reduction,
        body: Callable[[Step], Sequence[Value]],
        count: int,
        prefetch: bool,
    ) -> list[Value]:
        identity = self.vector.full(reduction.identity, self.layout.width)
        partials = [Var(identity) for _ in range(count)]

        def accumulate(start: Operand, stop: Value) -> None:
            for j in loop(start, stop):
                at = _AcrossStep(self, j)
                if prefetch:
                    at.prefetch()
                for partial, term in zip(partials, body(at), strict=True):
                    partial.value = reduction.combine(term, partial.value)
                at.flush()

        if reduction is not SUM:
            accumulate(0, self.length)
            return [partial.value for partial in partials]
        totals = [Total(reduction, identity) for _ in partials]
        for start in loop(0, self.length, _BLOCK):
            accumulate(start, minimum(start + _BLOCK, self.length))
            with when(self.length > _BLOCK):
                for total, partial in zip(totals, partials, strict=True):
                    total.add(partial.value)
                    partial.value = identity
        with when(self.length > _BLOCK):
            for total, partial in zip(totals, partials, strict=True):
                partial.value = total.result()
        return [partial.value for partial in partials]

    def each(self, body: Callable[[Step], None]) -> None:
        for j in loop(0, self.length):
            at = _AcrossStep(self, j)
            body(at)
            at.flush()


class _AcrossStep(Step):
    """Element j of every row in the strip."""

    _rows: Across

    def __init__(self, rows: Across, j: Value) -> None:
        super().__init__(rows)
        self._j = j

    def parts(self) -> int:
        return self._rows.layout.width

    def _pointers(self, name: str) -> list[Pointer]:
        rows, tensor = self._rows, self._rows.tensors[name]
        if name in rows.tiles:
            column = rows.tiles[name] + self._j * rows.pitch
            return [column + part * rows.lanes for part in range(self.parts())]
        column = tensor.row(0) + self._j * tensor.step
        if tensor.access == "broadcast":
            return [column.every(0)] * self.parts()
        return [column + rows._span(part)[0] for part in range(self.parts())]

    def read(self, name: str) -> Value:
        return Value.join(pointer.read(0, self._rows.lanes) for pointer in self._pointers(name))

    def write(self, name: str, stored: Value) -> None:
        pointers = self._pointers(name)
        if name in self._rows.tiles:
            pointers[0].write(0, stored)
            return
        for pointer, part in zip(pointers, stored.split(), strict=True):
            pointer.write(0, part)

    def kept(self, slot: int) -> Pointer:
        return self._rows.kept + (self._rows.length * slot + self._j) * self._rows.pitch

    def __getitem__(self, per_row: Value) -> Value:
        return per_row

    def visible(self, x: Value, fill: float) -> Value:
        return x if self._rows.limits is None else where(self._rows.limits > self._j, x, fill)

    def prefetch(self) -> None:
        """Fetch the next strip of the inputs, and this strip of the outputs."""
        pitch = self._rows.pitch
        for tensor in self._rows.direct:
            strip = self._pointers(tensor.name)[0] + (pitch if tensor.role == "in" else 0)
            for index in range(0, pitch, 64 // tensor.data_type.itemsize):
                strip.prefetch(index)
