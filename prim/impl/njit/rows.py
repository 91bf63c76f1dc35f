"""The maths of each op, written for one row of any float type and stride.

The same code serves a bundle of rows. Then each element, and each value computed for the row, is a
vector with a lane for each row. That is why it chooses with `where` and not with `if`.

Numba has no 16-bit floats, so a bf16 row arrives as uint16 and an f16 row as int16. The argument
`one` or `inverse_temperature` carries the type of the arithmetic, f32 or f64. Constants are
converted to that type, since Python's f64 would halve the speed of an f32 loop.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from prim.codegen.numba.bundles import buffered, scratch_for
from prim.codegen.numba.scalars import (
    as_type_of,
    exp,
    exp_nonpositive,
    expm1,
    in_any_row,
    log1p,
    running_max,
    running_sum,
    where,
)
from prim.impl.njit.walk import Row, inlined, jitted

Real = Any
"""A number, or for a bundle a vector of them."""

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
def half_distance(x: Real, row_max: Real) -> Real:
    """(x - row_max) / 2, which cannot overflow as the whole distance can."""
    half = as_type_of(0.5, row_max)
    return x * half - row_max * half


@inlined
def max_of(x: Row, like: Real) -> Real:
    """The maximum, ignoring NaNs. A NaN still reaches the result through the sum."""
    row_max = as_type_of(-np.inf, like)
    for index in range(x.size):
        row_max = running_max(row_max, as_type_of(x[index], like))
    return row_max


@inlined
def log_total(x: Row, row_max: Real, inverse_temperature: Real) -> Real:
    """log(sum(exp((x - row_max) * inverse_temperature))), accurate even for a sum near 1.

    Each term is split in two. The leading parts are so coarse that a block of them adds up without
    error. The remainders are summed apart, where a large term cannot swallow the small ones.
    """
    rounder = as_type_of(_BLOCK, row_max)
    excess = -1.0
    remainders = 0.0
    for start in range(0, x.size, block_size(x)):
        block_leading = as_type_of(0, row_max)
        block_remainders = as_type_of(0, row_max)
        for index in block(start, block_size(x), x.size):
            term = exp_nonpositive((as_type_of(x[index], row_max) - row_max) * inverse_temperature)
            leading = (term + rounder) - rounder
            block_leading = running_sum(block_leading, leading)
            block_remainders = running_sum(block_remainders, term - leading)
        excess += block_leading
        remainders += block_remainders
    return log1p(as_type_of(excess + remainders, row_max))


@jitted
def softmax(x: Row, y: Row, inverse_temperature: Real) -> None:
    """For a y of f32 or f64, which can hold the exponentials until they are scaled."""
    softmax_through(x, scratch_for(y), y, inverse_temperature)


@inlined
def softmax_through(x: Row, exponentials: Row, y: Row, inverse_temperature: Real) -> None:
    x = buffered(x)
    row_max = max_of(x, inverse_temperature)
    total = 0.0
    for start in range(0, x.size, block_size(x)):
        for index in block(start, block_size(x), x.size):
            shifted = as_type_of(x[index], row_max) - row_max
            exponentials[index] = exp_nonpositive(shifted * inverse_temperature)
        # In f32 a large term would swallow the small ones. An f64 sum in the loop above would
        # halve its vectors, so it has a loop of its own.
        block_total = 0.0
        for index in block(start, block_size(x), x.size):
            block_total = running_sum(block_total, exponentials[index])
        total += block_total
    factor = as_type_of(1 / total, row_max)
    for index in range(x.size):
        y[index] = as_type_of(exponentials[index] * factor, y)


@jitted
def log_softmax(x: Row, y: Row, inverse_temperature: Real) -> None:
    x = buffered(x)
    row_max = max_of(x, inverse_temperature)
    shift = log_total(x, row_max, inverse_temperature)
    for index in range(x.size):
        half = half_distance(as_type_of(x[index], row_max), row_max)
        y[index] = as_type_of(half * (inverse_temperature + inverse_temperature) - shift, y)


@inlined
def logsumexp(x: Row, one: Real) -> Real:
    x = buffered(x)
    row_max = max_of(x, one)
    result = row_max + log_total(x, row_max, one)
    is_infinite = abs(row_max) == as_type_of(np.inf, one)
    if in_any_row(is_infinite):  # then the result is that infinity, or a NaN from the row
        special = row_max
        for index in range(x.size):
            element = as_type_of(x[index], one)
            special = where(element != element, element, special)
        result = where(is_infinite, special, result)
    return result


@jitted
def logsumexp_into(x: Row, result: Row, one: Real) -> None:
    result[0] = logsumexp(x, one)


@jitted
def softmax_backward(y: Row, gradient: Row, result: Row, inverse_temperature: Real) -> None:
    """It works on half the gradient, so that no difference of two floats overflows."""
    y = buffered(y)
    gradient = buffered(gradient)
    total = 0.0
    for index in range(y.size):
        total = running_sum(total, as_type_of(y[index], total) * as_type_of(gradient[index], total))
    correction = as_type_of(total, inverse_temperature)
    for index in range(y.size):
        half = half_distance(as_type_of(gradient[index], correction), correction)
        p = as_type_of(y[index], half)
        result[index] = as_type_of(p * half * (inverse_temperature + inverse_temperature), result)


@jitted
def log_softmax_backward(y: Row, gradient: Row, result: Row, inverse_temperature: Real) -> None:
    gradient = buffered(gradient)
    total = 0.0
    for index in range(y.size):
        total = running_sum(total, as_type_of(gradient[index], total) / 2)
    half_total = as_type_of(total, inverse_temperature)
    for index in range(y.size):
        p = exp(as_type_of(y[index], half_total))
        half = as_type_of(gradient[index], p) * as_type_of(0.5, p) - p * half_total
        result[index] = as_type_of(half * (inverse_temperature + inverse_temperature), result)


@inlined
def zero_where(condition: Any, value: Real) -> Real:
    return where(condition, as_type_of(0, value), value)


@inlined
def fill_with_zeros(row: Row) -> None:
    for index in range(row.size):
        row[index] = 0


class RowLoss(NamedTuple):
    row_max: Real
    log_total: Real
    half_loss: Real
    """Half of -log(p) at the label, in f64. A mean may be in range when one of its terms is not."""


@jitted
def loss(x: Row, label: Any, one: Real) -> RowLoss:
    x = buffered(x)
    row_max = max_of(x, one)
    shift = log_total(x, row_max, one)
    return RowLoss(row_max, shift, shift * 0.5 - half_distance(as_type_of(x[label], one), row_max))


@inlined
def store_gradient(result: Row, index: Any, gradient: Real, label: Any) -> None:
    """A negative label marks a row that is ignored. It gets zeros, even if it holds NaNs."""
    result[index] = as_type_of(zero_where(label < 0, gradient), result)


@jitted
def loss_gradient(
    x: Row, result: Row, label: Any, row_max: Real, shift: Real, factor: Real
) -> None:
    """(p - onehot(label)) * factor, from the logits and their `RowLoss`."""
    at_label = where(label < 0, 0, label)
    # At the label it has a formula of its own, which keeps a tiny gradient exact.
    own = expm1(as_type_of(x[at_label], row_max) - row_max - shift) * factor
    factor *= exp(-shift)
    for index in range(x.size):
        gradient = exp_nonpositive(as_type_of(x[index], row_max) - row_max) * factor
        store_gradient(result, index, gradient, label)
    store_gradient(result, at_label, own, label)


@jitted
def loss_gradient_from_probabilities(p: Row, result: Row, label: Any, factor: Real) -> None:
    at_label = where(label < 0, 0, label)
    own = (as_type_of(p[at_label], factor) - 1) * factor
    for index in range(p.size):
        store_gradient(result, index, as_type_of(p[index], factor) * factor, label)
    store_gradient(result, at_label, own, label)
