"""The maths of one row, for any float type and stride.

Numba has no 16-bit floats, so a bf16 row arrives as uint16 and an f16 row as int16. An argument
called `one` is 1 in the type of the arithmetic, f32 or f64. Python's own floats are f64, and would
halve the speed of an f32 loop. `sharpness`, of the same type, is 1 / temperature.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import overload, register_jitable

from prim.interop.numba import (
    bf16_to_f32,
    exp,
    exp_nonpositive,
    f16_to_f32,
    f32_to_bf16,
    f32_to_f16,
    log,
    running_max,
    running_sum,
)

Row = np.ndarray
Real = Any
# Nothing here allocates, so it can do without Numba's reference counts, which would cost more than
# a short row's arithmetic. Unlike @njit, `register_jitable` builds no entry for calls from Python.
# A caller's `fastmath` would otherwise be inherited, and void the rules for NaN and infinity.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "fastmath": False}
inlined = register_jitable(**_OPTIONS, forceinline=True)
row_function = register_jitable(**_OPTIONS)

_BLOCK = 256  # so many terms are added in their own precision before the sum moves to f64
_STRIDED_BLOCK = 16  # a strided loop adds them one by one, and not in several lanes


def widen(element: Any, like: Real) -> Real:
    """An element of a row, in the type of the number `like`."""
    raise NotImplementedError("only for @njit code")


def narrow(value: Real, dtype: Any) -> Any:
    """A value as an element of a row of this type."""
    raise NotImplementedError("only for @njit code")


@overload(widen, strict=False)
def _(element: Any, like: Any) -> Any:
    convert = {numba.uint16: bf16_to_f32, numba.int16: f16_to_f32}.get(element, element)
    return lambda element, like: type(like)(convert(element))


@overload(narrow, strict=False)
def _(value: Any, dtype: Any) -> Any:
    convert = {numba.uint16: f32_to_bf16, numba.int16: f32_to_f16}.get(dtype.dtype, dtype.dtype)
    return lambda value, dtype: convert(value)


@inlined
def block_size(row: Row) -> int:
    return _BLOCK if row.strides[0] == row.itemsize else _STRIDED_BLOCK


@inlined
def block(row: Row, start: int) -> range:
    """The indices of one block. Being unsigned, they need no test for counting from the end."""
    return range(np.uint64(start), np.uint64(min(start + block_size(row), row.size)))


@inlined
def leading_bits(term: Real) -> Real:
    """A term from 0 to 1, rounded so coarsely that a block of them adds up without error.

    The remainders are summed apart, where a large term cannot swallow the small ones.
    """
    largest_sum = type(term)(_BLOCK)
    return (term + largest_sum) - largest_sum


@inlined
def half_distance(x: Real, top: Real) -> Real:
    """(x - top) / 2, which cannot overflow as the whole distance can."""
    half = type(top)(0.5)
    return x * half - top * half


@inlined
def largest(row: Row, like: Real) -> Real:
    """It leaves out a NaN, which then spoils the sum."""
    top = type(like)(-np.inf)
    for index in range(row.size):
        top = running_max(top, widen(row[index], like))
    return top


@inlined
def log_total(row: Row, top: Real, sharpness: Real) -> float:
    """log(sum(exp((x - top) * sharpness))), which is accurate even if the sum is close to 1."""
    real = type(top)
    excess = -1.0
    remainders = 0.0
    for start in range(0, row.size, block_size(row)):
        block_leading = real(0)
        block_remainders = real(0)
        for index in block(row, start):
            term = exp_nonpositive((widen(row[index], top) - top) * sharpness)
            leading = leading_bits(term)
            block_leading = running_sum(block_leading, leading)
            block_remainders = running_sum(block_remainders, term - leading)
        excess += block_leading
        remainders += block_remainders
    excess += remainders
    return log(real(excess + 1)) if excess > 0.5 else math.log1p(excess)


@row_function
def softmax(x: Row, y: Row, sharpness: Real) -> None:
    """For a y of f32 or f64, which has room for the exponentials."""
    softmax_through(x, y, y, sharpness)


@inlined
def softmax_through(x: Row, exponentials: Row, y: Row, sharpness: Real) -> None:
    top = largest(x, sharpness)
    total = 0.0
    for start in range(0, x.size, block_size(x)):
        block_leading = type(top)(0)
        block_remainders = type(top)(0)
        for index in block(x, start):
            exponential = exp_nonpositive((widen(x[index], top) - top) * sharpness)
            exponentials[index] = exponential
            leading = leading_bits(exponential)
            block_leading = running_sum(block_leading, leading)
            block_remainders = running_sum(block_remainders, exponential - leading)
        total += np.float64(block_leading) + block_remainders
    factor = type(top)(1 / total)
    for index in range(x.size):
        y[index] = narrow(exponentials[index] * factor, y.dtype)


@row_function
def log_softmax(x: Row, y: Row, sharpness: Real) -> None:
    top = largest(x, sharpness)
    shift = type(top)(log_total(x, top, sharpness))
    for index in range(x.size):
        half = half_distance(widen(x[index], top), top)
        y[index] = narrow(half * (sharpness + sharpness) - shift, y.dtype)


@inlined
def logsumexp(x: Row, one: Real) -> Real:
    top = largest(x, one)
    if math.isfinite(top):
        return type(one)(top + log_total(x, top, one))
    for index in range(x.size):
        if math.isnan(widen(x[index], one)):
            return type(one)(np.nan)
    return top


@row_function
def logsumexp_into(x: Row, result: Row, one: Real) -> None:
    result[0] = logsumexp(x, one)


@row_function
def softmax_backward(y: Row, gradient: Row, result: Row, sharpness: Real) -> None:
    """It works on half the gradient, so that no difference of two floats overflows."""
    real = type(sharpness)
    total = 0.0
    for index in range(y.size):
        total = running_sum(total, widen(y[index], total) * widen(gradient[index], total))
    correction = real(total)
    for index in range(y.size):
        half = half_distance(widen(gradient[index], correction), correction)
        result[index] = narrow(widen(y[index], half) * half * (sharpness + sharpness), result.dtype)


@row_function
def log_softmax_backward(y: Row, gradient: Row, result: Row, sharpness: Real) -> None:
    real = type(sharpness)
    total = 0.0
    for index in range(y.size):
        total = running_sum(total, widen(gradient[index], total) / 2)
    half_total = real(total)
    for index in range(y.size):
        p = exp(widen(y[index], half_total))
        half = widen(gradient[index], p) * real(0.5) - p * half_total
        result[index] = narrow(half * (sharpness + sharpness), result.dtype)


class RowLoss(NamedTuple):
    top: Real
    log_total: float
    half_loss: float
    """Half of -log(p) at the label. A mean may be in range when one of its terms is not."""


@row_function
def loss(x: Row, label: int, one: Real) -> RowLoss:
    top = largest(x, one)
    shift = log_total(x, top, one)
    return RowLoss(top, shift, shift / 2 - half_distance(widen(x[label], one), top))


@row_function
def loss_gradient(x: Row, result: Row, label: int, top: Real, shift: Real, factor: Real) -> None:
    """(p - onehot(label)) * factor, from the logits and their `RowLoss`."""
    # At the label it has a formula of its own, which keeps a tiny gradient exact.
    own = math.expm1(widen(x[label], top) - top - shift) * factor
    factor *= exp(-shift)
    for index in range(x.size):
        result[index] = narrow(exp_nonpositive(widen(x[index], top) - top) * factor, result.dtype)
    result[label] = narrow(own, result.dtype)


@row_function
def loss_gradient_from_probabilities(p: Row, result: Row, label: int, factor: Real) -> None:
    own = (widen(p[label], factor) - 1) * factor
    for index in range(p.size):
        result[index] = narrow(widen(p[index], factor) * factor, result.dtype)
    result[label] = narrow(own, result.dtype)
