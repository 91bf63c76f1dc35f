"""Functions on vectors that only row functions and post-ops need, with NumPy's special values."""

import math

from prim.codegen.vector import maths
from prim.codegen.vector.convert import round_even
from prim.codegen.vector.emitter import F32, I32
from prim.codegen.vector.erfc import erfc_nonnegative
from prim.codegen.vector.value import (
    Value,
    ValueLike,
    is_nan,
    maximum,
    minimum,
    muladd,
    sqrt,
    where,
    with_sign_of,
)

GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)
]


def power(x: Value, exponent: Value | float) -> Value:
    """As C's pow."""
    if isinstance(exponent, float) and exponent == 0.5:
        return where(x == -math.inf, math.inf, abs(sqrt(x)))
    return maths.power(x, exponent)


def array_power(x: Value, exponent: Value | float) -> Value:
    """NumPy raises an array to a single 0.5 by a square root, which differs at -inf and -0."""
    result = maths.power(x, exponent)
    if isinstance(exponent, float):
        return result
    return where((exponent == 0.5) & (x <= 0.0), where(x == 0.0, x, math.nan), result)


def exp2(x: Value) -> Value:
    """Exact at the integers."""
    mantissa_bits, bias = (23, 127) if x.element == F32 else (52, 1023)
    bounded = minimum(2.0 * bias - 2, maximum(2.0 - 2 * bias, where(is_nan(x), 0.0, x)))
    whole = round_even(bounded)
    result = maths.exp((bounded - whole) * maths.LN2)
    half = round_even(whole * 0.5)
    for exponent in (half, whole - half):  # 2^whole itself may be out of range
        biased = (exponent.to(I32) + bias).to(x.bits.element)
        result *= (biased << mantissa_bits).view(x.element)
    return where(is_nan(x), x, result)


def log2(x: Value) -> Value:
    """Never on the wrong side of an integer, so that its floor is the exponent."""
    rough = maths.log(x) * (1 / maths.LN2)
    nearest = round_even(rough)
    step = exp2(nearest)
    return where(
        x > step, maximum(nearest, rough), where(x < step, minimum(nearest, rough), nearest)
    )


def xlogy(x: Value, y: Value) -> Value:
    """0 where x is, unless y is NaN."""
    return where((x == 0.0) & (y == y), 0.0, x * maths.log(y))


def erf(x: Value) -> Value:
    near_zero = x * maths.polynomial(x * x, _ERF_SERIES[: 7 if x.element == F32 else None])
    return where(abs(x) < 0.5, near_zero, with_sign_of(x, 1.0 - erfc_nonnegative(abs(x))))


def expit(x: Value) -> Value:
    small = maths.exp_nonpositive(-abs(x), keeps_subnormals=True)
    return where(x < 0.0, small, 1.0) / (small + 1.0)


def clamp(x: Value, low: ValueLike, high: ValueLike) -> Value:
    """A quicker clip, for bounds that are not NaN."""
    return minimum(high, maximum(low, x))


def softplus(x: Value) -> Value:
    return maximum(0.0, x) + maths.log1p_nonnegative(maths.exp_nonpositive(-abs(x)))


def mish(x: Value) -> Value:
    """With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2)."""
    e = maths.exp(minimum(30.0, x))
    n = e * (e + 2.0)
    return x * (n / (n + 2.0))


def gelu_erf(x: Value) -> Value:
    tail = erfc_nonnegative(abs(x) * math.sqrt(0.5)) * 0.5
    return x * where(x < 0.0, tail, 1.0 - tail)


def gelu_tanh(x: Value) -> Value:
    logit = x * muladd(x * x, GELU_SLOPE * GELU_CUBIC, GELU_SLOPE)
    return x * (1.0 / (1.0 + maths.exp(-logit)))
