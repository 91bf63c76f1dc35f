"""The online softmax of a block of queries, and the results that it ends in."""

from collections.abc import Iterator

from prim.impl.simd.attention.dropout import Dropout
from prim.impl.simd.attention.scores import Scores
from prim.impl.tiles.matrix import Matrix
from prim.impl.tiles.packing import store_rows
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.maths import exp_nonpositive, log
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Value, is_nan, maximum, where

_BLOCKS_PER_CARRY = 32


class RunningSoftmax:
    """For each query: the largest score so far, `top`, and two sums of exp(score - top).

    `sums` weighs the values by those, and is laid out as the scores are. `total` is their sum. So
    that the error does not grow with the keys, both move to a second level every so often, and only
    the rounding error of that addition stays behind.
    """

    def __init__(self, scores: Scores, columns: Value | int) -> None:
        call = self._call = scores.call
        self._scores = scores
        self._queries = scores.queries
        self.dropout = Dropout(call, scores.queries) if call.options.has_dropout else None
        self.top, self.total, self._carried_top, self._carried_total = (
            call.new_table() for _ in range(4)
        )
        self.shrink = call.new_table()
        """What the latest rise of `top` multiplies the older sums by."""
        self.sums = call.new_tile(columns)
        self._carried_sums = call.new_tile(columns)
        self._blocks = Var(0)
        self.reset()

    def _vectors_of_queries(self) -> Iterator[Value]:
        return loop(0, self._queries.count, self._call.vector.lanes)

    def reset(self) -> None:
        for query in self._vectors_of_queries():
            self.top.store(query, self._call.lowest)
            self.total.store(query, 0.0)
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

        def add(recent: Pointer, carried: Pointer, shrink: Value) -> None:
            older = where(has_carried, carried.load() * shrink, 0.0)
            both = older + recent.load()
            lost = recent.load() - (both - older)
            carried.store(0, both)
            recent.store(0, both if is_last else where(is_nan(lost), 0.0, lost))

        for query in self._vectors_of_queries():
            shrink = exp_nonpositive(self._carried_top.load(query) - self.top.load(query))
            self.shrink.store(query, shrink)
            self._carried_top.store(query, self.top.load(query))
            add(self.total + query, self._carried_total + query, shrink)
        for cell in self._scores.cells(self._call.value_size):
            add(cell.of(self.sums), cell.of(self._carried_sums), cell.of_query(self.shrink))

    def write_results(self, sums: Matrix) -> None:
        """`sums` has a row for each query."""
        call, queries = self._call, self._queries
        sinks = queries.gather("sinks") if "sinks" in call.tensors else None
        factors, logsumexps = self.shrink, self.top
        for query in self._vectors_of_queries():
            top, total = self.top.load(query), self.total.load(query)
            factor = total.like(self.dropout.gain if self.dropout else 1.0)
            if sinks:
                sink = sinks.load(query)
                old_top, top = top, maximum(sink, top)
                shrink = exp_nonpositive(old_top - top)
                factor *= shrink
                total = total * shrink + exp_nonpositive(sink - top)
            factors.store(query, where(total == 0.0, 0.0, factor / total))
            if "logsumexp" in call.tensors:
                logsumexps.store(query, top + log(total))
        store_rows(
            sums, queries.rows_of("dst"), queries.count, call.value_size, factors.__getitem__
        )
        if "logsumexp" in call.tensors:
            row_at = queries.rows_of("logsumexp")
            for row in loop(0, queries.count):
                row_at(row)[0] = logsumexps[row]
