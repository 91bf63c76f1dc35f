"""Vectors run along each row."""

from collections.abc import Iterator, Sequence

from prim.codegen.rows.base import Body, Patch, Rows, Terms, Visit
from prim.codegen.rows.one_row import Row
from prim.codegen.rows.reductions import Reduction
from prim.codegen.rows.sweeps import ReducingSweep, StreamingSweep, Tally, WritingSweep
from prim.codegen.vector.control import loop, when
from prim.codegen.vector.convert import Narrowing
from prim.codegen.vector.emitter import I64
from prim.codegen.vector.lanes import fold_each
from prim.codegen.vector.pointer import Pointer, fence
from prim.codegen.vector.value import Value, maximum, minimum, where


class Along(Rows):
    """A group's rows go through each pass one after another, and are reduced together.

    So the maths between two passes, such as a logarithm, runs once for a vector of rows.
    """

    def walk(self, body: Body) -> None:
        rows = self.frame.integer("rows")
        size = self.frame.integer("group")
        for first, last in self.planes((rows + size - 1) // size):
            for group in loop(first, last):
                self.start = group * size
                self.stop = minimum(self.start + size, rows)
                body(self)
        if self.layout.streamed:
            fence()

    def _each_row(self) -> Iterator[Row]:
        self.start_pass()
        return (Row(self, number) for number in loop(0, self.stop - self.start))

    def _reduce(
        self, terms: Terms, reductions: Sequence[Reduction], only: Value | None
    ) -> list[Value]:
        group_lanes = self.layout.width * self.lanes
        tallies = [
            Tally(
                reduction,
                by_block=self.scratch("partials", slot),
                by_row=Pointer.stack(self.vector, group_lanes * self.lanes),
            )
            for slot, reduction in enumerate(reductions, self.contract.totals_done)
        ]
        wanted = None if only is None else where(only, self.full(1.0), 0.0)
        for row in self._each_row():
            is_wanted = self.length > 0 if wanted is None else row.own(wanted) != 0.0
            sweep = ReducingSweep(row, terms, tallies)
            with when(is_wanted & self.share.runs(self.contract.passes_done)):
                sweep.run()
            self.share.stop_after(self.contract.passes_done)
            with when(is_wanted):
                sweep.merge_blocks()
        results = [self.buffer(self.layout.real) for _ in tallies]
        for first in loop(0, self.stop - self.start, self.lanes):
            for result, tally in zip(results, tallies, strict=True):
                vectors = tally.by_row.load(first * self.lanes, parts=self.lanes).split()
                result.store(first, fold_each(tally.reduction.combine, vectors))
        return [result.load(parts=self.layout.width) for result in results]

    def _each(self, visit: Visit, patch: Patch | None) -> None:
        if patch:
            stored = self.buffer(self.tensors[patch.name].data_type)
            stored.store(0, patch.values, narrowing=Narrowing.MAY_FLUSH)
        for row in self._each_row():
            sweep = StreamingSweep(row, visit) if self.layout.streamed else WritingSweep(row, visit)
            sweep.run()
            if patch:
                index = row.own(patch.indices).to(I64)
                with when(sweep.covers(index), likely=True):
                    row.element(patch.name, index).write(0, stored.read(row.number, 0))

    def _pick(self, name: str, indices: Value) -> Value:
        found = self.buffer(self.tensors[name].data_type)
        for row in self._each_row():
            index = maximum(row.own(indices), 0)
            found.write(row.number, row.element(name, index).read(0, 0))
        return found.load(parts=self.layout.width)
