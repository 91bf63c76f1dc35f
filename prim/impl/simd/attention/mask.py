"""Reads a mask: to tell which keys of a block it hides or leaves alone, and as a bias.

The mask's type and layout are run-time values, so that one kernel serves every mask.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prim.codegen.compiler.native import WORD
from prim.codegen.tiles.copies import RowFinder
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.tiles.tensor import ROWS
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.lanes import across, lane_bits
from prim.codegen.vector.pointer import Pointer, copy_elements
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, ValueLike, as_value, maximum, minimum, where
from prim.desc.data_type import DataType
from prim.impl.simd.attention.call import BLOCK, HEADS, Call

_REMEMBERED = 256
_ADDRESS, _PLACE, _VISIBLE, _CHANGED, _CEILING, _ENTRY_WORDS = range(6)


class Summary(NamedTuple):
    """Each has one bit for each key of a block. A bit may be set without need."""

    visible: Value
    """Some query sees the key."""
    changed: Value
    """For some query, the mask is not True, or not 0."""


def within(bits: Value, start: Value, stop: Value) -> Value:
    """The bits from `start`, which is below 64, to `stop`, which is above 0."""
    return (bits >> start << start) << (BLOCK - stop) >> (BLOCK - stop)


class MaskSummaries:
    """Those of one block of queries. A worker remembers the latest, for the other heads."""

    def __init__(self, call: Call, row_at: RowFinder, first_row: Value, rows: Value) -> None:
        self._call = call
        self._row_at = row_at
        mask = call.tensors["mask"]
        are_rows_alike = mask.stride(ROWS) | mask.stride(HEADS) == 0
        self._first_row = where(are_rows_alike, 0, first_row)
        self._rows = where(are_rows_alike, 1, rows)
        words = Pointer.stack(call.vector, _REMEMBERED * _ENTRY_WORDS, DataType.s64)
        self._entries = words.cast(DataType.s64, WORD)

    def of(self, block: Value) -> tuple[Summary, Value]:
        """Also gives the block's largest term if all its terms are negative, and else 0."""
        entry = self._entries + block % _REMEMBERED * _ENTRY_WORDS
        ceiling = (entry + _CEILING).cast(self._call.options.real, self._call.vector)
        address = self._row_at(block.zeros()).as_integer()
        place = self._first_row << 32 | block
        with when((entry[_ADDRESS] != address) | (entry[_PLACE] != place)):
            entry[_ADDRESS] = address
            entry[_PLACE] = place
            entry[_VISIBLE] = entry[_CHANGED] = -1
            ceiling[0] = 0.0
            with when(self._call.keys >= BLOCK):
                self._scan(block, entry, ceiling)
        return Summary(entry[_VISIBLE], entry[_CHANGED]), ceiling[0]

    def _scan(self, block: Value, entry: Pointer, ceiling: Pointer) -> None:
        # The last block may be short, so it is read with some keys of the one before.
        start = minimum(block * BLOCK, self._call.keys - BLOCK)
        for data_type, row_at in _typed_rows(self._call, self._row_at, start, BLOCK):
            is_bool = data_type is DataType.bool
            hidden, plain = (0, 1) if is_bool else (_bits_of(-math.inf, data_type), 0)
            first = row_at(block.zeros()).read(0, BLOCK).bits
            least, most = Var(first), Var(first)
            for row in loop(1, self._rows):
                bits = row_at(row).read(0, BLOCK).bits
                least.value = minimum(least.value, bits)
                most.value = maximum(most.value, bits)
            for word, usual in ((_VISIBLE, hidden), (_CHANGED, plain)):
                differs = (least.value != usual) | (most.value != usual)
                entry[word] = lane_bits(differs) >> (block * BLOCK - start)
            if not is_bool:
                # As integers, the floats from -0 to -inf come first, in that order.
                with when(across(maximum, most.value).lane(0) <= hidden):
                    largest = Pointer.stack(self._call.vector, 1, data_type)
                    largest.write(0, across(minimum, least.value).lane(0))
                    ceiling[0] = largest[0]


def _bits_of(number: float, data_type: DataType) -> int:
    return int(np.array(number, data_type.numpy).view(f"i{data_type.itemsize}"))


def load_bias(
    call: Call, row_at: RowFinder, first_key: Value, tile: Matrix, rows: Value, keys: Value
) -> None:
    """Fill a tile with what the mask adds to the scores, which is -inf where it hides them."""
    for data_type, typed_row_at in _typed_rows(call, row_at, first_key, keys):
        for row in loop(0, rows):
            start = typed_row_at(row)
            for key, count in sweep(call.vector, keys):
                bias = start.load(key, count)
                if data_type is DataType.bool:
                    bias = where(bias != 0.0, bias.zeros(), -math.inf)
                tile.at(row).store(key, bias)


def _typed_rows(
    call: Call, row_at: RowFinder, first_key: Value, keys: ValueLike
) -> Iterator[tuple[DataType, RowFinder]]:
    """Branch on the mask's type. `row_at` finds rows as bytes."""

    def contiguous(data_type: DataType, row: Value) -> Pointer:
        start = row_at(row) + first_key
        address = Var(start.as_integer())
        with when(as_value(start.stride) != data_type.itemsize, likely=False):
            copy = Pointer.stack(call.vector, BLOCK, data_type)
            copy_elements(
                start.cast(data_type).every(start.stride // data_type.itemsize), copy, keys
            )
            address.value = copy.as_integer()
        return Pointer.at(address.value, data_type, call.vector)

    for number, data_type in enumerate(call.options.mask_types):
        with when(call.frame.integer("mask_type") == number):
            yield data_type, functools.partial(contiguous, data_type)
