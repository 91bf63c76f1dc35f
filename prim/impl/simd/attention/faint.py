"""Skips blocks of keys that a mask hides with a large finite term, such as its type's minimum.

Such keys still count for a query that sees nothing better. So a block is left out only once a
bound on its scores shows that every one of its probabilities would round to 0.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from prim.codegen.tiles.copies import RowFinder
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.lanes import any_lane, sum_lanes
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, minimum, muladd, sqrt, where
from prim.impl.simd.attention.call import BLOCK, Call
from prim.impl.simd.attention.mask import MaskSummaries, Summary

_FAINT = -2048.0
"""The exponential of half of it is 0 in f64 too."""


class Peaks(NamedTuple):
    """What each query's scores are compared with: their maximum, or their logsumexp."""

    values: Pointer
    are_final: bool
    """If not, they rise as the blocks are visited."""


class FaintBlocks:
    """For one block of queries."""

    def __init__(
        self, call: Call, query_at: RowFinder, queries: Value, keys: Matrix, length: Value
    ) -> None:
        self._call = call
        self._query_at = query_at
        self._queries = queries
        self._keys = keys
        self._length = length
        self._query_norm = Var(call.scale.like(-1.0))

    def leave_out(
        self, summaries: MaskSummaries, first: Value, end: Value, peaks: Peaks
    ) -> Iterator[tuple[Value, Summary]]:
        """Loop over the blocks that matter. Unless the peaks are final, faint ones come last."""
        has_faint = Var(first < 0)
        for turn in loop(0, 1 if peaks.are_final else 2):
            for block in loop(first, where((turn == 0) | has_faint.value, end, first)):
                summary, ceiling = summaries.of(block)
                is_faint = (ceiling <= _FAINT) & (ceiling != -math.inf)
                has_faint.value |= is_faint
                matters = Var(turn == 0 if peaks.are_final else is_faint == (turn == 1))
                with when(matters.value & is_faint):
                    matters.value = self._may_matter(block, ceiling, peaks.values)
                with when(matters.value):
                    yield block, summary

    def _may_matter(self, block: Value, ceiling: Value, peaks: Pointer) -> Value:
        with when(self._query_norm.value < 0.0):
            self._query_norm.value = self._norm(self._query_at, self._queries)
        keys = self._keys.starting_at(block * BLOCK)
        key_norm = self._norm(keys.at, minimum(self._length - block * BLOCK, BLOCK))
        highest = ceiling / 2 + abs(self._call.scale) * self._query_norm.value * key_norm
        vector = self._call.vector
        found = Var(block < 0)
        for query in loop(0, self._queries, vector.lanes):
            is_below = peaks.load(query) > highest  # and not if either is NaN
            found.value |= any_lane(vector.first(self._queries - query) & ~is_below)
        return found.value

    def _norm(self, row_at: RowFinder, rows: Value) -> Value:
        """Of all the rows together, so it bounds that of each."""
        total = Var(self._call.vector.full(0.0))
        for row in loop(0, rows):
            start = row_at(row)
            of_row = Var(total.value.zeros())
            for column, count in sweep(self._call.vector, self._call.head_size):
                x = start.load(column, count)
                of_row.value = muladd(x, x, of_row.value)
            total.value += of_row.value
        return sqrt(sum_lanes(total.value).lane(0))
