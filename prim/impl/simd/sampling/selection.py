"""Finds a filter's threshold in time that is linear in the row, whatever its values.

1. One pass measures how much of the row lies within each of a few distances below its maximum.
   The nearest distance that holds enough for the filter is chosen, and the rest is dropped.
2. A histogram of the remaining entries' bits shows which bin holds the threshold. The other bins
   are dropped, and this repeats until all the remaining entries are equal.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from prim.codegen.vector.compress import compress
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.emitter import I64, width
from prim.codegen.vector.lanes import across, max_lanes
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, count_zeros, intrinsic, maximum, minimum, where
from prim.codegen.vector.widths import UNROLL
from prim.desc.data_type import DataType
from prim.impl.simd.sampling.row import HeldRow, Run, find_target

MOST_BIN_BITS = 11
_FEWEST_BIN_BITS = 4
_DISTANCES = (10.0, 6.5, 3.0)


class Candidates(NamedTuple):
    """The entries among which the threshold lies."""

    run: Run
    low: Value
    high: Value


class Selection:
    def __init__(self, row: HeldRow, buffer: Pointer, histogram: Pointer) -> None:
        self._row = row
        self._vector = row.vector
        self._buffer = buffer
        self._histogram = histogram

    def threshold(
        self, floor: Value, measure: Callable[[Value], Value], needed: Callable[[Value], Value]
    ) -> Value:
        """The highest threshold at or above which the entries' `measure` adds up to what is needed.

        Only the entries from `floor` up count. `needed` is given their total.
        """
        row = self._row
        levels = [maximum(row.below_max(distance), floor) for distance in _DISTANCES]
        total, *at_levels = self._measure_levels(floor, levels, measure)
        target = Var(needed(total))
        bound = floor
        for level, amount in zip(levels, at_levels, strict=True):
            bound = where(amount >= target.value, level, bound)
        first = self._between(row.run, bound, row.row_max)
        size, low, high = Var(first.run.size), Var(first.low), Var(first.high)
        for _ in loop(0, width(self._vector.element) // _FEWEST_BIN_BITS):
            with when(low.value < high.value):
                left = Candidates(Run(self._buffer, size.value), low.value, high.value)
                left = self._narrowed(left, measure, target)
                size.value = left.run.size
                low.value = left.low
                high.value = left.high
        return low.value

    def _measure_levels(
        self, floor: Value, levels: list[Value], measure: Callable[[Value], Value]
    ) -> list[Value]:
        """The totals from the floor up, and from each level up."""

        def terms(z: Value) -> list[Value]:
            amounts = measure(z)
            return [where(z >= level, amounts, 0.0) for level in (floor, *levels)]

        totals = [Var(0.0) for _ in range(1 + len(levels))]
        for start in loop(0, self._row.run.size, self._row.block_size):
            sums = self._row.block_sums(start, floor, terms, len(totals))
            for total, amount in zip(totals, sums, strict=True):
                total.value += amount
        return [total.value for total in totals]

    def _between(self, run: Run, low: Value, high: Value) -> Candidates:
        """The run's values from `low` to `high`. The run may lie in the scratch that it fills."""
        size = Var(0)
        lowest = Var(self._vector.full(math.inf))
        highest = Var(self._vector.full(-math.inf))
        for step in run.steps():
            for z in step.split():
                packed, count = compress(z, (z >= low) & (z <= high))
                self._buffer.store(size.value, packed)
                size.value += count
        kept = Run(self._buffer, size.value)
        kept.pad()
        for step in kept.steps():
            for z in step.split():
                lowest.value = minimum(where(z > -math.inf, z, math.inf), lowest.value)
                highest.value = maximum(z, highest.value)
        return Candidates(
            kept, across(minimum, lowest.value).lane(0), max_lanes(highest.value).lane(0)
        )

    def _narrowed(
        self, left: Candidates, measure: Callable[[Value], Value], target: Var
    ) -> Candidates:
        """The candidates in the threshold's bin. What lies above them is taken off the target."""
        highest = _ordered(left.high.bits)
        span = (highest - _ordered(left.low.bits)).to(I64, signed=False)
        bin_bits = minimum(maximum(_bit_length(left.run.size) - 2, _FEWEST_BIN_BITS), MOST_BIN_BITS)
        shift = maximum(_bit_length(span) - bin_bits, 0)
        bins = (span >> shift) + 1
        self._fill_histogram(
            left.run, bins, lambda z: (highest - _ordered(z.bits)) >> shift, measure
        )

        # Rounding may leave the target just out of reach. The last bin with anything then serves.
        chosen = find_target(self._histogram, bins, target.value, _needs_more)
        target.value = chosen.rest

        nearest = chosen.place << shift
        furthest = intrinsic("umin", nearest | ((shift.like(1) << shift) - 1), span)
        low, high = (
            _ordered(highest - each.to(highest.element)).view(left.high.element)
            for each in (furthest, nearest)
        )
        return self._between(left.run, low, high)

    def _fill_histogram(
        self,
        run: Run,
        bins: Value,
        bin_of: Callable[[Value], Value],
        measure: Callable[[Value], Value],
    ) -> None:
        for number in loop(0, bins):
            self._histogram[number] = 0.0
        lanes = UNROLL * self._vector.lanes
        index_type = DataType.s32 if self._vector.data_type is DataType.f32 else DataType.s64
        bin_indices = Pointer.stack(self._vector.of(index_type), lanes)
        amounts = Pointer.stack(self._vector.of(DataType.f64), lanes, self._vector.data_type)
        for z in run.steps():
            is_entry = z > -math.inf
            bin_indices.write(0, where(is_entry, bin_of(z), 0))
            amounts.write(0, where(is_entry, measure(z), 0.0))
            for first in loop(0, lanes, UNROLL):
                for lane in range(UNROLL):
                    self._histogram[bin_indices[first + lane]] += amounts[first + lane]


def _needs_more(passed: Value, target: Value) -> Value:
    return (passed < target) | (passed == 0.0)


def _ordered(bits: Value) -> Value:
    """A float's bits as an integer that rises with it. The same turns such an integer back.

    Both zeros give 0, so that no bin's bound falls between two values that compare equal.
    """
    sign_bit = -(2 ** (width(bits.element) - 1))
    return where(bits < 0, sign_bit - bits, bits)


def _bit_length(x: Value) -> Value:
    return 64 - count_zeros(x, leading=True)
