"""A tile of scores: the product of queries and keys, capped, and with the hidden ones at -inf."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prim.codegen.compiler.frame import report_failure
from prim.codegen.elements.sites import Site
from prim.codegen.tiles.copies import transpose
from prim.codegen.tiles.matrix import Matrix, rounded_up
from prim.codegen.tiles.prefetch import PrefetchQueue, Streaming
from prim.codegen.tiles.product import Size, Store
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.emitter import I32
from prim.codegen.vector.lanes import across, any_lane, pairwise
from prim.codegen.vector.maths import LN2, exp2, exp_nonpositive, tanh
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, minimum, muladd, quick_maximum, where
from prim.impl.simd.attention.call import BLOCK, Call
from prim.impl.simd.attention.factors import KeyFactors, as_columns
from prim.impl.simd.attention.mask import load_bias
from prim.impl.simd.attention.mask_function import HIDDEN, MaskFunction
from prim.impl.simd.attention.queries import Keys, Queries
from prim.impl.simd.attention.score_function import ScoreFunction

KEYS_AT_ONCE = 4
"""With the queries across the lanes, a step takes so many keys."""
_LEAST_PENDING_SCALE = 1e-30
_LARGEST_FUSED_OFFSET = 1024.0
"""Up to here, subtracting it in the exponential's multiply-add costs less than 2^-13."""


class Cell(NamedTuple):
    """One vector of a tile that has the queries along one side."""

    row: Value
    column: Value
    other: Value
    """Its index, or each lane's, along the other side."""
    of_query: Callable[[Pointer], Value]
    """Looks its query, or each lane's, up in a table."""

    def of(self, tile: Matrix) -> Pointer:
        return tile.at(self.row, self.column)


class Scores:
    """For one block of queries. A subclass lays out the tile."""

    def __init__(self, call: Call, queries: Queries, keeps_slopes: bool = False) -> None:
        self.call = call
        self.queries = queries
        self.tile = call.new_tile()
        self.function = ScoreFunction(call, queries.indices()) if call.options.score_mod else None
        has_slopes = call.options.has_softcap or (self.function and self.function.has_slope)
        self.slopes = call.new_tile() if keeps_slopes and has_slopes else None
        """The derivative of the softcap and the score function together, at each score."""
        self._key_tile = call.new_tile(call.head_size)
        self._keys = KeyFactors(call, queries, "key", self._key_tile)
        self._bias_tile = call.new_tile() if "mask" in call.tensors else self.tile
        self.query_rows = call.packing.pack_along(
            queries.rows_of("query"),
            call.new_tile(call.head_size),
            queries.padded,
            call.head_size,
        )
        self._scale = call.scale
        if call.options.has_softcap:
            self._scale = call.scale / call.number("softcap").to(call.scale.element)
        self._pending_scale = Var(self._scale) if call.multiplier.uses_tile_registers else None
        """What the tile has yet to be multiplied by, if the product does not do that."""

    def cells(self, others: Value) -> Iterator[Cell]:
        """Loop over a tile that is laid out as this one, and has so many keys or other entries."""
        raise NotImplementedError

    def _multiply(self, keys: Keys) -> None:
        raise NotImplementedError

    def _bias(self, keys: Keys) -> Matrix:
        """The mask's terms, laid out as the scores are."""
        raise NotImplementedError

    def _sites(self, function: ScoreFunction, keys: Keys) -> Iterator[tuple[Cell, Site]]:
        """As `cells`, each with the site of the score function there."""
        raise NotImplementedError

    def _like_scores(self, by_key: Matrix) -> Matrix:
        """A view of a tile that has a row for each key, laid out as the scores are."""
        raise NotImplementedError

    def _bias_rows(self, keys: Keys, rows: Value) -> Matrix:
        row_at = self.queries.rows_of("mask")
        load_bias(self.call, row_at, keys.start, self._bias_tile, rows, keys.count)
        return self._bias_tile

    def _is_cut(self, keys: Keys) -> Value:
        return keys.is_cut

    def compute(self, keys: Keys) -> None:
        self._multiply(keys)
        if self.call.options.has_softcap:
            self._cap(keys)
        if self.function:
            self._modify(self.function, keys)
        if keys.is_masked is not None:
            with when(keys.is_masked):
                self._add_mask(keys)
        with when(self._is_cut(keys)):
            self._hide_by_position(keys)
        if self.queries.mask_function and keys.is_partial is not None:
            with when(keys.is_partial):
                self._hide_by_function(self.queries.mask_function, keys)
        if self.function:
            self._report(self.function.faults.value, self.function.fault_tile, keys)

    def scaled(self, values: Value) -> Value:
        """The scores that some of the tile's values stand for."""
        return values if self._pending_scale is None else values * self._pending_scale.value

    def _update(self, keys: Keys, new_scores: Callable[[Cell, Value], Value]) -> None:
        """One pass over the scores, which also applies any pending scale."""
        for cell in self.cells(keys.count):
            place = cell.of(self.tile)
            place.store(0, new_scores(cell, self.scaled(place.load())))
        self._note_scaled()

    def _note_scaled(self) -> None:
        if self._pending_scale:
            self._pending_scale.value = self._scale.like(1.0)

    def _cap(self, keys: Keys) -> None:
        softcap = self.call.number("softcap")

        def capped(cell: Cell, scores: Value) -> Value:
            squashed = tanh(scores)
            if self.slopes:
                cell.of(self.slopes).store(0, muladd(squashed, -squashed, 1.0))
            return squashed * softcap

        self._update(keys, capped)

    def _modify(self, function: ScoreFunction, keys: Keys) -> None:
        function.faults.value = function.faults.value.zeros()
        for cell, site in self._sites(function, keys):
            place = cell.of(self.tile)
            new, slope = function.apply(site, self.scaled(place.load()), cell.row, cell.column)
            place.store(0, new)
            if self.slopes and slope is not None:
                of_cap = cell.of(self.slopes).load() if self.call.options.has_softcap else 1.0
                cell.of(self.slopes).store(0, slope * of_cap)
        self._note_scaled()

    def _hide_by_function(self, function: MaskFunction, keys: Keys) -> None:
        verdicts = self._like_scores(function.verdicts.starting_at(keys.start % BLOCK))
        for cell in self.cells(keys.count):
            place = cell.of(self.tile)
            place.store(0, where(cell.of(verdicts).load() == HIDDEN, -math.inf, place.load()))
        self._report(function.faults.value, verdicts, keys)

    def _report(self, any_faults: Value, faults: Matrix, keys: Keys) -> None:
        """Fail for the bad indices whose keys nothing has hidden."""
        with when(any_lane(any_faults != 0), likely=False):
            found = Var(any_faults.zeros())
            for cell in self.cells(keys.count):
                is_visible = cell.of(self.tile).load() != -math.inf
                found.value |= where(is_visible, cell.of(faults).load(), 0)
            report_failure(self.call.frame, across(operator.or_, found.value).lane(0))

    def _add_mask(self, keys: Keys) -> None:
        biases = self._bias(keys)

        def masked(cell: Cell, scores: Value) -> Value:
            bias = cell.of(biases).load()
            return where(bias == -math.inf, bias, scores + bias)

        self._update(keys, masked)

    def _hide_by_position(self, keys: Keys) -> None:
        start, count = keys.start.to(I32), keys.count.to(I32)
        for cell in self.cells(keys.count):
            first = cell.of_query(self.queries.first_key) - start
            end = minimum(cell.of_query(self.queries.end_key) - start, count)
            is_visible = (cell.other >= first) & (cell.other < end)
            cell.of(self.tile).store(0, where(is_visible, cell.of(self.tile).load(), -math.inf))


