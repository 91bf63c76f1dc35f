"""A tile of scores: the product of queries and keys, capped, and with the hidden ones at -inf."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prim.impl.simd.attention.call import Call
from prim.impl.simd.attention.mask import load_bias
from prim.impl.simd.attention.queries import Keys, Queries
from prim.impl.tiles.matrix import Matrix, rounded_up
from prim.impl.tiles.packing import read_down, transpose
from prim.impl.tiles.prefetch import Streaming, Wishes
from prim.impl.tiles.product import (
    Size,
    multiply,
    multiply_by_transpose,
    passes_of_few_rows,
    store_to,
)
from prim.impl.vector.control import Var, loop, when
from prim.impl.vector.emitter import I32
from prim.impl.vector.lanes import constants, pairwise
from prim.impl.vector.maths import tanh
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Value, minimum, muladd, quick_maximum, where

KEYS_AT_ONCE = 4
"""With the queries across the lanes, a step takes so many keys."""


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
        self.slopes = call.new_tile() if keeps_slopes and call.options.has_softcap else None
        """The softcap's derivative at each score."""
        self._key_matrix = queries.matrix_of("key")
        self._key_tile = call.new_tile(call.head_size)
        self._bias_tile = call.new_tile() if "mask" in call.tensors else self.tile
        self.query_rows = call.packing.pack_along(
            queries.rows_of("query"),
            call.new_tile(call.head_size),
            queries.padded,
            call.head_size,
        )
        self._factor = call.scale
        if call.options.has_softcap:
            self._factor = call.scale / call.number("softcap").to(call.scale.element)

    def cells(self, others: Value) -> Iterator[Cell]:
        """Loop over a tile that is laid out as this one, and has so many keys or other entries."""
        raise NotImplementedError

    def _multiply(self, keys: Keys) -> None:
        raise NotImplementedError

    def _bias(self, keys: Keys) -> Matrix:
        """The mask's terms, laid out as the scores are."""
        raise NotImplementedError

    def _bias_rows(self, keys: Keys, rows: Value) -> Matrix:
        load_bias(self.queries.rows_of("mask", keys.start), self._bias_tile, rows, keys.count)
        return self._bias_tile

    def _is_cut(self, keys: Keys) -> Value:
        return keys.is_cut

    def compute(self, keys: Keys) -> None:
        self._multiply(keys)
        if self.call.options.has_softcap:
            self._cap(keys)
        if keys.is_masked is not None:
            with when(keys.is_masked):
                self._add_mask(keys)
        with when(self._is_cut(keys)):
            self._hide_by_position(keys)

    def _cap(self, keys: Keys) -> None:
        softcap = self.call.number("softcap")
        for cell in self.cells(keys.count):
            squashed = tanh(cell.of(self.tile).load())
            cell.of(self.tile).store(0, squashed * softcap)
            if self.slopes:
                cell.of(self.slopes).store(0, muladd(squashed, -squashed, 1.0))

    def _add_mask(self, keys: Keys) -> None:
        biases = self._bias(keys)
        for cell in self.cells(keys.count):
            bias = cell.of(biases).load()
            masked = where(bias == -math.inf, bias, cell.of(self.tile).load() + bias)
            cell.of(self.tile).store(0, masked)

    def _hide_by_position(self, keys: Keys) -> None:
        start, count = keys.start.to(I32), keys.count.to(I32)
        for cell in self.cells(keys.count):
            first = cell.of_query(self.queries.first_key) - start
            end = minimum(cell.of_query(self.queries.end_key) - start, count)
            is_visible = (cell.other >= first) & (cell.other < end)
            cell.of(self.tile).store(0, where(is_visible, cell.of(self.tile).load(), -math.inf))


def key_rows(call: Call, matrix: Matrix, keys: Keys, size: Value, tile: Matrix) -> Matrix:
    """Some keys or values, as the factor whose single elements are read; a copy if need be."""
    block = matrix.starting_at(keys.start)
    is_readable = block.first.data_type is call.options.real or call.options.in_pairs
    if is_readable and block.has_contiguous_rows:
        return call.packing.words(block)
    return call.packing.pack_along(block.at, tile, keys.count, size)


def key_columns(call: Call, matrix: Matrix, keys: Keys, size: Value, tile: Matrix) -> Matrix:
    """As `key_rows`, but transposed, for a product that sums over the keys."""
    if not call.options.in_pairs:
        return read_down(key_rows(call, matrix, keys, size, tile), tile, keys.count, size)
    block = matrix.starting_at(keys.start)
    return call.packing.pack_down(block.at, tile, keys.count, size).transposed()


