"""The probabilities of a tile, computed again from the logsumexp, and the scores' gradients."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from prim.desc.ops.attention.options import ABSORBING_LOGSUMEXP
from prim.impl.simd.attention.call import Call
from prim.impl.simd.attention.dropout import Dropout
from prim.impl.simd.attention.queries import Keys, Queries
from prim.impl.simd.attention.scores import (
    KEYS_AT_ONCE,
    QueriesAcross,
    as_columns,
    key_rows,
    rows_at_once,
)
from prim.impl.tiles.product import Size, multiply, store_to
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.lanes import sum_lanes
from prim.impl.vector.maths import exp_nonpositive
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.sweep import sweep
from prim.impl.vector.value import Value, minimum, muladd, where


class Step(NamedTuple):
    """Some keys, one in each part, by a vector of queries."""

    key: Value
    query: Value
    weights: Value
    """The probabilities after dropout."""
    of_scores: Value
    """The gradient after the softcap, which is also the mask's."""


def mean_gradient(call: Call, dst: Pointer, diff_dst: Pointer) -> Value:
    """The mean of the probabilities' gradients, weighted by them, is dst . diff_dst."""
    total = Var(call.vector.full(0.0))
    for column, count in sweep(call.vector, call.value_size):
        total.value = muladd(dst.load(column, count), diff_dst.load(column, count), total.value)
    return sum_lanes(total.value).lane(0)


def probability(score: Value, logsumexp: Value) -> Value:
    # The forward pass may have rounded the score differently.
    return exp_nonpositive(minimum(0.0, score - logsumexp))


class ScoreGradients:
    """For one block of queries, which lie across the lanes."""

    def __init__(self, call: Call, queries: Queries) -> None:
        self._call = call
        self._queries = queries
        self.scores = QueriesAcross(call, queries, keeps_slopes=True)
        self._dropout = Dropout(call, queries) if call.options.has_dropout else None
        self._values = queries.matrix_of("value")
        self._value_tile = call.new_tile(call.value_size)
        self.tile = call.new_tile()
        """The gradient of the probabilities after dropout."""
        dst, diff_dst = queries.rows_of("dst"), queries.rows_of("diff_dst")
        self.diff_dst_rows = call.packing.pack_along(
            diff_dst, call.new_tile(call.value_size), queries.padded, call.value_size
        )
        self._diff_dst_columns = as_columns(call, self.diff_dst_rows, queries, call.value_size)
        self._means = call.new_table()
        self._logsumexps = queries.gather("logsumexp")
        for row in loop(0, queries.padded):
            self._means[row] = mean_gradient(call, dst(row), diff_dst(row))
            with when((self._logsumexps[row] == -math.inf) | (row >= queries.count)):
                self._logsumexps[row] = math.inf  # all its probabilities are then 0
        mask = call.tensors.get("mask")
        self._corrections = self._renormalise() if mask and mask.type.data_type.is_float else None

    def _renormalise(self) -> Pointer:
        """Each row's factor: 1, unless the mask may have absorbed a part of its logsumexp."""
        call, queries = self._call, self._queries
        totals = call.new_table()
        sinks = queries.gather("sinks") if "sinks" in call.tensors else None
        lowest = Var(self._logsumexps[0].like(0.0))
        for row in loop(0, queries.padded):
            totals[row] = probability(sinks[row], self._logsumexps[row]) if sinks else 0.0
            lowest.value = minimum(self._logsumexps[row], lowest.value)
        with when(lowest.value < ABSORBING_LOGSUMEXP, likely=False):
            for keys in queries.key_blocks():
                self.scores.compute(keys)
                for cell in self.scores.cells(keys.count):
                    term = probability(
                        cell.of(self.scores.tile).load(), cell.of_query(self._logsumexps)
                    )
                    totals.store(cell.column, cell.of_query(totals) + term)
        for query in loop(0, queries.count, call.vector.lanes):
            total = totals.load(query)
            is_absorbed = (self._logsumexps.load(query) < ABSORBING_LOGSUMEXP) & (total > 0.0)
            totals.store(query, where(is_absorbed, 1.0 / total, 1.0))
        return totals

    def steps(self, keys: Keys) -> Iterator[Step]:
        """Loop over the tile. Both values are 0 beyond the last key and the last query."""
        call, queries = self._call, self._queries
        self.scores.compute(keys)
        multiply(
            key_rows(call, self._values, keys, call.value_size, self._value_tile),
            self._diff_dst_columns,
            Size(keys.count, queries.count, call.packing.depth(call.value_size)),
            store_to(self.tile),
            self.scores.wishes,
        )
        for query in loop(0, queries.count, call.vector.lanes):
            logsumexp, mean = self._logsumexps.load(query), self._means.load(query)
            for key in loop(0, keys.count, KEYS_AT_ONCE):
                plain = probability(rows_at_once(self.scores.tile, key, query), logsumexp)
                if self._corrections:
                    plain *= self._corrections.load(query)
                weights = plain
                of_weights = rows_at_once(self.tile, key, query)
                if self._dropout:
                    is_kept = self._dropout.keeps_of_keys(keys.start + key, KEYS_AT_ONCE, query)
                    weights = where(is_kept, plain * self._dropout.gain, 0.0)
                    of_weights = where(is_kept, of_weights * self._dropout.gain, 0.0)
                of_scores = where(plain == 0.0, 0.0, plain * (of_weights - mean))
                yield Step(key, query, weights, of_scores)
