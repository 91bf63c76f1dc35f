"""Sums with twice the precision of f64, which is enough for s64."""

import math
from typing import NamedTuple

from prim.codegen.vector.convert import narrow, round_even, rounder, saturated, widen
from prim.codegen.vector.emitter import F64, I32, can
from prim.codegen.vector.value import Value, is_nan, maximum, minimum, muladd, where
from prim.desc.data_type import INTEGERS, DataType
from prim.engine.tiers import Can


class Pair(NamedTuple):
    """The number high + low."""

    high: Value
    low: Value

    @classmethod
    def of(cls, stored: Value, data_type: DataType) -> "Pair":
        if data_type is not DataType.s64:
            x = widen(stored, data_type, F64)
            return cls(x, x.like(0.0))
        upper = (stored >> 32).to(I32).to(F64) * 2.0**32
        lower = ((stored & 0xFFFFFFFF) | upper.like(2.0**52).bits).view(F64) - 2.0**52
        high = upper + lower
        return cls(high, lower - (high - upper))

    def times(self, factor: Value) -> "Pair":
        high = self.high * factor
        return Pair(high, _product_error(self.high, high.like(factor), high) + self.low * factor)

    def plus(self, other: "Pair") -> "Pair":
        total = _exact_sum(self.high, other.high)
        return Pair(total.high, total.low + (self.low + other.low))

    def stored_as(self, data_type: DataType) -> Value:
        """Rounded once to nearest even. Integers saturate, and NaN gives 0."""
        low = where(abs(self.low) < math.inf, self.low, 0.0)  # NaN if the high part is infinite
        high, low = _exact_sum(self.high, low)
        low = where(abs(high) < math.inf, low, 0.0)
        if data_type in INTEGERS:
            return saturated(_to_s64(where(is_nan(high), 0.0, high), low), data_type)
        if data_type.is_float and data_type is not DataType.f64:
            high = _to_odd(high, low)
        return narrow(high, data_type)


def _exact_sum(x: Value, y: Value) -> Pair:
    total = x + y
    of_y = total - x
    return Pair(total, (x - (total - of_y)) + (y - of_y))


def _product_error(x: Value, y: Value, product: Value) -> Value:
    if can(Can.FUSE_MULTIPLY_ADD):
        return muladd(x, y, -product)
    a = _halves(x)
    b = _halves(y)
    return a.high * b.high - product + a.high * b.low + a.low * b.high + a.low * b.low


def _halves(x: Value) -> Pair:
    """Two parts of 26 bits, whose products are exact."""
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return Pair(high, x - high)


def _to_odd(high: Value, low: Value) -> Value:
    """The neighbour with an odd last bit, which a second rounding cannot get wrong."""
    is_too_large = (low != 0.0) & ((low < 0.0) ^ (high < 0.0))
    truncated = where(is_too_large, high.bits - 1, high.bits)
    return where(low != 0.0, truncated | 1, truncated).view(F64)


def _to_s64(high: Value, low: Value) -> Value:
    limit = 2.0**63
    clamped = minimum(maximum(high, -limit), limit)
    upper = round_even(clamped * 2.0**-32)
    rest = _exact_sum(clamped - upper * 2.0**32, where(abs(high) > limit, 0.0, low))
    lower = round_even(rest.high)
    # What looks like a tie is not one if the low part leans further the same way.
    lean = rest.high - lower
    lower = where((abs(lean) == 0.5) & (lean * rest.low > 0.0), lower + lean * 2.0, lower)
    wrapped = (_small_integer(upper) << 32) + _small_integer(lower)
    wrapped = where((clamped == limit) & (lower >= 0.0), 2**63 - 1, wrapped)
    return where((clamped == -limit) & (lower < 0.0), -(2**63), wrapped)


def _small_integer(x: Value) -> Value:
    return (x + rounder(F64)).bits - x.like(rounder(F64)).bits
