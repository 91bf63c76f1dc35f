"""The maths of each op, written for one row of any float type and stride.

The same code serves a bundle of rows. Then each element, and each value computed for the row, is a
vector with a lane for each row. That is why it chooses with `where` and not with `if`.

Numba has no 16-bit floats, so a bf16 row arrives as uint16 and an f16 row as int16. Two arguments
carry the type of the arithmetic, f32 or f64: `one` is 1, and `sharpness` is 1 / temperature.
Constants are converted to that type, since Python's f64 would halve the speed of an f32 loop.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic, register_jitable

from prim.interop.numba import (
    as_type_of,
    buffered,
    exp,
    exp_nonpositive,
    expm1,
    in_any_row,
    log1p,
    running_max,
    running_sum,
    scratch_for,
    where,
)

Row = Any
"""A 1-D array, or a bundle."""
Real = Any
"""A number, or for a bundle a vector of them."""

# Nothing here allocates, so it can do without Numba's reference counts, which would cost more than
# a short row's arithmetic. Unlike @njit, `register_jitable` builds no entry for calls from Python.
# A caller's `fastmath` would otherwise be inherited, and void the rules for NaN and infinity.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "fastmath": False}
inlined = register_jitable(**_OPTIONS, forceinline=True)
row_function = register_jitable(**_OPTIONS)

# A long sum is added up in blocks, so that its rounding errors do not pile up.
_BLOCK = 256
_SERIAL_BLOCK = 16  # where the terms are added one by one, and not in several lanes


@intrinsic
def block_size(_: Any, row: Any) -> Any:
    is_contiguous = isinstance(row, numba.types.Array) and row.layout == "C"
    size = _BLOCK if is_contiguous else _SERIAL_BLOCK
    return numba.intp(row), lambda context, *_: context.get_constant(numba.intp, size)


@inlined
def block(start: int, size: int, end: int) -> range:
    """The indices of one block. Being unsigned, they need no test for counting from the end."""
    return range(np.uint64(start), np.uint64(min(start + size, end)))


@inlined
def half_distance(x: Real, top: Real) -> Real:
    """(x - top) / 2, which cannot overflow as the whole distance can."""
    half = as_type_of(0.5, top)
    return x * half - top * half


@inlined
def largest(x: Row, like: Real) -> Real:
    """It leaves out a NaN, which then spoils the sum."""
    top = as_type_of(-np.inf, like)
    for index in range(x.size):
        top = running_max(top, as_type_of(x[index], like))
    return top


@inlined
def log_total(x: Row, top: Real, sharpness: Real) -> Real:
    """log(sum(exp((x - top) * sharpness))), which is accurate even if the sum is close to 1.

    Each term is split in two. The leading parts are so coarse that a block of them adds up without
    error. The remainders are summed apart, where a large term cannot swallow the small ones.
    """
    rounder = as_type_of(_BLOCK, top)
    excess = -1.0
    remainders = 0.0
    for start in range(0, x.size, block_size(x)):
        block_leading = as_type_of(0, top)
        block_remainders = as_type_of(0, top)
        for index in block(start, block_size(x), x.size):
            term = exp_nonpositive((as_type_of(x[index], top) - top) * sharpness)
            leading = (term + rounder) - rounder
            block_leading = running_sum(block_leading, leading)
            block_remainders = running_sum(block_remainders, term - leading)
        excess += block_leading
        remainders += block_remainders
    return log1p(as_type_of(excess + remainders, top))


@row_function
def softmax(x: Row, y: Row, sharpness: Real) -> None:
    """For a y of f32 or f64, which has room for the exponentials."""
    softmax_through(x, scratch_for(y), y, sharpness)


@inlined
def softmax_through(x: Row, exponentials: Row, y: Row, sharpness: Real) -> None:
    x = buffered(x)
    top = largest(x, sharpness)
    total = 0.0
    for start in range(0, x.size, block_size(x)):
        for index in block(start, block_size(x), x.size):
            exponentials[index] = exp_nonpositive((as_type_of(x[index], top) - top) * sharpness)
        # In f32 a large term would swallow the small ones. An f64 sum in the loop above would
        # halve its vectors, so it has a loop of its own.
        block_total = 0.0
        for index in block(start, block_size(x), x.size):
            block_total = running_sum(block_total, exponentials[index])
        total += block_total
    factor = as_type_of(1 / total, top)
    for index in range(x.size):
        y[index] = as_type_of(exponentials[index] * factor, y)


@row_function
def log_softmax(x: Row, y: Row, sharpness: Real) -> None:
    x = buffered(x)
    top = largest(x, sharpness)
    shift = log_total(x, top, sharpness)
    for index in range(x.size):
        half = half_distance(as_type_of(x[index], top), top)
        y[index] = as_type_of(half * (sharpness + sharpness) - shift, y)


@inlined
def logsumexp(x: Row, one: Real) -> Real:
    x = buffered(x)
    top = largest(x, one)
    result = top + log_total(x, top, one)
    is_infinite = abs(top) == as_type_of(np.inf, one)
    if in_any_row(is_infinite):  # then the result is that infinity, or a NaN from the row
        special = top
        for index in range(x.size):
            element = as_type_of(x[index], one)
            special = where(element != element, element, special)
        result = where(is_infinite, special, result)
    return result


@row_function
def logsumexp_into(x: Row, result: Row, one: Real) -> None:
    result[0] = logsumexp(x, one)


@row_function
def softmax_backward(y: Row, gradient: Row, result: Row, sharpness: Real) -> None:
    """It works on half the gradient, so that no difference of two floats overflows."""
    y = buffered(y)
    gradient = buffered(gradient)
    total = 0.0
    for index in range(y.size):
        total = running_sum(total, as_type_of(y[index], total) * as_type_of(gradient[index], total))
    correction = as_type_of(total, sharpness)
    for index in range(y.size):
        half = half_distance(as_type_of(gradient[index], correction), correction)
        p = as_type_of(y[index], half)
        result[index] = as_type_of(p * half * (sharpness + sharpness), result)


@row_function
def log_softmax_backward(y: Row, gradient: Row, result: Row, sharpness: Real) -> None:
    gradient = buffered(gradient)
    total = 0.0
    for index in range(y.size):
        total = running_sum(total, as_type_of(gradient[index], total) / 2)
    half_total = as_type_of(total, sharpness)
    for index in range(y.size):
        p = exp(as_type_of(y[index], half_total))
        half = as_type_of(gradient[index], p) * as_type_of(0.5, p) - p * half_total
        result[index] = as_type_of(half * (sharpness + sharpness), result)


@inlined
def zero_where(condition: Any, value: Real) -> Real:
    return where(condition, as_type_of(0, value), value)


@inlined
def fill_with_zeros(row: Row) -> None:
    for index in range(row.size):
        row[index] = 0


class RowLoss(NamedTuple):
    top: Real
    log_total: Real
    half_loss: Real
    """Half of -log(p) at the label, in f64. A mean may be in range when one of its terms is not."""


@row_function
def loss(x: Row, label: Any, one: Real) -> RowLoss:
    x = buffered(x)
    top = largest(x, one)
    shift = log_total(x, top, one)
    return RowLoss(top, shift, shift * 0.5 - half_distance(as_type_of(x[label], one), top))


@inlined
def store_gradient(result: Row, index: Any, gradient: Real, label: Any) -> None:
    """A negative label marks a row that is ignored. It gets zeros, even if it holds NaNs."""
    result[index] = as_type_of(zero_where(label < 0, gradient), result)


@row_function
def loss_gradient(x: Row, result: Row, label: Any, top: Real, shift: Real, factor: Real) -> None:
    """(p - onehot(label)) * factor, from the logits and their `RowLoss`."""
    at_label = where(label < 0, 0, label)
    # At the label it has a formula of its own, which keeps a tiny gradient exact.
    own = expm1(as_type_of(x[at_label], top) - top - shift) * factor
    factor *= exp(-shift)
    for index in range(x.size):
        gradient = exp_nonpositive(as_type_of(x[index], top) - top) * factor
        store_gradient(result, index, gradient, label)
    store_gradient(result, at_label, own, label)


@row_function
def loss_gradient_from_probabilities(p: Row, result: Row, label: Any, factor: Real) -> None:
    at_label = where(label < 0, 0, label)
    own = (as_type_of(p[at_label], factor) - 1) * factor
    for index in range(p.size):
        store_gradient(result, index, as_type_of(p[index], factor) * factor, label)
    store_gradient(result, at_label, own, label)
