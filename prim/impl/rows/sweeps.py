"""One pass over one row, and the loop that runs one or several of them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from prim.impl.rows.base import Step, Terms, Visit
from prim.impl.rows.layout import BLOCK, STREAMED_ROW_BYTES, UNROLL
from prim.impl.rows.one_row import AlongStep, Place, Row
from prim.impl.rows.reductions import SUM, Reduction, Total
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.emitter import I64, builder
from prim.impl.vector.lanes import pairwise
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Value, as_value, maximum, minimum, where

_UNSUMMED_BLOCK = 8 * BLOCK  # without a sum, blocks only serve to share a row between threads


class Sweep:
    """`extent` elements, in whole vectors, go through `step`; `begin` and `end` see to the rest."""

    block_vectors = _UNSUMMED_BLOCK

    def __init__(self, row: Row) -> None:
        self.row = row
        self.extent = row.whole

    def begin(self) -> None:
        raise NotImplementedError

    def begin_block(self) -> None:
        pass

    def step(self, position: Value, parts: int) -> None:
        raise NotImplementedError

    def end_block(self, block: Value) -> None:
        pass

    def end(self, span: "Span") -> None:
        raise NotImplementedError

    def deliver(self) -> None:
        """Hand the row's results to its group, once all threads have made the pass."""
        raise NotImplementedError


class Span(NamedTuple):
    """The elements of a row that are this thread's, the tail aside."""

    start: Value
    stop: Value
    last_block: Value
    """The number of the last block of the whole row."""


