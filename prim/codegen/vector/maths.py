"""exp, log and their kin, and powers, on f32 and f64 vectors or scalars."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prim.codegen.vector import x86
from prim.codegen.vector.convert import round_even, rounder
from prim.codegen.vector.emitter import F32, F64, I32, can
from prim.codegen.vector.lanes import lookup_in_memory
from prim.codegen.vector.value import (
    Value,
    ValueLike,
    is_whole_vector,
    maximum,
    minimum,
    muladd,
    quick_maximum,
    sqrt,
    where,
    with_sign_of,
)
from prim.desc.data_type import DataType
from prim.engine.tiers import Can

LN2 = math.log(2)
# ln 2 in two parts. The first ends in enough zero bits that its multiples are exact.
_LN2_PARTS = {
    32: (0.693145751953125, 1.4286068203094173e-06),
    64: (0.6931471803691238, 1.9082149292705877e-10),
}

# Minimax coefficients of exp(r) = 1 + c1 r + c2 r^2 + ... on |r| <= ln 2 / (2 * table size),
# keyed by the table size. With the constant term at 1, exp(0) is exact.
_F32_POLYNOMIALS = {
    1: (0.9999997, 0.49999148, 0.16667639, 0.04189816, 0.008290272),  # relative error 9e-8
    8: (1.0, 0.50006485, 0.16664296),  # 3e-8
    32: (1.0000147, 0.50000006),  # 5e-8
}
_SHORT_POLYNOMIALS = {
    DataType.bf16: (1.0001962, 0.50413454, 0.1651783),  # 1e-4: 3% of its last place
    DataType.f16: (0.9999668, 0.5000302, 0.16787592, 0.041513685),  # 3e-6: 0.6%
}
# The same for 2^r on 0 <= r < 1.
_EXP2_POLYNOMIAL = 0.6931513, 0.24016444, 0.055799916, 0.009017027, 0.0018671316  # 8e-8
_SHORT_EXP2_POLYNOMIAL = 0.6951168, 0.22764482, 0.0770672  # 9e-5
_TAYLOR = tuple(1 / math.factorial(power) for power in range(1, 14))  # 4e-18
_F64_POLYNOMIALS = {1: _TAYLOR, 16: _TAYLOR[:7], 256: _TAYLOR[:4]}


def polynomial(x: Value, coefficients: Sequence[ValueLike]) -> Value:
    """c0 + c1 x + c2 x^2 + ..."""
    if len(coefficients) > 8:  # two chains of half the length keep the FMA units busier
        first, second, *others = coefficients
        square = x * x
        rest = muladd(polynomial(square, others[1::2]), x, polynomial(square, others[::2]))
        return muladd(muladd(rest, x, second), x, first)
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = muladd(x, total, coefficient)
    return x.like(total)


class _Format(NamedTuple):
    width: int
    mantissa_bits: int
    bias: int


def _format(x: Value) -> _Format:
    return _Format(32, 23, 127) if x.element == F32 else _Format(64, 52, 1023)


def exp_nonpositive(
    x: Value,
    scale: ValueLike = 1.0,
    stored_as: DataType | None = None,
    *,
    keeps_subnormals: bool = False,
) -> Value:
    """exp(x * scale) for x <= 0 and a scalar scale from 1e-9 to 1e9. NaN stays NaN.

    In f32, results below the normal range are 0 or some subnormal, unless it `keeps_subnormals`.
    A result that is only going to be `stored_as` a 16-bit float gets a shorter polynomial.
    """
    width, mantissa_bits, bias = _format(x)
    size, coefficients = _exp_recipe(x, stored_as)
    # 2^n is built too large by the headroom, so that the last product underflows gradually.
    headroom = 600 if x.element == F64 else 25 if keeps_subnormals else 0
    bias += headroom
    terms = [math.ldexp(coefficient, -headroom) for coefficient in (1.0, *coefficients)]
    if not can(Can.FUSE_MULTIPLY_ADD):
        reduced = _reduce(maximum(-bias * LN2, x * scale), bias)
        power_of_two = reduced.rounded.bits << mantissa_bits
        return polynomial(reduced.remainder, terms) * power_of_two.view(x.element)
    # The scale goes into the constants, where it costs nothing. At the clamp the power of
    # two is exactly 0, so the -inf of a masked logit never takes the slow path of underflow.
    scales_at_once = size == 1 and not headroom and is_whole_vector(x) and can(Can.SCALE_BY_POWER)
    lowest = -(bias + mantissa_bits + 3) if scales_at_once else -bias
    x = quick_maximum((lowest * LN2) / scale, x)
    magic = rounder(x.element) + bias * size
    rounded = muladd(x, (size / LN2) * scale, magic)
    remainder = muladd(rounded - magic, (-LN2 / size) / scale, x)
    scaled = [math.prod([scale] * power, start=c) for power, c in enumerate(terms)]  # type: ignore[call-overload]
    if scales_at_once:  # on AMD this instruction only pays without a table
        return x86.scale_by_power(polynomial(remainder, scaled), rounded - magic)
    shift = mantissa_bits + 1 - size.bit_length()
    power_of_two = rounded.bits << shift
    if size > 1:
        # An entry swaps the index bits, which the shift leaves in the mantissa, for 2^(i/size).
        roots = np.exp2(np.arange(size) / size).astype(f"f{width // 8}").view(f"i{width // 8}")
        table = [int(bits) % 2**mantissa_bits - (i << shift) for i, bits in enumerate(roots)]
        lookup = lookup_in_memory if size > 2 * x.lanes else x86.lookup
        power_of_two += lookup(table, rounded.bits)
    return polynomial(remainder, scaled) * power_of_two.view(x.element)


def exp2(x: Value, *, is_for_bf16: bool) -> Value:
    """2^x in f32, for x up to about 0. A result that `is_for_bf16` gets a shorter polynomial."""
    if not (can(Can.SCALE_BY_POWER) and is_whole_vector(x)):
        return exp_nonpositive(x, LN2, DataType.bf16 if is_for_bf16 else None)
    coefficients = _SHORT_EXP2_POLYNOMIAL if is_for_bf16 else _EXP2_POLYNOMIAL
    return x86.scale_by_power(polynomial(x86.fraction(x), [1.0, *coefficients]), x)


def _exp_recipe(x: Value, stored_as: DataType | None) -> tuple[int, Sequence[float]]:
    """The size of the table of powers of two, and the polynomial that goes with it."""
    size = 1
    if x.element == F32 and stored_as in _SHORT_POLYNOMIALS:
        return size, _SHORT_POLYNOMIALS[stored_as]
    if is_whole_vector(x) and can(Can.PERMUTE_PAIRS):
        size = 2 * x.lanes
    elif is_whole_vector(x) and x.element == F32 and can(Can.PERMUTE_WORDS):
        size = x.lanes
    elif x.lanes and x.element == F64 and can(Can.FUSE_MULTIPLY_ADD):
        size = 256  # in memory
    return size, (_F32_POLYNOMIALS if x.element == F32 else _F64_POLYNOMIALS)[size]


class _Reduced(NamedTuple):
    """x = n ln 2 + remainder."""

    rounded: Value
    """A float with n plus a bias in its low bits."""
    remainder: Value


def _reduce(x: Value, bias: int) -> _Reduced:
    magic = rounder(x.element) + bias
    rounded = muladd(x, 1 / LN2, magic)
    high, low = _LN2_PARTS[_format(x).width]
    n = rounded - magic
    return _Reduced(rounded, muladd(n, -low, muladd(n, -high, x)))


def exp(x: Value) -> Value:
    """e to the power of any x."""
    _, mantissa_bits, bias = _format(x)
    x = minimum((bias + 2) * LN2, maximum(-(bias + mantissa_bits + 3) * LN2, x))
    coefficients = _F32_POLYNOMIALS[1] if x.element == F32 else _TAYLOR
    reduced = _reduce(x, 2 * bias)
    mantissa = polynomial(reduced.remainder, [1.0, *coefficients])
    # 2^n itself may be out of range, so it is applied in two halves.
    both = reduced.rounded.bits & 0xFFF
    half = both >> 1
    for exponent in (half, both - half):
        mantissa *= (exponent << mantissa_bits).view(x.element)
    return mantissa


def expm1_nonpositive(x: Value) -> Value:
    """exp(x) - 1 for x <= 0, accurate near 0."""
    return where(x > -0.3, _expm1_near_zero(x), exp_nonpositive(x) - 1.0)


def _expm1_near_zero(x: Value) -> Value:
    return x * polynomial(x, _TAYLOR[:7] if x.element == F32 else _TAYLOR)


def expm1(x: Value) -> Value:
    """exp(x) - 1 for any x, accurate near 0."""
    return where(abs(x) < 0.35, _expm1_near_zero(x), exp(x) - 1.0)


class Exponential(NamedTuple):
    exp: Value
    expm1: Value


def exp_and_expm1(x: Value) -> Exponential:
    """exp(x) and exp(x) - 1, each accurate, for x from -80 to 80."""
    _, mantissa_bits, bias = _format(x)
    reduced = _reduce(x, bias)
    scale = (reduced.rounded.bits << mantissa_bits).view(x.element)
    excess = _expm1_near_zero(reduced.remainder)
    return Exponential(muladd(excess, scale, scale), muladd(excess, scale, scale - 1.0))


def exp_beyond_linear(x: Value) -> Value:
    """exp(x) - 1 - x, for x from -0.5 to 0.5."""
    return x * x * polynomial(x, _TAYLOR[1:8] if x.element == F32 else _TAYLOR[1:])


def tanh(x: Value) -> Value:
    """The hyperbolic tangent of any x."""
    e = exp_and_expm1(maximum(-80.0, abs(x) * -2.0)).expm1
    return with_sign_of(x, e / (e + 2.0))


def _biased_exponent(x: Value) -> Value:
    """bias + e, where x / 2^e lies between sqrt(1/2) and sqrt(2)."""
    shift = x.like(1.0).bits - x.like(math.sqrt(0.5)).bits
    return (x.bits + shift) >> _format(x).mantissa_bits


def _assemble_log(biased: Value, fraction: Value, offset: ValueLike = 0.0) -> Value:
    """log(2^(e + offset) * (1 + fraction)), from the series of 2 atanh(s)."""
    width, _, bias = _format(fraction)
    s = fraction / (fraction + 2.0)
    series = polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if width == 32 else 10)])
    log_mantissa = muladd(s, muladd(series, s * s, -fraction), fraction)
    exponent = (biased.to(I32) - bias).to(fraction.element) + offset
    high, low = _LN2_PARTS[width]
    return muladd(exponent, high, muladd(exponent, low, log_mantissa))


def log(x: Value) -> Value:
    """The natural logarithm of any x."""
    _, mantissa_bits, bias = _format(x)
    subnormal = x < 2.0 ** (1 - bias)
    normal = where(subnormal, x * 2.0**64, x)
    biased = _biased_exponent(normal)
    mantissa = (normal.bits - ((biased - bias) << mantissa_bits)).view(x.element)
    result = _assemble_log(biased, mantissa - 1.0, where(subnormal, x.like(-64.0), 0.0))
    special = where(x == 0.0, -math.inf, where(x == math.inf, x, math.nan))
    return where((x > 0.0) & (x < math.inf), result, special)


def log_of_both(x: Value, less_one: Value) -> Value:
    """The logarithm of a positive normal x, accurate near 1 if `less_one` is accurately x - 1."""
    _, mantissa_bits, bias = _format(x)
    biased = _biased_exponent(x)
    mantissa = (x.bits - ((biased - bias) << mantissa_bits)).view(x.element)
    return _assemble_log(biased, where(biased == bias, less_one, mantissa - 1.0))


def log1p_nonnegative(x: Value) -> Value:
    """log(1 + x) for 0 <= x < 2^100, accurate near 0. NaN stays NaN."""
    _, mantissa_bits, bias = _format(x)
    biased = _biased_exponent(x + 1.0)
    rescale = ((2 * bias - biased) << mantissa_bits).view(x.element)
    return _assemble_log(biased, muladd(x, rescale, rescale - 1.0))


def log1p(x: Value) -> Value:
    """log(1 + x) for any x, accurate near 0."""
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded  # what the addition dropped, to first order
    is_ordinary = (rounded > 0.0) & (rounded < math.inf)
    return where(x == 0.0, x, log(rounded) + where(is_ordinary, lost, 0.0))


def power(x: Value, exponent: ValueLike) -> Value:
    """x to the power of `exponent`, with C's special cases.

    A Python number that is a small integer, or a half, costs only products or a square root.
    """
    if isinstance(exponent, Value):
        return _general_power(x, x.like(exponent))
    if exponent == 0.5:
        return sqrt(x)
    if exponent == -0.5:
        return where(x == -math.inf, 0.0, abs(1.0 / sqrt(x)))  # the root of -0 is -0
    if not (float(exponent).is_integer() and abs(exponent) <= 8):
        return _general_power(x, x.like(float(exponent)))
    factor = x if exponent > 0 else 1.0 / x
    product = x.like(1.0)
    for _ in range(abs(int(exponent))):
        product *= factor
    return product


def _general_power(x: Value, y: Value) -> Value:
    # The exponential magnifies the logarithm's error, so f32 goes through f64.
    base = abs(x).to(F64)
    magnitude = where(base == 1.0, 1.0, exp(y.to(F64) * log(base))).to(x.element)
    is_whole = round_even(y) == y
    is_odd = is_whole & (round_even(y * 0.5) != y * 0.5)
    result = where(is_odd, with_sign_of(x, magnitude), magnitude)
    is_undefined = (x < 0.0) & (x > -math.inf) & ~is_whole
    return where(y == 0.0, 1.0, where(is_undefined, math.nan, result))
