"""Vectors run along each row."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from prim.impl.jit.frame import Frame
from prim.impl.simd.row_plan import BLOCK, MAX_SUMS, RowLayout
from prim.impl.simd.rows.base import SUM, Reduction, Rows, Step, Total
from prim.impl.simd.rows.records import scratch_area
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.lanes import fold_each, pairwise
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Operand, Value, as_value, maximum, minimum, where

_UNROLL = 4
T = TypeVar("T")


class Along(Rows):
    """A group's rows go through each pass one after another, and are reduced together.

    A row is summed in fixed blocks. Threads may share one, each taking a slice of its blocks:
    the kernel then runs once per reduction (its *phase*), and a last time to the end.
    """

    def __init__(self, frame: Frame, layout: RowLayout) -> None:
        super().__init__(frame, layout)
        self.slices, self.phase = frame.integer("slices"), frame.integer("phase")
        self.slice = frame.first % self.slices
        self.partials = scratch_area(frame, frame.worker // self.slices, self.vector).cast(
            layout.real
        )
        self.partials_pitch = frame.integer("blocks") * self.lanes
        self.kept = self.partials + ((self.partials_pitch * (MAX_SUMS + 1) + 15) & -16)
        self._partials_used = 0

    def __iter__(self) -> Iterator[Rows]:
        frame, rows, size = self.frame, self.frame.integer("rows"), self.frame.integer("group")
        first, last = frame.first // self.slices, (frame.last - 1) // self.slices + 1
        for group in self._groups(first, last, (rows + size - 1) // size):
            self.start = group * size
            self.count = minimum(size, rows - self.start)
            yield self

    def _span(self, part: Operand) -> tuple[Value, Value]:
        return self.start, self.count

    def _reduce(
        self,
        reduction: Reduction,
        body: Callable[[Step], Sequence[Value]],
        count: int,
        prefetch: bool,
    ) -> list[Value]:
        lanes, identity = self.lanes, self.vector.full(reduction.identity)
        folded = [Pointer.stack(self.vector, lanes * lanes) for _ in range(count)]
        used, self._partials_used = self._partials_used, self._partials_used + count
        stored = [self.partials + self.partials_pitch * (used + k) for k in range(count)]
        for number in loop(0, self.count):
            row = _Row(self, number, BLOCK if reduction is SUM else 8 * BLOCK)
            partials = [Var(identity) for _ in range(count)]
            with when((self.phase < 0) | (self.phase == self._passes)):
                row.accumulate(reduction, body, partials, stored, prefetch)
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
        return [fold_each(reduction.combine, memory.load(parts=lanes).split()) for memory in folded]

    def each(self, body: Callable[[Step], None]) -> None:
        for number in loop(0, self.count):
            row = _Row(self, number, BLOCK)
            with when(row.first_block < row.last_block):
                store_tail = row.tail(body)
                stop = minimum(row.last_block * row.block_size, row.whole)
                row.sweep(row.first_block * row.block_size, stop, body, False)
                if self.limits is not None:
                    row.beyond_limit(body)
                store_tail()


class _Row:
    """One row in one pass: whole vectors up to its limit, then one that overlaps as it must."""

    def __init__(self, rows: Along, number: Value, block_vectors: int) -> None:
        self.rows, self.number, self.block_size = rows, number, block_vectors * rows.lanes
        self.limit = rows.length
        if rows.limits is not None:
            self.limit = minimum(maximum(rows.limits.lane(number), 0), rows.length)
        self.whole = self.limit & -rows.lanes
        self.blocks = maximum((self.whole + self.block_size - 1) // self.block_size, 1)
        first, last = Var(0), Var(self.blocks)
        with when(rows.slices > 1, likely=False):
            first.value = self.blocks * rows.slice // rows.slices
            last.value = self.blocks * (rows.slice + 1) // rows.slices
        self.first_block, self.last_block = first.value, last.value
        self.ends_row = rows.slice == rows.slices - 1
        self.tail_start = minimum(self.whole, rows.length - rows.lanes)

    def pointer(self, name: str) -> Pointer:
        tensor = self.rows.tensors[name]
        stride = {"unit": 1, "broadcast": 0, "strided": tensor.step}[tensor.access]
        return tensor.row(self.rows.start + self.number).every(stride)  # type: ignore[arg-type]

    def sweep(self, start: Value, stop: Value, body: Callable[[Step], T], prefetch: bool) -> None:
        lanes = self.rows.lanes
        unrolled = start + ((stop - start) & -(_UNROLL * lanes))
        for parts, begin, end in ((_UNROLL, start, unrolled), (1, unrolled, stop)):
            for position in loop(begin, end, parts * lanes):
                at = _AlongStep(self, position, parts)
                if prefetch and parts > 1:
                    at.prefetch()
                body(at)
                at.flush()

    def tail(self, body: Callable[["_AlongStep"], T]) -> Callable[[], None]:
        """Run the last vector now, before an in-place pass changes what it overlaps.

        The result does its stores, and is to be called after the rest of the row.
        """
        at = _AlongStep(self, self.tail_start, 1, is_tail=True)
        needed = self.ends_row & (self.whole < self.rows.length)
        held = Pointer.stack(self.rows.vector, self.rows.lanes * 4)
        with when(needed):
            body(at)
            for number, (_, x) in enumerate(at.pending):
                held.store(number * self.rows.lanes, x)

        def store() -> None:
            with when(needed):
                for number, (write, _) in enumerate(at.pending):
                    write(held.load(number * self.rows.lanes))

        return store

    def beyond_limit(self, body: Callable[[Step], None]) -> None:
        """From the row's end backwards, so that only the tail is overlapped."""
        lanes, last = self.rows.lanes, self.rows.length - self.rows.lanes
        with when(self.ends_row):
            for back in loop(0, last - self.tail_start, lanes):
                at = _AlongStep(self, last - back, 1, is_dropped=True)
                body(at)
                at.flush()

    def accumulate(
        self,
        reduction: Reduction,
        body: Callable[[Step], Sequence[Value]],
        partials: list[Var],
        stored: list[Pointer],
        prefetch: bool,
    ) -> None:
        """Store each block's partial result. The last one is left in `partials` as well."""
        lanes, identity = self.rows.lanes, self.rows.vector.full(reduction.identity)
        tails = [Var(identity) for _ in partials]

        def add_tail(at: _AlongStep) -> None:
            is_new = ~self.rows.vector.first(self.whole - self.tail_start)
            counts = is_new & self.rows.vector.first(self.limit - self.tail_start)
            for tail, term in zip(tails, body(at), strict=True):
                tail.value = where(counts, term, reduction.identity)

        def add(at: Step) -> None:
            for partial, term in zip(partials, body(at), strict=True):
                together = pairwise(reduction.combine, term.split())
                partial.value = reduction.combine(together, partial.value)

        store_tail = self.tail(add_tail)
        for block in loop(self.first_block, self.last_block):
            for partial in partials:
                partial.value = identity
            start = block * self.block_size
            self.sweep(start, minimum(start + self.block_size, self.whole), add, prefetch)
            for partial, memory in zip(partials, stored, strict=True):
                memory.store(block * lanes, partial.value)
        with when(self.ends_row & (self.whole < self.rows.length)):
            for partial, tail, memory in zip(partials, tails, stored, strict=True):
                partial.value = reduction.combine(tail.value, partial.value)
                memory.store((self.blocks - 1) * lanes, partial.value)
        store_tail()


