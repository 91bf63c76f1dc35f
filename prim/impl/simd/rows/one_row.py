"""One row in one pass of the walk along rows: its vectors, its tail, its blocks."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from prim.impl.simd.row_plan import STREAMED_ROW_BYTES, UNROLL
from prim.impl.simd.rows.base import Reduction, Step
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.emitter import I64
from prim.impl.vector.lanes import pairwise
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Value, as_value, maximum, minimum, where

if TYPE_CHECKING:
    from prim.impl.simd.rows.along import Along

Terms = Callable[[Step], Sequence[Value]]


class Row:
    """One row in one pass: whole vectors up to its limit, then one that overlaps as it must."""

    def __init__(self, rows: "Along", number: Value, block_vectors: int, prefetch: bool) -> None:
        self.rows = rows
        self.number = number
        self.block_size = block_vectors * rows.lanes
        self.limit = rows.length
        self.prefetches = prefetch
        if rows.limits is not None:
            self.limit = minimum(
                maximum(rows.own_value(rows.limits, number).to(I64), 0), rows.length
            )
        self.whole = self.limit & -rows.lanes
        self.blocks = as_value(1)
        if rows.layout.long:
            self.blocks = maximum((self.whole + self.block_size - 1) // self.block_size, 1)
        first = Var(0)
        last = Var(self.blocks)
        with when(rows.slices > 1, likely=False):
            first.value = self.blocks * rows.slice // rows.slices
            last.value = self.blocks * (rows.slice + 1) // rows.slices
        self.first_block = first.value
        self.last_block = last.value
        self.ends_row = rows.slice == rows.slices - 1
        self.has_tail = self.ends_row & (self.whole < rows.length)
        self.tail_start = minimum(self.whole, rows.length - rows.lanes)

    def extent(self, first_block: Value, last_block: Value) -> tuple[Value, Value]:
        if not self.rows.layout.long:
            return as_value(0), self.whole
        return first_block * self.block_size, minimum(last_block * self.block_size, self.whole)

    def sweep(self, start: Value, stop: Value, streamed: bool = False) -> Iterator["_AlongStep"]:
        """The step of the unrolled loop, and then that of the loop over the rest."""
        lanes = self.rows.lanes
        unrolled = start + ((stop - start) & -(UNROLL * lanes))
        for position in loop(start, unrolled, UNROLL * lanes):
            if self.prefetches:
                self._prefetch(position)
            yield _AlongStep(self, position, UNROLL, is_streamed=streamed)
        for position in loop(unrolled, stop, lanes):
            yield _AlongStep(self, position, 1, is_streamed=streamed)

    def visit(self, body: Callable[[Step], None]) -> None:
        """Every element of this thread's slice."""
        with when(self.first_block < self.last_block):
            store_tail = self.tail(body)
            for at in self.sweep(*self.extent(self.first_block, self.last_block)):
                body(at)
                at.flush()
            if self.rows.limits is not None:
                self.beyond_limit(body)
            store_tail()

    def _streamed_address(self) -> Value:
        return self.rows.row(self.rows.layout.streamed, self.number).as_integer()

    def can_stream(self) -> Value:
        size = self.rows.layout.real.itemsize
        boundary = where(self.rows.length * size < STREAMED_ROW_BYTES, 64, size)
        return (self._streamed_address() & (boundary - 1)) == 0

    def stream(self, body: Callable[[Step], None]) -> None:
        """Aligned stores that skip the cache, between a first and a last vector that overlap."""
        rows = self.rows
        size = self.rows.layout.real.itemsize
        start = (-self._streamed_address() & (rows.lanes * size - 1)) // size
        stop = start + ((rows.length - start) & -rows.lanes)
        ends = [_AlongStep(self, place, 1) for place in (as_value(0), rows.length - rows.lanes)]
        for at in ends:
            body(at)
        for at in self.sweep(start, stop, streamed=True):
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
        lanes = self.rows.lanes
        length = self.rows.length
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

    _rows: "Along"

    def __init__(
        self,
        row: Row,
        position: Value,
        parts: int,
        is_tail: bool = False,
        is_dropped: bool = False,
        is_streamed: bool = False,
    ) -> None:
        super().__init__(row.rows, parts)
        self._row = row
        self._position = position
        self._is_tail = is_tail
        self._is_dropped = is_dropped
        self._is_streamed = is_streamed

    def read(self, name: str) -> Value:
        here = self._rows.row(name, self._row.number) + self._position
        lanes = self._rows.lanes
        return Value.join(here.read(part * lanes, lanes) for part in range(self.parts))

    def write(self, name: str, stored: Value) -> None:
        row = self._rows.row(name, self._row.number)
        row.write(self._position, stored, streaming=self._is_streamed)

    def kept(self) -> Pointer:
        rows = self._rows
        row = self._row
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
