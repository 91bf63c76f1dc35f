"""The online softmax of a block of queries, and the results that it ends in."""

from prim.codegen.tiles.copies import store_rows
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.maths import exp_nonpositive, log
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, is_nan, maximum, where
from prim.impl.simd.attention.dropout import Dropout
from prim.impl.simd.attention.faint import Peaks
from prim.impl.simd.attention.scores import Scores

_BLOCKS_PER_CARRY = 32


class RunningSoftmax:
    """For each query: the largest score so far, and two sums of exp(score - row_max).

    `sums` weighs the values by those, and is laid out as the scores are. `row_sum` is their sum. So
    that the error does not grow with the keys, both move to a second level every so often, and only
    the rounding error of that addition stays behind.
    """

    def __init__(self, scores: Scores, columns: Value | int) -> None:
        call = self._call = scores.call
        self._scores = scores
        self._queries = scores.queries
        self.dropout = Dropout(call, scores.queries) if call.options.has_dropout else None
        self.row_max, self.row_sum, self._carried_max, self._carried_sum = (
            call.new_table() for _ in range(4)
        )
        self.peaks = Peaks(self.row_max, are_final=False)
        self.rescale = call.new_table()
        """What the latest rise of `row_max` multiplies the older sums by."""
        self.sums = call.new_tile(columns)
        self._carried_results = call.new_tile(columns)
        self._blocks = Var(0)
        self.reset()

    def reset(self) -> None:
        for query in self._queries.vectors():
            self.row_max.store(query, self._call.lowest)
            self.row_sum.store(query, 0.0)
        for cell in self._scores.cells(self._call.value_size):
            cell.of(self.sums).store(0, 0.0)

    def end_block(self) -> None:
        self._blocks.value += 1
        with when(self._blocks.value % _BLOCKS_PER_CARRY == 0, likely=False):
            self._carry(is_last=False)

    def end_keys(self) -> None:
        with when(self._blocks.value >= _BLOCKS_PER_CARRY):
            self._carry(is_last=True)

    def _carry(self, is_last: bool) -> None:
        has_carried = self._blocks.value > (0 if is_last else _BLOCKS_PER_CARRY)

        def add(recent: Pointer, carried: Pointer, rescale: Value) -> None:
            older = where(has_carried, carried.load() * rescale, 0.0)
            both = older + recent.load()
            lost = recent.load() - (both - older)
            carried.store(0, both)
            recent.store(0, both if is_last else where(is_nan(lost), 0.0, lost))

        for query in self._queries.vectors():
            rescale = exp_nonpositive(self._carried_max.load(query) - self.row_max.load(query))
            self.rescale.store(query, rescale)
            self._carried_max.store(query, self.row_max.load(query))
            add(self.row_sum + query, self._carried_sum + query, rescale)
        for cell in self._scores.cells(self._call.value_size):
            add(cell.of(self.sums), cell.of(self._carried_results), cell.of_query(self.rescale))

    def write_results(self, sums: Matrix) -> None:
        """`sums` has a row for each query."""
        call, queries = self._call, self._queries
        sinks = queries.gather("sinks") if "sinks" in call.tensors else None
        has_logsumexp = call.frame.integer("has_logsumexp") != 0
        factors, logsumexps = self.rescale, self.row_max
        for query in self._queries.vectors():
            row_max, total = self.row_max.load(query), self.row_sum.load(query)
            factor = total.like(self.dropout.gain if self.dropout else 1.0)
            if sinks:
                sink = sinks.load(query)
                old_max, row_max = row_max, maximum(sink, row_max)
                rescale = exp_nonpositive(old_max - row_max)
                factor *= rescale
                total = total * rescale + exp_nonpositive(sink - row_max)
            factors.store(query, where(total == 0.0, 0.0, factor / total))
            with when(has_logsumexp):
                logsumexps.store(query, row_max + log(total))
        store_rows(
            sums, queries.rows_of("dst"), queries.count, call.value_size, factors.__getitem__
        )
        with when(has_logsumexp):
            row_at = queries.rows_of("logsumexp")
            for row in loop(0, queries.count):
                row_at(row)[0] = logsumexps[row]