class _AlongStep(Step):
    """Neighbouring vectors of one row."""

    _rows: Along

    def __init__(
        self,
        row: _Row,
        position: Value,
        parts: int,
        is_tail: bool = False,
        is_dropped: bool = False,
    ) -> None:
        super().__init__(row.rows)
        self._row, self._position, self._parts = row, position, parts
        self._is_tail, self._is_dropped = is_tail, is_dropped

    def parts(self) -> int:
        return self._parts

    def read(self, name: str) -> Value:
        here, lanes = self._row.pointer(name) + self._position, self._rows.lanes
        return Value.join(here.read(part * lanes, lanes) for part in range(self._parts))

    def write(self, name: str, stored: Value) -> None:
        self._row.pointer(name).write(self._position, stored)

    def kept(self, slot: int) -> Pointer:
        rows, row = self._rows, self._row
        if rows.layout.keep != "scratch":
            return row.pointer(rows.layout.keep) + self._position
        position = row.whole if self._is_tail else self._position
        return rows.kept + (row.number * rows.frame.integer("kept_pitch") + position)

    def __getitem__(self, per_row: Value) -> Value:
        return self._rows.vector.full(per_row.lane(self._row.number), self._parts)

    def visible(self, x: Value, fill: float) -> Value:
        if self._is_dropped:
            return x.like(fill)
        if self._is_tail and self._rows.limits is not None:
            return where(self._rows.vector.first(self._row.limit - self._position), x, fill)
        return x

    def prefetch(self) -> None:
        """Fetch the next group's inputs, and the outputs that the next pass will write."""
        rows = self._rows
        for name, tensor in rows.tensors.items():
            if tensor.access == "unit" and tensor.role in ("in", "out"):
                ahead = rows.frame.integer("ahead") if tensor.role == "in" else as_value(0)
                start = self._row.pointer(name) + (self._position + ahead * tensor.row_stride)
                for index in range(0, self._parts * rows.lanes, 64 // tensor.data_type.itemsize):
                    start.prefetch(index)
