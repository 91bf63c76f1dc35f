"""Vectors run across rows: short rows, a strided axis, or a blocked one."""

from collections.abc import Callable, Iterator, Sequence

from prim.impl.jit.frame import Frame
from prim.impl.simd.geometry import SEGMENT_STRIDE
from prim.impl.simd.row_plan import UNROLL, RowLayout
from prim.impl.simd.rows.base import SUM, Patch, Reduction, Rows, Step, Total
from prim.impl.simd.rows.records import scratch_area
from prim.impl.simd.rows.staging import Transposer
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.convert import Narrowing
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Operand, Value, minimum, opaque, where

_BLOCK = 12  # so many additions in a row cannot lose a millionth of an f32 sum
_PREFETCH_BYTES = 128


class Across(Rows):
    """A group is a strip of `width` vectors of neighbouring rows.

    A *wide* strip, of more vectors than one step takes, holds whole steps only.
    """

    def __init__(self, frame: Frame, layout: RowLayout) -> None:
        super().__init__(frame, layout)
        self.pitch = layout.width * self.lanes
        self.step_parts = min(layout.width, UNROLL)
        self.direct = [tensor for tensor in self.tensors.values() if tensor.access == "unit"]
        self.is_wide = layout.width > UNROLL
        self.overlaps = bool(self.direct) and not self.is_wide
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
        if self.overlaps:
            # The last vector overlaps the one before it. Both must be in the same strip, or
            # an in-place run would read what the previous strip wrote.
            last_start = minimum(last_start, (rows - self.lanes) & -self.lanes)
        for strips in self._planes(self.frame.first, self.frame.last, per_plane):
            for strip in loop(*strips):
                self.start = minimum(strip * self.pitch, last_start)
                following = minimum((strip + 1) * self.pitch, last_start)
                self.stop = where(strip == per_plane - 1, rows, following)
                self._stage("in")
                yield self
                self._stage("out")

    def _span(self, part: Operand) -> tuple[Value, Value]:
        if not self.overlaps:
            return super()._span(part)
        start = minimum(self.start + part * self.lanes, self.stop - self.lanes)
        return start, start.like(self.lanes)

    def _stage(self, role: str) -> None:
        for name, tile in self.tiles.items():
            tensor = self.tensors[name]
            if tensor.role != role:
                continue
            segment = self.frame.integer("segment")
            passed = Var(0)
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

    def _first_lanes(self) -> Iterator[Operand]:
        """Where each step starts within the strip."""
        if self.is_wide:
            yield from loop(0, self.stop - self.start, UNROLL * self.lanes)
        else:
            yield 0

    def _steps(
        self, start: Operand, stop: Value, prefetch: bool = False, patch: Patch | None = None
    ) -> Iterator["_AcrossStep"]:
        for j in loop(start, stop):
            for lane in self._first_lanes():
                at = _AcrossStep(self, j, lane, patch)
                if prefetch:
                    at.prefetch()
                yield at
                at.flush()

    def _filled(self, value: float) -> Pointer:
        """A per-row value in memory. In a narrow strip it ends up in registers."""
        lanes = self._buffer(self.layout.real)
        lanes.write(0, self.vector.full(value, self.layout.width))
        return lanes

    def _reduce(
        self,
        reduction: Reduction,
        body: Callable[[Step], Sequence[Value]],
        count: int,
        prefetch: bool,
    ) -> list[Value]:
        partials = [self._filled(reduction.identity) for _ in range(count)]
        self._start_pass()

        def accumulate(start: Operand, stop: Value) -> None:
            for at in self._steps(start, stop, prefetch):
                for partial, term in zip(partials, body(at), strict=True):
                    partial.store(at.lane, reduction.combine(term, at.own(partial)))

        def results() -> list[Value]:
            return [partial.load(parts=self.layout.width) for partial in partials]

        if reduction is not SUM:
            accumulate(0, self.length)
            return results()
        identity = self.vector.full(reduction.identity, self.layout.width)
        totals = [Total(reduction, identity) for _ in partials]
        for start in loop(0, self.length, _BLOCK):
            accumulate(start, minimum(start + _BLOCK, self.length))
            with when(self.length > _BLOCK):
                for total, partial, result in zip(totals, partials, results(), strict=True):
                    total.add(result)
                    partial.store(0, identity)
        with when(self.length > _BLOCK):
            for total, partial in zip(totals, partials, strict=True):
                partial.store(0, total.result())
        return results()

    def each(self, body: Callable[[Step], None], patch: Patch | None = None) -> None:
        self._start_pass()
        for at in self._steps(0, self.length, self.layout.prefetch and not self._passes, patch):
            body(at)

    def pick(self, name: str, indices: Value) -> Value:
        found = self._filled(0.0)
        self._start_pass()
        for at in self._steps(0, self.length):
            found.store(at.lane, where(at[indices] == at.j, at.load(name), at.own(found)))
        return found.load(parts=self.layout.width)


