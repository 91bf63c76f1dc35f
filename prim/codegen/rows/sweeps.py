"""One pass over one row, in the walk along rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prim.codegen.planning.records import Tensor
from prim.codegen.planning.tensors import Role
from prim.codegen.rows.base import Step, Terms, Visit
from prim.codegen.rows.one_row import AlongStep, PartialStep, Place, Row
from prim.codegen.rows.reductions import SUM, Reduction, Total
from prim.codegen.vector.control import Var, either, loop, when
from prim.codegen.vector.emitter import builder
from prim.codegen.vector.lanes import pairwise
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, as_value, maximum, minimum, where
from prim.codegen.vector.widths import BLOCK, UNROLL
from prim.engine.tiers import LINE_BYTES

_UNSUMMED_BLOCK = 8 * BLOCK  # without a sum, blocks only serve to share a row between threads


class Sweep:
    """The row's whole vectors, cut into blocks, of which this thread has `own`."""

    def __init__(self, row: Row, block_vectors: int, prefetches: bool) -> None:
        self.row = row
        self._block_size = block_vectors * row.rows.lanes
        self._prefetches = prefetches
        self.blocks = as_value(1)
        if row.rows.layout.long:
            self.blocks = maximum((row.whole + self._block_size - 1) // self._block_size, 1)
        self.own = row.rows.share.of(self.blocks)

    def start_of(self, block: Value) -> Value:
        if not self.row.rows.layout.long:
            return where(block == 0, 0, self.row.whole)
        return minimum(block * self._block_size, self.row.whole)

    def steps(self, start: Value, stop: Value, streams: bool = False) -> Iterator[Step]:
        """The step of the unrolled loop, and then that of the loop over the rest."""
        lanes = self.row.rows.lanes
        unrolled = start + ((stop - start) & -(UNROLL * lanes))
        for position in loop(start, unrolled, UNROLL * lanes):
            if self._prefetches:
                self.row.prefetch(position)
            at = AlongStep(self.row, position, UNROLL, streams=streams)
            yield at
            at.flush()
        for position in loop(unrolled, stop, lanes):
            at = AlongStep(self.row, position, streams=streams)
            yield at
            at.flush()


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
                    held = Var(store.value.zeros())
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
        has_sum = any(tally.reduction is SUM for tally in tallies)
        contract = row.rows.contract
        # One pass fetches later data, behind its arithmetic. The first of several has too little.
        fetching_pass = min(len(contract.declared.reductions) - 1, 1)
        prefetches = contract.passes_done == fetching_pass and contract.declared.cost >= 1
        super().__init__(row, BLOCK if has_sum else _UNSUMMED_BLOCK, prefetches)
        self._terms = terms
        self._tallies = tallies
        self._vector = row.rows.vector
        self._partials = [Var(self._identity(tally)) for tally in tallies]

    def _identity(self, tally: Tally) -> Value:
        return self._vector.full(tally.reduction.identity)

    def run(self) -> None:
        """Store each block's partial results. The last block's stay in registers as well."""
        row = self.row
        tails = [Var(self._identity(tally)) for tally in self._tallies]

        def take_tail(at: Step) -> None:
            is_new = ~self._vector.first(row.whole - row.tail_start)
            counts = is_new & self._vector.first(row.limit - row.tail_start)
            for tally, tail, term in zip(self._tallies, tails, self._terms(at), strict=True):
                tail.value = where(counts, term, tally.reduction.identity)

        held = HeldStep(AlongStep(row, row.tail_start, place=Place.TAIL), row.has_tail, take_tail)
        for block in loop(*self.own):
            for tally, partial in zip(self._tallies, self._partials, strict=True):
                partial.value = self._identity(tally)
            for at in self.steps(self.start_of(block), self.start_of(block + 1)):
                self._add(self._terms(at))
            self._save(block)
        with when(row.has_tail):
            self._add([tail.value for tail in tails])
            self._save(self.blocks - 1)
        held.flush()

    def _add(self, terms: Sequence[Value]) -> None:
        for tally, partial, term in zip(self._tallies, self._partials, terms, strict=True):
            combine = tally.reduction.combine
            partial.value = combine(pairwise(combine, term.split()), partial.value)

    def _save(self, block: Value) -> None:
        if self.row.rows.layout.long:
            for tally, partial in zip(self._tallies, self._partials, strict=True):
                tally.by_block.store(block * self._vector.lanes, partial.value)

    def merge_blocks(self) -> None:
        """Leave one vector for the row in each tally, once all threads have made the pass."""
        lanes = self._vector.lanes
        with when((self.blocks > 1) | self.row.rows.share.is_shared):
            totals = [Total(tally.reduction, self._identity(tally)) for tally in self._tallies]
            for block in loop(0, self.blocks):
                for total, tally in zip(totals, self._tallies, strict=True):
                    total.add(tally.by_block.load(block * lanes))
            for partial, total in zip(self._partials, totals, strict=True):
                partial.value = total.result()
        for tally, partial in zip(self._tallies, self._partials, strict=True):
            tally.by_row.store(self.row.number * lanes, partial.value)


class WritingSweep(Sweep):
    def __init__(self, row: Row, visit: Visit) -> None:
        super().__init__(row, BLOCK, prefetches=False)
        self._visit = visit
        self._start = self.start_of(self.own.first)
        self._stop = self.start_of(self.own.last)

    def run(self) -> None:
        row = self.row
        held = HeldStep(AlongStep(row, row.tail_start, place=Place.TAIL), row.has_tail, self._visit)
        for at in self.steps(self._start, self._stop):
            self._visit(at)
        if row.rows.limits is not None:
            self._beyond_limit()
        held.flush()

    def _beyond_limit(self) -> None:
        """The steps are laid out from the row's end, so that only the tail is overlapped."""
        row = self.row
        lanes = row.rows.lanes
        length = row.rows.length
        first = row.tail_start + ((length - row.tail_start - 1) & (lanes - 1)) + 1
        with when(row.rows.share.is_last):
            for position in loop(first, length, lanes):
                at = AlongStep(row, position, place=Place.BEYOND_LIMIT)
                self._visit(at)
                at.flush()

    def covers(self, index: Value) -> Value:
        """Whether this thread writes the element. Never for a negative index."""
        return (index >= self._start) & (self.row.rows.share.is_last | (index < self._stop))


class StreamingSweep(WritingSweep):
    """A row's whole cache lines skip the cache. Its ends share their lines, and do not."""

    def run(self) -> None:
        rows = self.row.rows
        output = rows.tensors[rows.layout.streamed]
        address = output.data.as_integer()
        streams = address % output.data_type.itemsize == 0  # else no element starts a line
        for tensor in rows.tensors.values():
            if tensor.role is Role.IN:  # in place, the lines are in the cache already
                streams &= tensor.data.as_integer() != address
        if rows.limits is not None:
            streams &= self.row.limit == rows.length
        with either(streams, likely=True) as (then, otherwise):
            with then:
                self._stream(output)
            with otherwise:
                super().run()

    def _stream(self, output: Tensor) -> None:
        rows = self.row.rows
        size = output.data_type.itemsize
        first = self.row.element(output.name, 0)
        start = (-first.as_integer() & (LINE_BYTES - 1)) // size
        stop = start + ((rows.length - start) & -(LINE_BYTES // size))
        for end in loop(0, 2):
            self._write_exactly(where(end == 0, 0, stop), where(end == 0, start, rows.length))
        for at in self.steps(start, stop, streams=True):
            self._visit(at)
        # A later row's end: a store that waits for its line holds up all those behind it.
        first.prefetch(rows.frame.integer("ahead") * output.row_stride + rows.length - 1)

    def _write_exactly(self, start: Value, stop: Value) -> None:
        """Any other store into a line that is streamed would have to fetch it back."""
        lanes = self.row.rows.lanes
        for position in loop(start, stop, lanes):
            at = PartialStep(self.row, position, minimum(stop - position, lanes))
            self._visit(at)
            at.flush()
