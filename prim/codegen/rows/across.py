"""Vectors run across rows: short rows, a strided axis, or a blocked one."""

from collections.abc import Iterator, Sequence

from prim.codegen.compiler.frame import Frame
from prim.codegen.planning.geometry import SEGMENT_STRIDE
from prim.codegen.planning.records import Tensor
from prim.codegen.planning.tensors import Access, Role
from prim.codegen.rows.base import Body, Part, Patch, Rows, Step, Terms, Visit
from prim.codegen.rows.layout import SPAN, Passes, RowLayout
from prim.codegen.rows.reductions import SUM, Reduction, Total
from prim.codegen.rows.staging import Transposer
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.convert import Narrowing
from prim.codegen.vector.emitter import I64
from prim.codegen.vector.lanes import any_lane, sum_lanes
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike, as_value, maximum, minimum, opaque, where
from prim.codegen.vector.widths import UNROLL

_BLOCK = 12  # so many additions in a row cannot lose a millionth of an f32 sum
_PREFETCH_BYTES = 128
_PREFETCH_ELEMENTS = 8


class Across(Rows):
    """A group is a strip of `width` vectors of neighbouring rows.

    A *wide* strip, of more vectors than one step takes, holds whole steps only.
    """

    def __init__(self, frame: Frame, layout: RowLayout, passes: Passes) -> None:
        super().__init__(frame, layout, passes)
        self.pitch = layout.width * self.lanes
        self.direct = [tensor for tensor in self.tensors.values() if tensor.access is Access.UNIT]
        self.is_wide = layout.width > UNROLL
        self.overlaps = bool(self.direct) and not self.is_wide
        self.is_tall = layout.long and self.overlaps
        self.tiles = {
            name: self.scratch(f"tile_{name}", 0, tensor.data_type)
            for name, tensor in self.tensors.items()
            if tensor.access is Access.STAGED and tensor.role.has_elements
        }
        self.kept = [self.scratch("kept", which) for which in range(passes.kept)]

    def walk(self, body: Body) -> None:
        rows = self.frame.integer("rows")
        per_plane = (rows + self.pitch - 1) // self.pitch
        last_start = (per_plane - 1) * self.pitch
        if self.overlaps:
            # The last vector overlaps the one before it. Both must be in the same strip, or
            # an in-place run would read what the previous strip wrote.
            last_start = minimum(last_start, (rows - self.lanes) & -self.lanes)
        staged = [self.tensors[name] for name in self.tiles]
        for first, last in self.planes(per_plane):
            for strip in loop(first, last):
                self.start = minimum(strip * self.pitch, last_start)
                following = minimum((strip + 1) * self.pitch, last_start)
                self.stop = where(strip == per_plane - 1, rows, following)
                self._stage([tensor for tensor in staged if tensor.role.is_read])
                body(self)
                self._stage([tensor for tensor in staged if not tensor.role.is_read])

    def part(self, number: ValueLike) -> Part:
        if not self.overlaps:
            return super().part(number)
        start = minimum(self.start + number * self.lanes, self.stop - self.lanes)
        return Part(number, start, start.like(self.lanes))

    def _stage(self, tensors: Sequence[Tensor]) -> None:
        """Move inputs into their tiles, or outputs out of theirs."""
        segment = self.frame.integer("segment")
        for tensor in tensors:
            passed = Var(0)
            for j in loop(0, self.length, segment):
                for part in self.parts():
                    Transposer(
                        tensor.row(part.start) + passed.value,
                        tensor.row_stride,
                        tensor.step,
                        self.tiles[tensor.name] + (j * self.pitch + part.number * self.lanes),
                        self.pitch,
                        inward=tensor.role.is_read,
                    ).move(part.rows, minimum(segment, self.length - j))
                passed.value += tensor.record[SEGMENT_STRIDE]

    def _first_lanes(self) -> Iterator[ValueLike]:
        """Where each step starts within the strip."""
        if self.is_wide:
            yield from loop(0, self.stop - self.start, UNROLL * self.lanes)
        else:
            yield 0

    def _steps(
        self, start: Value, stop: Value, prefetch: bool, patch: Patch | None = None
    ) -> Iterator["_AcrossStep"]:
        for j in loop(start, stop):
            for lane in self._first_lanes():
                at = _AcrossStep(self, j, lane, patch)
                if prefetch and not self.is_tall:
                    at.prefetch()
                yield at
                at.flush()

    def _spans(self) -> Value:
        return (self.length + SPAN - 1) // SPAN

    def _reduce(
        self, terms: Terms, reductions: Sequence[Reduction], only: Value | None
    ) -> list[Value]:
        length = self.length if only is None else where(any_lane(only), self.length, 0)
        if not self.layout.long:
            return self._reduce_range(terms, reductions, as_value(0), length)
        first_slot = self.contract.totals_done
        by_span = [self.scratch("partials", first_slot + n) for n in range(len(reductions))]
        with when(self.share.runs(self.contract.passes_done)):
            for span in loop(*self.share.of(self._spans())):
                stop = minimum((span + 1) * SPAN, length)
                partials = self._reduce_range(terms, reductions, span * SPAN, stop)
                for memory, partial in zip(by_span, partials, strict=True):
                    memory.store(span * self.pitch, partial)
        self.share.stop_after(self.contract.passes_done)
        totals = [Total(reduction, self.full(0.0)) for reduction in reductions]
        for span in loop(0, self._spans()):
            for total, memory in zip(totals, by_span, strict=True):
                total.add(memory.load(span * self.pitch, parts=self.layout.width))
        return [total.result() for total in totals]

    def _reduce_range(
        self, terms: Terms, reductions: Sequence[Reduction], start: Value, stop: Value
    ) -> list[Value]:
        # The partial results are in memory. In a narrow strip they end up in registers.
        partials = [self.buffer(self.layout.real) for _ in reductions]
        has_sum = SUM in reductions

        def clear() -> None:
            for partial, reduction in zip(partials, reductions, strict=True):
                partial.store(0, self.full(reduction.identity))

        def accumulate(first: Value, last: Value) -> None:
            for at in self._steps(first, last, prefetch=has_sum):
                for partial, reduction, term in zip(partials, reductions, terms(at), strict=True):
                    partial.store(at.lane, reduction.combine(term, at.own(partial)))

        def results() -> list[Value]:
            return [partial.load(parts=self.layout.width) for partial in partials]

        clear()
        self.start_pass()
        if not has_sum:
            accumulate(start, stop)
            return results()
        totals = [Total(reduction, self.full(0.0)) for reduction in reductions]
        has_blocks = stop - start > _BLOCK
        for block in loop(start, stop, _BLOCK):
            accumulate(block, minimum(block + _BLOCK, stop))
            with when(has_blocks):
                for total, result in zip(totals, results(), strict=True):
                    total.add(result)
                clear()
        with when(has_blocks):
            for total, partial in zip(totals, partials, strict=True):
                partial.store(0, total.result())
        return results()

    def _each(self, visit: Visit, patch: Patch | None) -> None:
        start = as_value(0)
        stop = self.length
        if self.layout.long:
            own = self.share.of(self._spans())
            start = own.first * SPAN
            stop = minimum(own.last * SPAN, self.length)
        self.start_pass()
        for at in self._steps(start, stop, not self.contract.passes_done, patch):
            visit(at)

    def _pick(self, name: str, indices: Value) -> Value:
        tensor = self.tensors[name]
        found = self.buffer(tensor.data_type)
        self.start_pass()
        for part in self.parts():
            for row in loop(0, part.rows):
                lane = part.number * self.lanes + row
                index = maximum(self.in_memory(indices)[lane], 0).to(I64)
                if name in self.tiles:
                    element = self.tiles[name] + (index * self.pitch + lane)
                else:
                    element = tensor.row(part.start + row) + index * tensor.step
                found.write(lane, element.read(0, 0))
        return found.load(parts=self.layout.width)