class _AcrossStep(Step):
    """Element j of the strip's rows from `lane` on."""

    _rows: Across

    def __init__(self, rows: Across, j: Value, lane: Operand, patch: Patch | None) -> None:
        super().__init__(rows, rows.step_parts)
        self.j = j
        self.lane = lane
        self._patch = patch

    def own(self, per_row: Pointer) -> Value:
        # Else LLVM makes a select of it, stored back, into a masked store: slow on AMD.
        x = per_row.load(self.lane, parts=self.parts)
        return opaque(x) if per_row.data_type.is_float else x

    def _pointers(self, name: str) -> list[Pointer]:
        rows = self._rows
        tensor = self._rows.tensors[name]
        if name in rows.tiles:
            first = rows.tiles[name] + (self.j * rows.pitch + self.lane)
        else:
            column = tensor.row(0) + self.j * tensor.step
            if tensor.access == "broadcast":
                return [column.every(0)] * self.parts
            if rows.overlaps:
                return [column + rows._span(part)[0] for part in range(self.parts)]
            first = column + (rows.start + self.lane)
        return [first + part * rows.lanes for part in range(self.parts)]

    def read(self, name: str) -> Value:
        return Value.join(pointer.read(0, self._rows.lanes) for pointer in self._pointers(name))

    def store(self, name: str, x: Value, narrowing: Narrowing = Narrowing.MAY_FLUSH) -> None:
        if self._patch and self._patch.name == name:
            x = where(self[self._patch.indices] == self.j, self[self._patch.values], x)
        super().store(name, x, narrowing)

    def write(self, name: str, stored: Value) -> None:
        pointers = self._pointers(name)
        if name in self._rows.tiles or not self._rows.overlaps:
            pointers[0].write(0, stored)
            return
        for pointer, part in zip(pointers, stored.split(), strict=True):
            pointer.write(0, part)

    def kept(self) -> Pointer:
        return self._rows.kept + (self.j * self._rows.pitch + self.lane)

    def __getitem__(self, per_row: Value) -> Value:
        return self.own(self._rows.in_memory(per_row)) if self._rows.is_wide else per_row

    def visible(self, x: Value, fill: float) -> Value:
        limits = self._rows.limits
        return x if limits is None else where(self[limits] > self.j, x, fill)

    def prefetch(self) -> None:
        """A later strip of the inputs and this one of the outputs; if wide, the inputs' j + 1."""
        rows = self._rows
        for tensor in rows.direct:
            size = tensor.data_type.itemsize
            first = self._pointers(tensor.name)[0]
            if tensor.role == "in":
                first += tensor.step if rows.is_wide else max(rows.pitch, _PREFETCH_BYTES // size)
            elif rows.is_wide:
                continue
            for index in range(0, self.parts * rows.lanes, 64 // size):
                first.prefetch(index)