class QueriesAcross(Scores):
    """A row of the tile is a key. So no sum or maximum over the keys crosses the lanes."""

    def __init__(self, call: Call, queries: Queries, keeps_slopes: bool = False) -> None:
        super().__init__(call, queries, keeps_slopes)
        self._query_columns = as_columns(call, self.query_rows, queries, call.head_size)
        self._value_matrix = queries.matrix_of("value")
        self.prefetches = PrefetchQueue()
        """What this block's products prefetch."""
        self._bias_columns = call.new_tile() if "mask" in call.tensors else self.tile

    def cells(self, others: Value) -> Iterator[Cell]:
        for query in self.queries.vectors():
            for other in loop(0, others):
                yield Cell(other, query, other, operator.methodcaller("load", query))

    def _sites(self, function: ScoreFunction, keys: Keys) -> Iterator[tuple[Cell, Site]]:
        for key, query, site in function.sites.cells(keys.start, keys.count):
            yield Cell(key, query, key, operator.methodcaller("load", query)), site

    def _like_scores(self, by_key: Matrix) -> Matrix:
        return by_key

    def maximum(self, keys: Keys, query: Value, earlier: Value) -> Value:
        """For a vector of queries: the largest of their scores here, and of the `earlier` ones."""
        maxima = Var(self.call.vector.full(-math.inf, KEYS_AT_ONCE))
        for key in loop(0, keys.count, KEYS_AT_ONCE):
            maxima.value = quick_maximum(maxima.value, rows_at_once(self.tile, key, query))
        return quick_maximum(earlier, self.scaled(pairwise(quick_maximum, maxima.value.split())))

    def exponentials(
        self, keys: Keys, query: Value, offset: Value, *, is_bounded: bool
    ) -> Iterator[tuple[Value, Value]]:
        """Loop over steps of keys, each with exp(score - offset) for a vector of queries.

        Unless the scores are known to be `is_bounded` by the offset, the results are capped at 1.
        """

        def capped(exponents: Value) -> Value:
            return exponents if is_bounded else minimum(0.0, exponents)

        if self._pending_scale is None:
            for key in loop(0, keys.count, KEYS_AT_ONCE):
                yield key, exp_nonpositive(capped(rows_at_once(self.tile, key, query) - offset))
            return
        # Beside such fast products each instruction here counts. So one multiply-add applies the
        # scale, the offset and the change of base, unless the offset is too large for that.
        slope = Var(self._pending_scale.value)
        intercept = Var(-offset)
        with when(any_lane(abs(offset) > _LARGEST_FUSED_OFFSET), likely=False):
            for key in loop(0, keys.count):
                place = self.tile.at(key, query)
                place.store(0, self.scaled(place.load()) - offset)
            slope.value = slope.value.like(1.0)
            intercept.value = offset.zeros()
        terms = slope.value * (1 / LN2), intercept.value * (1 / LN2)
        for key in loop(0, keys.count, KEYS_AT_ONCE):
            exponents = capped(muladd(rows_at_once(self.tile, key, query), *terms))
            yield key, exp2(exponents, is_for_bf16=self.call.options.has_rough_exp)

    def _multiply(self, keys: Keys) -> None:
        call = self.call
        self.key_rows = self._keys.rows(keys)
        next_keys = self._keys.matrix.starting_at(keys.start + keys.count)
        self.prefetches.add(next_keys, keys.following, call.head_size)
        self.prefetches.add(self._value_matrix.starting_at(keys.start), keys.count, call.value_size)
        call.multiplier.multiply(
            self.key_rows,
            self._query_columns,
            Size(keys.count, self.queries.count, call.head_size),
            Store(self.tile, None if self._pending_scale else self._scale),
            self.prefetches,
        )
        if self._pending_scale:
            self._pending_scale.value = self._scale
            # Only a positive scale keeps the order of the scores, and keeps -inf as it is.
            with when(self._scale < _LEAST_PENDING_SCALE, likely=False):
                self._update(keys, lambda _, scores: scores)
        spare_rows = rounded_up(keys.count, KEYS_AT_ONCE) - keys.count
        self.tile.starting_at(keys.count).fill(-math.inf, spare_rows, self.queries.count)

    def _bias(self, keys: Keys) -> Matrix:
        padded = self.queries.padded  # the backward pass sums over the padding lanes too
        transpose(self._bias_rows(keys, padded), self._bias_columns, padded, keys.count)
        return self._bias_columns


