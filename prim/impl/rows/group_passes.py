"""One pass over a group of rows in the walk along them: what its rows' sweeps have in common."""

from collections.abc import Sequence

from prim.impl.rows.base import Patch, Rows, Terms, Visit
from prim.impl.rows.one_row import Row
from prim.impl.rows.reductions import Reduction
from prim.impl.rows.sweeps import PatchLanes, ReducingSweep, StreamingSweep, Tally, WritingSweep
from prim.impl.vector.control import loop
from prim.impl.vector.convert import Narrowing
from prim.impl.vector.lanes import fold_each
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Value


class ReducingPass:
    def __init__(self, rows: Rows, terms: Terms, reductions: Sequence[Reduction]) -> None:
        self._rows = rows
        self._terms = terms
        vectors = rows.layout.width * rows.lanes
        self._tallies = [
            Tally(
                reduction,
                by_block=rows.scratch("partials", slot),
                by_row=Pointer.stack(rows.vector, vectors * rows.lanes),
            )
            for slot, reduction in enumerate(reductions, rows.contract.totals_done)
        ]

    def sweep(self, row: Row) -> ReducingSweep:
        return ReducingSweep(row, self._terms, self._tallies)

    def results(self) -> list[Value]:
        """The per-row values: the lanes of each row's vector, folded."""
        rows = self._rows
        results = [rows.buffer(rows.layout.real) for _ in self._tallies]
        for first in loop(0, rows.stop - rows.start, rows.lanes):
            for result, tally in zip(results, self._tallies, strict=True):
                vectors = tally.by_row.load(first * rows.lanes, parts=rows.lanes).split()
                result.store(first, fold_each(tally.reduction.combine, vectors))
        return [result.load(parts=rows.layout.width) for result in results]


class WritingPass:
    def __init__(self, rows: Rows, visit: Visit, patch: Patch | None) -> None:
        self._visit = visit
        self._sweep = StreamingSweep if rows.layout.streamed else WritingSweep
        self._patch = None
        if patch:
            stored = rows.buffer(rows.tensors[patch.name].data_type)
            stored.store(0, patch.values, narrowing=Narrowing.MAY_FLUSH)
            self._patch = PatchLanes(patch.name, patch.indices, stored)

    def sweep(self, row: Row) -> WritingSweep:
        return self._sweep(row, self._visit, self._patch)
