"""Vectors run along each row."""

from collections.abc import Callable, Iterator, Sequence

from prim.impl.jit.frame import Frame
from prim.impl.simd.row_plan import BLOCK, MAX_SUMS, STREAMED_ROW_BYTES, UNROLL, RowLayout
from prim.impl.simd.rows.base import SUM, Patch, Reduction, Rows, Step, Total
from prim.impl.simd.rows.records import scratch_area
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.convert import Narrowing
from prim.impl.vector.emitter import I64
from prim.impl.vector.lanes import fold_each, pairwise
from prim.impl.vector.pointer import Pointer, fence
from prim.impl.vector.value import Operand, Value, as_value, maximum, minimum, where

Terms = Callable[[Step], Sequence[Value]]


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
        frame, rows, size = self.frame, self.frame.integer("rows"), self.frame.integer("group")
        first, last = frame.first // self.slices, (frame.last - 1) // self.slices + 1
        for groups in self._planes(first, last, (rows + size - 1) // size):
            for group in loop(*groups):
                self.start = group * size
                self.stop = minimum(self.start + size, rows)
                yield self

    def _each_row(self) -> Iterator[Value]:
        """One pass: loop over the numbers of the rows within the group."""
        self._start_pass()
        return loop(0, self.stop - self.start)

    def own_value(self, per_row: Value, number: Value) -> Value:
        return self.in_memory(per_row)[number]

    def _reduce(self, reduction: Reduction, body: Terms, count: int, prefetch: bool) -> list[Value]:
        lanes, identity = self.lanes, self.vector.full(reduction.identity)
        folded = [Pointer.stack(self.vector, self.layout.width * lanes**2) for _ in range(count)]
        used, self._partials_used = self._partials_used, self._partials_used + count
        stored = [self.partials + self.partials_pitch * (used + k) for k in range(count)]
        for number in self._each_row():
            row = _Row(self, number, BLOCK if reduction is SUM else 8 * BLOCK, prefetch)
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
        if self.layout.streamed:
            for number in self._each_row():
                _Row(self, number, BLOCK, False).stream(body)
            fence()
            return
        if patch:
            patches = self._buffer(self.tensors[patch.name].data_type)
            patches.store(0, patch.values, narrowing=Narrowing.MAY_FLUSH)
        for number in self._each_row():
            row = _Row(self, number, BLOCK, False)
            with when(row.first_block < row.last_block):
                store_tail = row.tail(body)
                for at in row.sweep(*row.extent(row.first_block, row.last_block)):
                    body(at)
                    at.flush()
                if self.limits is not None:
                    row.beyond_limit(body)
                store_tail()
            if patch:
                with when((index := self.own_value(patch.indices, number)) >= 0, likely=True):
                    self.row(patch.name, number).write(index, patches.read(number, 0))


class _Row:
    """One row in one pass: whole vectors up to its limit, then one that overlaps as it must."""

    def __init__(self, rows: Along, number: Value, block_vectors: int, prefetch: bool) -> None:
        self.rows, self.number, self.block_size = rows, number, block_vectors * rows.lanes
        self.limit, self.prefetches = rows.length, prefetch
        if rows.limits is not None:
            self.limit = minimum(
                maximum(rows.own_value(rows.limits, number).to(I64), 0), rows.length
            )
        self.whole, self.blocks = self.limit & -rows.lanes, as_value(1)
        if rows.layout.long:
            self.blocks = maximum((self.whole + self.block_size - 1) // self.block_size, 1)
        first, last = Var(0), Var(self.blocks)
        with when(rows.slices > 1, likely=False):
            first.value = self.blocks * rows.slice // rows.slices
            last.value = self.blocks * (rows.slice + 1) // rows.slices
        self.first_block, self.last_block = first.value, last.value
        self.ends_row = rows.slice == rows.slices - 1
        self.has_tail = self.ends_row & (self.whole < rows.length)
        self.tail_start = minimum(self.whole, rows.length - rows.lanes)

    def extent(self, first_block: Value, last_block: Value) -> tuple[Value, Value]:
        if not self.rows.layout.long:
            return as_value(0), self.whole
        return first_block * self.block_size, minimum(last_block * self.block_size, self.whole)

    def sweep(
        self, start: Value, stop: Value, aligned: Value | None = None
    ) -> Iterator["_AlongStep"]:
        """The step of the unrolled loop, and then that of the loop over the rest.

        With `aligned`, the unrolled loop streams its stores, and runs only if that holds.
        """
        lanes = self.rows.lanes
        unrolled = start + ((stop - start) & -(UNROLL * lanes))
        if aligned is not None:
            unrolled = where(aligned, unrolled, start)
        for position in loop(start, unrolled, UNROLL * lanes):
            if self.prefetches:
                self._prefetch(position)
            yield _AlongStep(self, position, UNROLL, is_streamed=aligned is not None)
        for position in loop(unrolled, stop, lanes):
            yield _AlongStep(self, position, 1)

    def stream(self, body: Callable[[Step], None]) -> None:
        """Aligned stores that skip the cache, between a first and a last vector that overlap."""
        rows, size = self.rows, self.rows.layout.real.itemsize
        address = rows.row(rows.layout.streamed, self.number).as_integer()
        boundary = where(rows.length * size < STREAMED_ROW_BYTES, 64, size)
        start = (-address & (rows.lanes * size - 1)) // size
        stop = start + ((rows.length - start) & -rows.lanes)
        ends = [_AlongStep(self, place, 1) for place in (as_value(0), rows.length - rows.lanes)]
        for at in ends:
            body(at)
        for at in self.sweep(start, stop, (address & (boundary - 1)) == 0):
            body(at)
            at.flush()
        with when(stop - start < rows.length):
            for at in ends:
                at.flush()

    def _prefetch(self, position: Value) -> None:
        """The inputs of the next group, and the outputs of this one."""
        rows = self.rows
        for name, tensor in rows.tensors.items():
            if tensor.access == "unit" and tensor.role in ("in", "out"):
                ahead = rows.frame.integer("ahead") if tensor.role == "in" else 0
                start = rows.row(name, self.number) + (position + ahead * tensor.row_stride)
                for index in range(0, UNROLL * rows.lanes, 64 // tensor.data_type.itemsize):
                    start.prefetch(index)

    def tail(self, body: Callable[[Step], object]) -> Callable[[], None]:
        """Run the last vector now, before an in-place pass changes what it overlaps.

        The result does its stores, and is to be called after the rest of the row.
        """
        at = _AlongStep(self, self.tail_start, 1, is_tail=True)
        held = [Var(self.rows.vector.full(0.0)) for _ in range(2)]
        with when(self.has_tail):
            body(at)
            for number, (_, x) in enumerate(at.pending):
                held[number].value = x

        def store() -> None:
            with when(self.has_tail):
                for number, (write, _) in enumerate(at.pending):
                    write(held[number].value)

        return store

    def beyond_limit(self, body: Callable[[Step], None]) -> None:
        """The steps are laid out from the row's end, so that only the tail is overlapped."""
        lanes, length = self.rows.lanes, self.rows.length
        first = self.tail_start + ((length - self.tail_start - 1) & (lanes - 1)) + 1
        with when(self.ends_row):
            for position in loop(first, length, lanes):
                at = _AlongStep(self, position, 1, is_dropped=True)
                body(at)
                at.flush()

    def accumulate(
        self, reduction: Reduction, body: Terms, partials: list[Var], stored: list[Pointer]
    ) -> None:
        """Store each block's partial result. The last one is left in `partials` as well."""
        vector = self.rows.vector
        tails = [Var(vector.full(reduction.identity)) for _ in partials]

        def add_tail(at: Step) -> None:
            is_new = ~vector.first(self.whole - self.tail_start)
            counts = is_new & vector.first(self.limit - self.tail_start)
            for tail, term in zip(tails, body(at), strict=True):
                tail.value = where(counts, term, reduction.identity)

        def save(block: Value) -> None:
            for partial, memory in zip(partials, stored, strict=True):
                if self.rows.layout.long:
                    memory.store(block * vector.lanes, partial.value)

        store_tail = self.tail(add_tail)
        for block in loop(self.first_block, self.last_block):
            for partial in partials:
                partial.value = vector.full(reduction.identity)
            for at in self.sweep(*self.extent(block, block + 1)):
                for partial, term in zip(partials, body(at), strict=True):
                    together = pairwise(reduction.combine, term.split())
                    partial.value = reduction.combine(together, partial.value)
                at.flush()
            save(block)
        with when(self.has_tail):
            for partial, tail in zip(partials, tails, strict=True):
                partial.value = reduction.combine(tail.value, partial.value)
            save(self.blocks - 1)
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
        is_streamed: bool = False,
    ) -> None:
        super().__init__(row.rows, parts)
        self._row, self._position = row, position
        self._is_tail, self._is_dropped, self._is_streamed = is_tail, is_dropped, is_streamed

    def read(self, name: str) -> Value:
        here, lanes = self._rows.row(name, self._row.number) + self._position, self._rows.lanes
        return Value.join(here.read(part * lanes, lanes) for part in range(self.parts))

    def write(self, name: str, stored: Value) -> None:
        row = self._rows.row(name, self._row.number)
        row.write(self._position, stored, streaming=self._is_streamed)

    def kept(self) -> Pointer:
        rows, row = self._rows, self._row
        if rows.layout.keep != "scratch":
            return rows.row(rows.layout.keep, row.number) + self._position
        position = row.whole if self._is_tail else self._position
        return rows.kept + (row.number * rows.frame.integer("kept_pitch") + position)

    def __getitem__(self, per_row: Value) -> Value:
        return self._rows.vector.full(self._rows.own_value(per_row, self._row.number), self.parts)

    def visible(self, x: Value, fill: float) -> Value:
        if self._is_dropped:
            return x.like(fill)
        if self._is_tail and self._rows.limits is not None:
            return where(self._rows.vector.first(self._row.limit - self._position), x, fill)
        return x
