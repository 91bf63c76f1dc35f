"""Vectors run along each row."""

from collections.abc import Callable, Iterator

from prim.impl.jit.frame import Frame
from prim.impl.simd.row_plan import BLOCK, MAX_SUMS, RowLayout
from prim.impl.simd.rows.base import SUM, Patch, Reduction, Rows, Step, Total
from prim.impl.simd.rows.one_row import Row, Terms
from prim.impl.simd.rows.records import scratch_area
from prim.impl.vector.control import Var, either, loop, when
from prim.impl.vector.convert import Narrowing
from prim.impl.vector.lanes import fold_each
from prim.impl.vector.pointer import Pointer, fence
from prim.impl.vector.value import Operand, Value, as_value, maximum, minimum


class Along(Rows):
    """A group's rows go through each pass one after another, and are reduced together.

    A long row is summed in fixed blocks. Threads may share one, each taking a slice of its
    blocks: the kernel then runs once per reduction (its *phase*), and a last time to the end.
    """

    def __init__(self, frame: Frame, layout: RowLayout) -> None:
        super().__init__(frame, layout)
        # For short rows these are constants, and all that depends on them folds away.
        self.slices = frame.integer("slices") if layout.long else as_value(1)
        self.phase = frame.integer("phase") if layout.long else as_value(-1)
        self.slice = frame.first % self.slices
        area = scratch_area(frame, frame.worker // self.slices, self.vector)
        self.partials = area.cast(layout.real)
        self.partials_pitch = frame.integer("blocks") * self.lanes
        self.kept = self.partials + ((self.partials_pitch * (MAX_SUMS + 1) + 15) & -16)
        self._partials_used = 0

    def __iter__(self) -> Iterator[Rows]:
        frame = self.frame
        rows = self.frame.integer("rows")
        size = self.frame.integer("group")
        first = frame.first // self.slices
        last = (frame.last - 1) // self.slices + 1
        for groups in self._planes(first, last, (rows + size - 1) // size):
            for group in loop(*groups):
                self.start = group * size
                self.stop = minimum(self.start + size, rows)
                yield self
        if self.layout.streamed:
            fence()

    def _each_row(self) -> Iterator[Value]:
        """One pass: loop over the numbers of the rows within the group."""
        self._start_pass()
        return loop(0, self.stop - self.start)

    def own_value(self, per_row: Value, number: Value) -> Value:
        return self.in_memory(per_row)[number]

    def _reduce(self, reduction: Reduction, body: Terms, count: int, prefetch: bool) -> list[Value]:
        lanes = self.lanes
        identity = self.vector.full(reduction.identity)
        folded = [Pointer.stack(self.vector, self.layout.width * lanes**2) for _ in range(count)]
        used = self._partials_used
        self._partials_used = self._partials_used + count
        stored = [self.partials + self.partials_pitch * (used + k) for k in range(count)]
        for number in self._each_row():
            row = Row(self, number, BLOCK if reduction is SUM else 8 * BLOCK, prefetch)
            partials = [Var(identity) for _ in range(count)]
            with when((self.phase < 0) | (self.phase == self._passes)):
                row.accumulate(reduction, body, partials, stored)
            with when(self.phase == self._passes):
                self.frame.stop()
            with when((row.blocks > 1) | (self.phase >= 0)):
                totals = [Total(reduction, identity) for _ in range(count)]
                for block in loop(0, row.blocks):
                    for total, memory in zip(totals, stored, strict=True):
                        total.add(memory.load(block * lanes))
                for partial, total in zip(partials, totals, strict=True):
                    partial.value = total.result()
            for memory, partial in zip(folded, partials, strict=True):
                memory.store(number * lanes, partial.value)
        results = [self._buffer(self.layout.real) for _ in folded]
        for first in loop(0, self.stop - self.start, lanes):
            for result, memory in zip(results, folded, strict=True):
                vectors = memory.load(first * lanes, parts=lanes).split()
                result.store(first, fold_each(reduction.combine, vectors))
        return [result.load(parts=self.layout.width) for result in results]

    def pick(self, name: str, indices: Value) -> Value:
        found = self._buffer(self.tensors[name].data_type)
        for number in self._each_row():
            index = maximum(self.own_value(indices, number), 0)
            found.write(number, self.row(name, number).read(index, 0))
        return found.load(parts=self.layout.width)

    def row(self, name: str, number: Value) -> Pointer:
        tensor = self.tensors[name]
        strides: dict[str, Operand] = {"unit": 1, "broadcast": 0, "strided": tensor.step}
        return tensor.row(self.start + number).every(strides[tensor.access])

    def each(self, body: Callable[[Step], None], patch: Patch | None = None) -> None:
        if patch:
            patches = self._buffer(self.tensors[patch.name].data_type)
            patches.store(0, patch.values, narrowing=Narrowing.MAY_FLUSH)
        for number in self._each_row():
            row = Row(self, number, BLOCK, False)
            if self.layout.streamed:
                with either(row.can_stream()) as (then, otherwise):
                    with then:
                        row.stream(body)
                    with otherwise:
                        row.visit(body)
            else:
                row.visit(body)
            if patch:
                with when((index := self.own_value(patch.indices, number)) >= 0, likely=True):
                    self.row(patch.name, number).write(index, patches.read(number, 0))