class _AcrossStep(Step):
    """Element j of the strip's rows from `lane` on."""

    _rows: Across

    def __init__(self, rows: Across, j: Value, lane: ValueLike, patch: Patch | None) -> None:
        super().__init__(rows, min(rows.layout.width, UNROLL))
        self.j = j
        self.lane = lane
        self._patch = patch

    def own(self, per_row: Pointer) -> Value:
        """This step's lanes of a per-row value in memory."""
        x = per_row.load(self.lane, parts=self.parts)
        # LLVM would turn a select of x that is stored back into a masked store: slow on AMD.
        return opaque(x) if per_row.data_type.is_float else x

    def _pointers(self, name: str) -> list[Pointer]:
        rows = self._rows
        tensor = rows.tensors[name]
        if name in rows.tiles:
            first = rows.tiles[name] + (self.j * rows.pitch + self.lane)
        else:
            column = tensor.row(0) + self.j * tensor.step
            if tensor.access is Access.BROADCAST:
                return [column.every(0)] * self.parts
            if rows.overlaps:
                return [column + rows.part(number).start for number in range(self.parts)]
            first = column + (rows.start + self.lane)
        return [first + part * rows.lanes for part in range(self.parts)]

    def _read(self, name: str) -> Value:
        self._prefetch_later_element(name)
        return Value.join(pointer.read(0, self._rows.lanes) for pointer in self._pointers(name))

    def store(self, name: str, x: Value, narrowing: Narrowing = Narrowing.MAY_FLUSH) -> None:
        if self._patch and self._patch.name == name:
            x = where(self[self._patch.indices] == self.j, self[self._patch.values], x)
        super().store(name, x, narrowing)

    def add(self, name: str, x: Value) -> None:
        rows = self._rows
        terms = []
        for number, term in enumerate(x.split()):
            start = rows.part(number).start
            is_repeated = rows.vector.first(rows.start + number * rows.lanes - start)
            terms.append(where(rows.vector.first(rows.stop - start) & ~is_repeated, term, 0.0))
        sums = rows.tensors[name].row(0)
        sums[self.j] += sum_lanes(Value.join(terms)).lane(0)

    def write(self, name: str, stored: Value) -> None:
        self._prefetch_later_element(name)
        pointers = self._pointers(name)
        if name in self._rows.tiles or not self._rows.overlaps:
            pointers[0].write(0, stored)
            return
        for pointer, part in zip(pointers, stored.split(), strict=True):
            pointer.write(0, part)

    def kept(self, which: int) -> Pointer:
        return self._rows.kept[which] + (self.j * self._rows.pitch + self.lane)

    def __getitem__(self, per_row: Value) -> Value:
        return self.own(self._rows.in_memory(per_row)) if self._rows.is_wide else per_row

    def visible(self, x: Value, fill: float) -> Value:
        limits = self._rows.limits
        return x if limits is None else where(self[limits] > self.j, x, fill)

    def _prefetch_later_element(self, name: str) -> None:
        """A tall strip outgrows the cache, so each pass has to fetch it again."""
        rows = self._rows
        tensor = rows.tensors[name]
        if rows.is_tall and tensor.access is Access.UNIT:
            first = self._pointers(name)[0] + _PREFETCH_ELEMENTS * tensor.step
            first.prefetch(count=rows.pitch)
            first.prefetch(rows.pitch - 1)  # an unaligned strip ends in one more line

    def prefetch(self) -> None:
        """The next strip; or, if it is wide, the inputs' element j + 1."""
        rows = self._rows
        for tensor in rows.direct:
            if rows.is_wide and tensor.role is Role.OUT:
                continue
            size = tensor.data_type.itemsize
            ahead = tensor.step if rows.is_wide else max(rows.pitch, _PREFETCH_BYTES // size)
            first = self._pointers(tensor.name)[0] + ahead
            first.prefetch(count=self.parts * rows.lanes)
