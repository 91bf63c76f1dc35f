"""NumPy's functions on vectors, with NumPy's special values."""

import math
import operator
from collections.abc import Callable

from prim.impl.vector import maths
from prim.impl.vector.value import Value, is_nan, maximum_or_nan, minimum_or_nan, sqrt, where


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


ON_NUMBERS: dict[str, Callable[..., Value]] = {
    "power": power,
    "array_power": array_power,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "positive": lambda x: x,
    "absolute": abs,
    "exp": maths.exp,
    "expm1": maths.expm1,
    "log": maths.log,
    "log1p": maths.log1p,
    "sqrt": sqrt,
    "tanh": maths.tanh,
    "square": lambda x: x * x,
    "maximum": maximum_or_nan,
    "minimum": minimum_or_nan,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "isfinite": lambda x: abs(x) < math.inf,
    "isnan": is_nan,
}
ON_BOOLEANS: dict[str, Callable[..., Value]] = {
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "invert": operator.invert,
}


class Divisor:
    """Divides by a per-row value with two multiplications, several times faster than a division."""

    def __init__(self, divisor: Value) -> None:
        # A power of two keeps the reciprocal of a huge or a tiny divisor in the normal range.
        small = where(abs(divisor) < 2.0**-100, divisor.like(2.0**64), 1.0)
        self.scale = where(abs(divisor) > 2.0**100, 2.0**-64, small)
        self.reciprocal = 1.0 / (divisor * self.scale)