def as_columns(call: Call, rows: Matrix, queries: Queries, size: Value) -> Matrix:
    """A new tile with the queries across the lanes, from one that `pack_along` has filled."""
    columns = call.packing.words(call.new_tile())
    transpose(rows, columns, queries.count, call.packing.depth(size))
    return columns


class QueriesAcross(Scores):
    """A row of the tile is a key. So no sum or maximum over the keys crosses the lanes."""

    def __init__(self, call: Call, queries: Queries, keeps_slopes: bool = False) -> None:
        super().__init__(call, queries, keeps_slopes)
        self._query_columns = as_columns(call, self.query_rows, queries, call.head_size)
        self._value_matrix = queries.matrix_of("value")
        self.wishes = Wishes()
        """What this block's products prefetch."""
        self._bias_columns = call.new_tile() if "mask" in call.tensors else self.tile

    def cells(self, others: Value) -> Iterator[Cell]:
        for query in loop(0, self.queries.count, self.call.vector.lanes):
            for other in loop(0, others):
                yield Cell(other, query, other, operator.methodcaller("load", query))

    def maximum(self, keys: Keys, query: Value, earlier: Value) -> Value:
        """For a vector of queries: the largest of their scores here, and of the `earlier` ones."""
        maxima = Var(Value.join([earlier] * KEYS_AT_ONCE))
        for key in loop(0, keys.count, KEYS_AT_ONCE):
            maxima.value = quick_maximum(maxima.value, rows_at_once(self.tile, key, query))
        return pairwise(quick_maximum, maxima.value.split())

    def _multiply(self, keys: Keys) -> None:
        call = self.call
        self.key_rows = key_rows(call, self._key_matrix, keys, call.head_size, self._key_tile)
        size = Size(keys.count, self.queries.count, call.packing.depth(call.head_size))
        next_keys = self._key_matrix.starting_at(keys.start + keys.count)
        self.wishes.add(next_keys, keys.following, call.head_size)
        self.wishes.add(self._value_matrix.starting_at(keys.start), keys.count, call.value_size)
        finish = store_to(self.tile, self._factor)
        multiply(self.key_rows, self._query_columns, size, finish, self.wishes)
        spare_rows = rounded_up(keys.count, KEYS_AT_ONCE) - keys.count
        self.tile.starting_at(keys.count).fill(-math.inf, spare_rows, self.queries.count)

    def _bias(self, keys: Keys) -> Matrix:
        padded = self.queries.padded  # the backward pass sums over the padding lanes too
        transpose(self._bias_rows(keys, padded), self._bias_columns, padded, keys.count)
        return self._bias_columns


def rows_at_once(tile: Matrix, first: Value, column: Value, count: int = KEYS_AT_ONCE) -> Value:
    """One vector from each of some rows, as the parts of a value."""
    return Value.join(tile.at(first + line, column).load() for line in range(count))


class KeysAcross(Scores):
    """A row of the tile is a query. The lanes after the last key are hidden."""

    def cells(self, others: Value) -> Iterator[Cell]:
        lanes = self.call.vector.lanes
        for query in loop(0, self.queries.count):
            for first in loop(0, others, lanes):
                other = constants(I32, range(lanes)) + first
                yield Cell(query, first, other, operator.itemgetter(query))

    def _multiply(self, keys: Keys) -> None:
        call = self.call
        block = self._key_matrix.starting_at(keys.start)
        if call.options.has_whole_vectors and block.has_contiguous_rows:
            key_rows = call.packing.words(block)
        else:
            key_rows = call.packing.pack_along(block.at, self._key_tile, keys.count, call.head_size)
        size = Size(self.queries.count, keys.count, call.packing.depth(call.head_size))
        passes = passes_of_few_rows(self.queries.count)
        following = Streaming(block.starting_at(keys.count), call.head_size, passes)
        finish = store_to(self.tile, self._factor)
        multiply_by_transpose(self.query_rows, key_rows, size, finish, following)

    def _bias(self, keys: Keys) -> Matrix:
        return self._bias_rows(keys, self.queries.count)

    def _is_cut(self, keys: Keys) -> Value:
        return keys.is_cut | (keys.count % self.call.vector.lanes != 0)