def rows_at_once(tile: Matrix, first: Value, column: Value) -> Value:
    """One vector from each of a step's rows, as the parts of a value."""
    return Value.join(tile.at(first + line, column).load() for line in range(KEYS_AT_ONCE))


class KeysAcross(Scores):
    """A row of the tile is a query. The lanes after the last key are hidden."""

    def __init__(self, call: Call, queries: Queries) -> None:
        super().__init__(call, queries)
        if call.multiplier.uses_tile_registers:
            self._query_columns = as_columns(call, self.query_rows, queries, call.head_size)

    def cells(self, others: Value) -> Iterator[Cell]:
        for query in loop(0, self.queries.count):
            for first in loop(0, others, self.call.vector.lanes):
                yield Cell(query, first, self.call.lane_numbers + first, operator.itemgetter(query))

    def _sites(self, function: ScoreFunction, keys: Keys) -> Iterator[tuple[Cell, Site]]:
        queries = self.queries
        for cell in self.cells(keys.count):
            head, query = queries.head[cell.row], queries.query[cell.row]
            yield cell, function.sites.of_keys(keys.start + cell.column, head=head, query=query)

    def _like_scores(self, by_key: Matrix) -> Matrix:
        return by_key.transposed()

    def _multiply(self, keys: Keys) -> None:
        call = self.call
        block = self._keys.matrix.starting_at(keys.start)
        passes = call.multiplier.passes(self.queries.count)
        following = Streaming(block.starting_at(keys.count), call.head_size, passes)
        if self._pending_scale:
            # Only the first factor can be read in place, and the scores are less to transpose.
            by_key = call.new_tile()
            size = Size(keys.count, self.queries.count, call.head_size)
            factors = self._keys.rows(keys), self._query_columns
            call.multiplier.multiply(*factors, size, Store(by_key), following)
            transpose(by_key, self.tile, keys.count, self.queries.count)
            self._pending_scale.value = self._scale
            self._update(keys, lambda _, scores: scores)
            return
        if call.options.has_whole_vectors and block.has_contiguous_rows:
            key_rows = call.packing.words(block)
        else:
            key_rows = call.packing.pack_along(block.at, self._key_tile, keys.count, call.head_size)
        size = Size(self.queries.count, keys.count, call.head_size)
        target = Store(self.tile, self._scale)
        call.multiplier.multiply_by_transpose(self.query_rows, key_rows, size, target, following)

    def _bias(self, keys: Keys) -> Matrix:
        return self._bias_rows(keys, self.queries.count)

    def _is_cut(self, keys: Keys) -> Value:
        return keys.is_cut | (keys.count % self.call.vector.lanes != 0)
