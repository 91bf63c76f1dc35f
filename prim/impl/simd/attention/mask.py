"""Reads a mask: to tell which keys of a block it hides or leaves alone, and as a bias."""

import math
from typing import NamedTuple

import numpy as np

from prim.codegen.compiler.native import WORD
from prim.codegen.tiles.copies import RowFinder
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.tiles.tensor import ROWS
from prim.codegen.vector.control import Var, either, loop, when
from prim.codegen.vector.lanes import lane_bits
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, minimum, where
from prim.desc.data_type import DataType
from prim.impl.simd.attention.call import BLOCK, HEADS, Call

_REMEMBERED = 256
_ADDRESS, _PLACE, _VISIBLE, _CHANGED, _ENTRY_WORDS = range(5)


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
        self._data_type = mask.type.data_type
        are_rows_alike = mask.stride(ROWS) | mask.stride(HEADS) == 0
        self._first_row = where(are_rows_alike, 0, first_row)
        self._rows = where(are_rows_alike, 1, rows)
        words = Pointer.stack(call.vector, _REMEMBERED * _ENTRY_WORDS, DataType.s64)
        self._entries = words.cast(DataType.s64, WORD)

    def of(self, block: Value) -> Summary:
        entry = self._entries + block % _REMEMBERED * _ENTRY_WORDS
        address = self._row_at(block.zeros()).as_integer()
        place = self._first_row << 32 | block
        with when((entry[_ADDRESS] != address) | (entry[_PLACE] != place)):
            entry[_ADDRESS] = address
            entry[_PLACE] = place
            with either(self._call.keys < BLOCK) as (too_short, otherwise):
                with too_short:
                    entry[_VISIBLE] = entry[_CHANGED] = -1
                with otherwise:
                    entry[_VISIBLE], entry[_CHANGED] = self._scan(block)
        return Summary(entry[_VISIBLE], entry[_CHANGED])

    def _scan(self, block: Value) -> Summary:
        # The last block may be short, so it is read with some keys of the one before.
        start = minimum(block * BLOCK, self._call.keys - BLOCK)
        is_bool = self._data_type is DataType.bool
        hidden, plain = (0, 1) if is_bool else (_bits_of(-math.inf, self._data_type), 0)
        nothing = self._row_at(block.zeros()).read(start, BLOCK).bits.zeros()
        not_hidden, not_plain = Var(nothing), Var(nothing)
        for row in loop(0, self._rows):
            bits = self._row_at(row).read(start, BLOCK).bits
            not_hidden.value |= bits ^ hidden
            not_plain.value |= bits ^ plain
        extra = block * BLOCK - start
        return Summary(*(lane_bits(each.value != 0) >> extra for each in (not_hidden, not_plain)))


def _bits_of(number: float, data_type: DataType) -> int:
    return int(np.array(number, data_type.numpy).view(f"i{data_type.itemsize}"))


def load_bias(row_at: RowFinder, tile: Matrix, rows: Value, keys: Value) -> None:
    """Fill a tile with what the mask adds to the scores, which is -inf where it hides them."""
    for row in loop(0, rows):
        start = row_at(row)
        for key, count in sweep(start.vector, keys):
            bias = start.load(key, count)
            if start.data_type is DataType.bool:
                bias = where(bias != 0.0, bias.zeros(), -math.inf)
            tile.at(row).store(key, bias)
