"""The probabilities of a tile, computed again from the logsumexp, and the scores' gradients."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from prim.codegen.tiles.product import Size, Store
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.lanes import sum_lanes
from prim.codegen.vector.maths import exp_nonpositive
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, maximum, muladd, where
from prim.desc.ops.attention.options import COARSE_LOGSUMEXP
from prim.impl.simd.attention.call import Call
from prim.impl.simd.attention.dropout import Dropout
from prim.impl.simd.attention.factors import KeyFactors, as_columns
from prim.impl.simd.attention.faint import Peaks
from prim.impl.simd.attention.queries import Keys, Queries
from prim.impl.simd.attention.scores import QueriesAcross, rows_at_once


class Step(NamedTuple):
    """Some keys, one in each part, by a vector of queries."""

    key: Value
    query: Value
    weights: Value
    """The probabilities after dropout."""
    diff_scores: Value
    """The gradient after the softcap, which is also the mask's."""


def mean_gradient(call: Call, dst: Pointer, diff_dst: Pointer) -> Value:
    """The mean of the probabilities' gradients, weighted by them, is dst . diff_dst."""
    total = Var(call.vector.full(0.0))
    for column, count in sweep(call.vector, call.value_size):
        total.value = muladd(dst.load(column, count), diff_dst.load(column, count), total.value)
    return sum_lanes(total.value).lane(0)


def _is_coarse(logsumexp: Value) -> Value:
    return (abs(logsumexp) > COARSE_LOGSUMEXP) & (logsumexp != math.inf)


class ScoreGradients:
    """For one block of queries, which lie across the lanes."""

    def __init__(self, call: Call, queries: Queries) -> None:
        self._call = call
        self._queries = queries
        self.scores = QueriesAcross(call, queries, keeps_slopes=True)
        self._dropout = Dropout(call, queries) if call.options.has_dropout else None
        self._values = KeyFactors(call, queries, "value", call.new_tile(call.value_size))
        self.tile = call.new_tile()
        """The gradient of the probabilities after dropout."""
        dst, diff_dst = queries.rows_of("dst"), queries.rows_of("diff_dst")
        self.diff_dst_rows = call.packing.pack_along(
            diff_dst, call.new_tile(call.value_size), queries.padded, call.value_size
        )
        self._diff_dst_columns = as_columns(call, self.diff_dst_rows, queries, call.value_size)
        self._means = call.new_table()
        self._offsets = queries.gather("logsumexp")
        self._factors = call.new_table()
        """A row's probabilities are exp(score - offset) * factor."""
        self.peaks = Peaks(self._offsets, are_final=True)
        has_coarse_row = Var(queries.count < 0)
        for row in loop(0, queries.padded):
            self._means[row] = mean_gradient(call, dst(row), diff_dst(row))
            self._factors[row] = 1.0
            with when((self._offsets[row] == -math.inf) | (row >= queries.count)):
                self._offsets[row] = math.inf  # all its probabilities are then 0
            has_coarse_row.value |= _is_coarse(self._offsets[row])
        with when(has_coarse_row.value, likely=False):
            self._renormalise()

    def _renormalise(self) -> None:
        """Replace each coarse logsumexp by the row's maximum, and a factor of 1 / its sum."""
        call, queries = self._call, self._queries
        row_max, row_sum = call.new_table(), call.new_table()
        sinks = queries.gather("sinks") if "sinks" in call.tensors else None
        for query in queries.vectors():
            sink = sinks.load(query) if sinks else call.vector.full(-math.inf)
            row_max.store(query, maximum(sink, call.lowest))
            row_sum.store(query, exp_nonpositive(sink - row_max.load(query)))
        for keys in queries.key_blocks():
            self.scores.compute(keys)
            for query in queries.vectors():
                old_max = row_max.load(query)
                new_max = self.scores.maximum(keys, query, old_max)
                total = Var(row_sum.load(query) * exp_nonpositive(old_max - new_max))
                for key in loop(0, keys.count):
                    scores = self.scores.scaled(self.scores.tile.at(key).load(query))
                    total.value += exp_nonpositive(scores - new_max)
                row_max.store(query, new_max)
                row_sum.store(query, total.value)
        for query in queries.vectors():
            logsumexp, sums = self._offsets.load(query), row_sum.load(query)
            is_replaced = _is_coarse(logsumexp) & (sums > 0.0)
            self._offsets.store(query, where(is_replaced, row_max.load(query), logsumexp))
            self._factors.store(query, where(is_replaced, 1.0 / sums, 1.0))

    def steps(self, keys: Keys) -> Iterator[Step]:
        """Loop over the tile. Both values are 0 beyond the last key and the last query."""
        call, queries = self._call, self._queries
        self.scores.compute(keys)
        call.multiplier.multiply(
            self._values.rows(keys),
            self._diff_dst_columns,
            Size(keys.count, queries.count, call.value_size),
            Store(self.tile),
            self.scores.prefetches,
        )
        for query in queries.vectors():
            offset, factor = self._offsets.load(query), self._factors.load(query)
            mean = self._means.load(query)
            # The forward pass may have rounded a score differently, so it may pass the offset.
            exponentials = self.scores.exponentials(keys, query, offset, is_bounded=False)
            for key, unnormalised in exponentials:
                plain = unnormalised * factor
                weights = plain
                diff_weights = rows_at_once(self.tile, key, query)
                if self._dropout:
                    is_kept = self._dropout.keeps_of_keys(keys.start + key, query)
                    weights = where(is_kept, plain * self._dropout.gain, 0.0)
                    diff_weights = where(is_kept, diff_weights * self._dropout.gain, 0.0)
                diff_scores = where(plain == 0.0, 0.0, plain * (diff_weights - mean))
                yield Step(key, query, weights, diff_scores)