def count_blocks(row: Row, extent: Value, block_vectors: int) -> Value:
    if not row.rows.layout.long:
        return as_value(1)
    size = block_vectors * row.rows.lanes
    return maximum((extent + size - 1) // size, 1)


def sweep_together(sweeps: Sequence[Sweep]) -> None:
    """Run the sweeps in one loop, so that one's loads and stores hide behind another's maths."""
    rows = sweeps[0].row.rows
    stride = UNROLL * rows.lanes
    block_vectors = min(sweep.block_vectors for sweep in sweeps)
    block_size = block_vectors * rows.lanes
    for sweep in sweeps:
        sweep.block_vectors = block_vectors
    counts = [count_blocks(sweep.row, sweep.extent, block_vectors) for sweep in sweeps]
    unrolled = [sweep.extent & -stride for sweep in sweeps]
    blocks = rows.share.of(functools.reduce(maximum, counts))

    def unless_alone(condition: Value) -> contextlib.AbstractContextManager[None]:
        return when(condition, likely=True) if len(sweeps) > 1 else contextlib.nullcontext()

    for sweep in sweeps:
        sweep.begin()
    for block in loop(blocks.first, blocks.last):
        start = block * block_size
        stop = functools.reduce(maximum, unrolled)
        if rows.layout.long:
            stop = minimum(stop, start + block_size)
        for sweep, count in zip(sweeps, counts, strict=True):
            with unless_alone(block < count):
                sweep.begin_block()
        for position in loop(start, stop, stride):
            for sweep, own_stop in zip(sweeps, unrolled, strict=True):
                with unless_alone(position < own_stop):
                    sweep.step(position, UNROLL)
        for sweep, count, own_stop in zip(sweeps, counts, unrolled, strict=True):
            with when(block == count - 1):
                for position in loop(own_stop, sweep.extent, rows.lanes):
                    sweep.step(position, 1)
            sweep.end_block(block)
    for sweep, count in zip(sweeps, counts, strict=True):
        sweep.end(Span(blocks.first * block_size, blocks.last * block_size, count - 1))


class HeldStep:
    """A step that overlaps others. It loads before them and stores after them.

    That is safe even if the output is the input.
    """

    def __init__(self, at: Step, condition: Value, body: Callable[[Step], object]) -> None:
        self._at = at
        self._condition = condition
        self._values = []
        before = builder().block
        with when(condition):
            body(at)
            for store in at.pending:
                with builder().goto_block(before):
                    held = Var(at.full(0.0))
                held.value = store.value
                self._values.append(held)

    def flush(self) -> None:
        with when(self._condition):
            for store, held in zip(self._at.pending, self._values, strict=True):
                store.write(held.value)


class Tally(NamedTuple):
    """One value of a reducing pass, and where its vectors of partial results go."""

    reduction: Reduction
    by_block: Pointer
    by_row: Pointer


class ReducingSweep(Sweep):
    def __init__(self, row: Row, terms: Terms, tallies: Sequence[Tally]) -> None:
        super().__init__(row)
        self._terms = terms
        self._tallies = tallies
        self._vector = row.rows.vector
        self._partials = [Var(self._identity(tally)) for tally in tallies]
        self._tails = [Var(self._identity(tally)) for tally in tallies]
        self._prefetches = False
        if any(tally.reduction is SUM for tally in tallies):
            self.block_vectors = BLOCK
            # Only a pass with enough arithmetic can hide the fetching of later data.
            self._prefetches = row.rows.contract.declared.cost >= 1

    def _identity(self, tally: Tally) -> Value:
        return self._vector.full(tally.reduction.identity)

    def begin(self) -> None:
        row = self.row

        def take_tail(at: Step) -> None:
            is_new = ~self._vector.first(row.whole - row.tail_start)
            counts = is_new & self._vector.first(row.limit - row.tail_start)
            for tally, tail, term in zip(self._tallies, self._tails, self._terms(at), strict=True):
                tail.value = where(counts, term, tally.reduction.identity)

        tail = AlongStep(row, row.tail_start, place=Place.TAIL)
        self._tail = HeldStep(tail, row.has_tail, take_tail)

    def begin_block(self) -> None:
        for tally, partial in zip(self._tallies, self._partials, strict=True):
            partial.value = self._identity(tally)

    def step(self, position: Value, parts: int) -> None:
        if self._prefetches and parts == UNROLL:
            self.row.prefetch(position)
        at = AlongStep(self.row, position, parts)
        for tally, partial, term in zip(
            self._tallies, self._partials, self._terms(at), strict=True
        ):
            combine = tally.reduction.combine
            partial.value = combine(pairwise(combine, term.split()), partial.value)
        at.flush()

    def end_block(self, block: Value) -> None:
        if self.row.rows.layout.long:
            for tally, partial in zip(self._tallies, self._partials, strict=True):
                tally.by_block.store(block * self._vector.lanes, partial.value)

    def end(self, span: Span) -> None:
        with when(self.row.has_tail):
            for tally, partial, tail in zip(
                self._tallies, self._partials, self._tails, strict=True
            ):
                partial.value = tally.reduction.combine(tail.value, partial.value)
            self.end_block(span.last_block)
        self._tail.flush()

    def deliver(self) -> None:
        lanes = self._vector.lanes
        blocks = count_blocks(self.row, self.extent, self.block_vectors)
        with when((blocks > 1) | self.row.rows.share.is_shared):
            totals = [Total(tally.reduction, self._identity(tally)) for tally in self._tallies]
            for block in loop(0, blocks):
                for total, tally in zip(totals, self._tallies, strict=True):
                    total.add(tally.by_block.load(block * lanes))
            for partial, total in zip(self._partials, totals, strict=True):
                partial.value = total.result()
        for tally, partial in zip(self._tallies, self._partials, strict=True):
            tally.by_row.store(self.row.number * lanes, partial.value)


class PatchLanes(NamedTuple):
    """A `Patch` whose values have been converted, and wait in memory."""

    name: str
    indices: Value
    stored: Pointer


class WritingSweep(Sweep):
    def __init__(self, row: Row, visit: Visit, patch: PatchLanes | None) -> None:
        super().__init__(row)
        self._visit = visit
        self._patch = patch

    def begin(self) -> None:
        tail = AlongStep(self.row, self.row.tail_start, place=Place.TAIL)
        self._held = [HeldStep(tail, self.row.has_tail, self._visit)]

    def step(self, position: Value, parts: int) -> None:
        self._run(AlongStep(self.row, position, parts))

    def _run(self, at: Step) -> None:
        self._visit(at)
        at.flush()

    def end(self, span: Span) -> None:
        if self.row.rows.limits is not None:
            self._beyond_limit()
        for held in self._held:
            held.flush()
        self._span = span

    def _beyond_limit(self) -> None:
        """The steps are laid out from the row's end, so that only the tail is overlapped."""
        row = self.row
        lanes = row.rows.lanes
        length = row.rows.length
        first = row.tail_start + ((length - row.tail_start - 1) & (lanes - 1)) + 1
        with when(row.has_end):
            for position in loop(first, length, lanes):
                self._run(AlongStep(row, position, place=Place.BEYOND_LIMIT))

    def deliver(self) -> None:
        if self._patch is None:
            return
        row = self.row
        index = row.own(self._patch.indices).to(I64)
        is_own = (
            row.present & (index >= self._span.start) & (row.has_end | (index < self._span.stop))
        )
        with when(is_own, likely=True):
            row.element(self._patch.name, index).write(0, self._patch.stored.read(row.number, 0))


class StreamingSweep(WritingSweep):
    """Aligned stores that skip the cache, between a first and a last vector that overlap them."""

    def __init__(self, row: Row, visit: Visit, patch: PatchLanes | None) -> None:
        super().__init__(row, visit, patch)
        rows = row.rows
        size = rows.layout.real.itemsize
        address = row.element(rows.layout.streamed, 0).as_integer()
        boundary = where(rows.length * size < STREAMED_ROW_BYTES, 64, size)
        self._streams = (address & (boundary - 1)) == 0
        self._origin = (-address & (rows.lanes * size - 1)) // size
        self.extent = where(row.present, (rows.length - self._origin) & -rows.lanes, 0)

    def begin(self) -> None:
        rows = self.row.rows
        has_ends = self.row.present & (self.extent < rows.length)
        ends = as_value(0), rows.length - rows.lanes
        self._held = [HeldStep(AlongStep(self.row, end), has_ends, self._visit) for end in ends]

    def step(self, position: Value, parts: int) -> None:
        self._run(AlongStep(self.row, self._origin + position, parts, streams=self._streams))
