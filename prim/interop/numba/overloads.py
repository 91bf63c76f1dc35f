"""Teaches Numba to compile calls of prim's functions.

Each overload checks its arguments, and then walks the rows with one of the `numba`
implementation's row functions. A bad label or temperature gives NaN: those differ from one item of
a `prange` loop to the next, where an exception would stop the other items too.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import overload, register_jitable
from numba.np.numpy_support import as_dtype

from prim.codegen.numba.bundles import bundle
from prim.codegen.numba.scalars import lane, where
from prim.codegen.numba.sizes import LANES
from prim.desc.ops.labels import DEFAULT_IGNORE_INDEX
from prim.functions.logsumexp import logsumexp
from prim.functions.loss import cross_entropy
from prim.functions.softmax import log_softmax, softmax
from prim.impl.njit import rows
from prim.impl.njit.walk import (
    contiguous_view,
    for_each_row,
    goes_along,
    named_after,
    strided_view,
)
from prim.interop.numba.checks import filled_with_nan, has_axis, has_row_labels, is_valid_out


def _is_absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


def _means_all_axes(axis: Any) -> bool:
    """Whether it is None. Anything but that or an integer raises."""
    if isinstance(axis, types.NoneType):
        return True
    if not isinstance(axis, types.Integer | types.Omitted | int):
        raise TypingError(f"axis: expected an integer or None, got {axis}")
    return False


def _constant_flag(name: str, flag: Any) -> bool:
    """Numba tries again with the literal value after this raises, if the call has one."""
    known = getattr(flag, "literal_value", getattr(flag, "value", flag))
    if not isinstance(known, bool):
        raise TypingError(f"{name}: expected a constant True or False, got {flag}")
    return known


def _check_floats(name: str, array: Any, least_rank: int = 1) -> None:
    is_array = isinstance(array, types.Array) and array.ndim >= least_rank
    if not (is_array and array.dtype in (types.float32, types.float64)):
        raise TypingError(f"{name}: expected an array of float32 or float64, got {array}")


def _check_temperature(temperature: Any) -> None:
    if not isinstance(temperature, types.Integer | types.Float | types.Omitted | int | float):
        raise TypingError(f"temperature: expected a number, got {temperature}")


def _arithmetic_type(x: Any, out: Any, out_rank: int) -> Any:
    """f64 if x or `out` is, and otherwise f32. It checks the type of `out`."""
    if _is_absent(out):
        return as_dtype(x.dtype).type
    _check_floats("out", out, least_rank=0)
    if out.ndim != out_rank or not out.mutable:
        raise TypingError(f"out: expected a writable array of rank {out_rank}, got {out}")
    return np.float64 if types.float64 in (x.dtype, out.dtype) else np.float32


@register_jitable
def _inverse_temperature(temperature: float) -> float:
    """NaN for a bad temperature, which makes every result NaN."""
    return 1 / temperature if 1e-30 <= temperature <= 1e30 else np.nan


@register_jitable(forceinline=True)
def _axis_from_front(axis: int, ndims: int) -> int:
    """A bad axis wraps around too, so that the result, all NaN, still has a shape."""
    signed: Any = np.intp(axis)  # with a uint64 the remainder would be a float
    return signed % ndims


@register_jitable
def _extent(array: Any) -> tuple[int, int]:
    """The addresses of its lowest byte, and of the byte after its highest."""
    low: Any = np.intp(array.ctypes.data)
    high = low + array.itemsize
    for dim in range(array.ndim):
        reach = (array.shape[dim] - 1) * array.strides[dim]
        low += min(reach, 0)
        high += max(reach, 0)
    return low, high


@register_jitable
def _is_unsafe_out(x: Any, out: Any) -> bool:
    """Whether writing one row of `out` might change a part of x that is still to be read."""
    x_low, x_high = _extent(x)
    out_low, out_high = _extent(out)
    is_x = x_low == out_low and x.strides == out.strides and x.itemsize == out.itemsize
    return x.size > 0 and x_low < out_high and out_low < x_high and not is_x


@register_jitable
def _flat(array: Any) -> Any:
    """All the elements as one row. It is a copy unless the array is row-major."""
    dense = np.ascontiguousarray(array)
    return contiguous_view(dense, 0, (dense.size,), (dense.itemsize,))


def _forward(row_function: Any, x: Any, axis: Any, temperature: Any, out: Any) -> Any:
    _check_floats("x", x)
    _check_temperature(temperature)
    all_axes = _means_all_axes(axis)
    real = _arithmetic_type(x, out, x.ndim)
    is_contiguous = x.layout == "C" and (_is_absent(out) or out.layout == "C")
    map_rows = for_each_row(row_function, x.ndim, is_contiguous)

    def into_new(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
        result = np.empty_like(x)
        if not has_axis(x.ndim, axis):
            return filled_with_nan(result)
        map_rows(x, result, _axis_from_front(axis, x.ndim), real(_inverse_temperature(temperature)))
        return result

    def into_out(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
        if not (has_axis(x.ndim, axis) and is_valid_out(out, x.shape)):
            return filled_with_nan(out)
        along = _axis_from_front(axis, x.ndim)
        inverse_temperature = real(_inverse_temperature(temperature))
        map_rows(x.copy() if _is_unsafe_out(x, out) else x, out, along, inverse_temperature)
        return out

    def all_into_new(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
        result = np.empty(x.shape, x.dtype)
        row_function(_flat(x), _flat(result), real(_inverse_temperature(temperature)))
        return result

    def all_into_out(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
        if not is_valid_out(out, x.shape):
            return filled_with_nan(out)
        inverse_temperature = real(_inverse_temperature(temperature))
        result = _flat(out)
        row_function(_flat(x.copy() if _is_unsafe_out(x, out) else x), result, inverse_temperature)
        if not out.flags.c_contiguous:
            for number, index in enumerate(np.ndindex(out.shape)):
                out[index] = result[number]
        return out

    if all_axes:
        return named_after(row_function, all_into_new if _is_absent(out) else all_into_out)
    return named_after(row_function, into_new if _is_absent(out) else into_out)


@overload(softmax)
def _(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
    return _forward(rows.softmax, x, axis, temperature, out)


@overload(log_softmax)
def _(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
    return _forward(rows.log_softmax, x, axis, temperature, out)


def _logsumexp_of_all(x: Any, axis: Any, keeps_dims: bool, out: Any) -> Any:
    """For a vector, or with `axis=None`: there is one number to give."""
    shape = (1,) * x.ndim if keeps_dims else ()
    first = (0,) * len(shape)
    one = _arithmetic_type(x, out, len(shape))(1)
    nan = one * np.nan
    of_row = rows.logsumexp

    def of_vector(x: Any, axis: Any) -> Any:
        return of_row(x, one) if has_axis(1, axis) else nan

    def of_array(x: Any, axis: Any) -> Any:
        return of_row(_flat(x), one)

    total = register_jitable(forceinline=True)(of_array if _means_all_axes(axis) else of_vector)

    def as_number(x: Any, axis: Any = -1, keepdims: Any = False, out: Any = None) -> Any:
        return total(x, axis)

    def into_new(x: Any, axis: Any = -1, keepdims: Any = False, out: Any = None) -> Any:
        return np.full(shape, total(x, axis), x.dtype)

    def into_out(x: Any, axis: Any = -1, keepdims: Any = False, out: Any = None) -> Any:
        if not is_valid_out(out, shape):
            return filled_with_nan(out)
        out[first] = total(x, axis)
        return out

    if not _is_absent(out):
        return into_out
    return into_new if keeps_dims else as_number


@register_jitable
def _shape_with_axis(x: Any, axis: int) -> tuple[int, ...]:
    return tuple_setitem(x.shape, axis, 1)


@register_jitable
def _shape_without_axis(x: Any, axis: int) -> tuple[int, ...]:
    shape = x.shape[1:]
    for dim in range(axis):
        shape = tuple_setitem(shape, dim, x.shape[dim])
    return shape


@register_jitable
def _with_axis(result: Any, x: Any, axis: int) -> Any:
    """A view of a reduction of x that has the axis, with size 1, whether `result` has it or not."""
    strides = tuple_setitem(x.strides, axis, 0)
    dropped = x.ndim - result.ndim
    for dim in range(x.ndim):
        if dim != axis:
            strides = tuple_setitem(strides, dim, result.strides[dim - dropped * (dim > axis)])
    return strided_view(result, 0, tuple_setitem(x.shape, axis, 1), strides)


def _logsumexp_of_rows(x: Any, keeps_dims: bool, out: Any) -> Any:
    one = _arithmetic_type(x, out, x.ndim if keeps_dims else x.ndim - 1)(1)
    result_shape = _shape_with_axis if keeps_dims else _shape_without_axis
    map_rows = for_each_row(rows.logsumexp_into, x.ndim, False)

    def into_new(x: Any, axis: Any = -1, keepdims: Any = False, out: Any = None) -> Any:
        along = _axis_from_front(axis, x.ndim)
        result = np.empty(result_shape(x, along), x.dtype)
        if not has_axis(x.ndim, axis):
            return filled_with_nan(result)
        map_rows(x, _with_axis(result, x, along), along, one)
        return result

    def into_out(x: Any, axis: Any = -1, keepdims: Any = False, out: Any = None) -> Any:
        along = _axis_from_front(axis, x.ndim)
        if not (has_axis(x.ndim, axis) and is_valid_out(out, result_shape(x, along))):
            return filled_with_nan(out)
        result = _with_axis(out, x, along)
        map_rows(x.copy() if _is_unsafe_out(x, result) else x, result, along, one)
        return out

    return into_new if _is_absent(out) else into_out


@overload(logsumexp, jit_options={"forceinline": True})  # on a short row a call would show
def _(x: Any, axis: Any = -1, keepdims: Any = False, out: Any = None) -> Any:
    _check_floats("x", x)
    keeps_dims = _constant_flag("keepdims", keepdims)
    if _means_all_axes(axis) or x.ndim == 1:
        return _logsumexp_of_all(x, axis, keeps_dims, out)
    return _logsumexp_of_rows(x, keeps_dims, out)


@overload(cross_entropy)
def _(logits: Any, labels: Any) -> Any:
    _check_floats("logits", logits)
    if logits.ndim != 2:
        raise TypingError(f"logits: expected 2 dimensions, got {logits.ndim}")
    is_vector = isinstance(labels, types.Array) and labels.ndim == 1
    if not (is_vector and isinstance(labels.dtype, types.Integer)):
        raise TypingError(f"labels: expected a vector of class indices, got {labels}")
    loss_of = rows.loss
    real = as_dtype(logits.dtype).type

    def mean_loss(logits: Any, labels: Any) -> Any:
        height, classes = logits.shape
        if not has_row_labels(logits, labels):
            return real(np.nan)
        counted = 0
        for label in labels:
            if label != DEFAULT_IGNORE_INDEX:
                if not 0 <= label < classes:
                    return real(np.nan)
                counted += 1
        mean = 0.0
        step = logits.strides[1]
        if step == logits.itemsize and goes_along(height, classes):
            for row in range(height):
                if labels[row] != DEFAULT_IGNORE_INDEX:
                    x = contiguous_view(logits, row * logits.strides[0], (classes,), (step,))
                    mean += loss_of(x, labels[row], real(1)).half_loss * (2 / counted)
        elif counted:
            column = strided_view(labels, 0, (height, 1), (labels.strides[0], 0))
            for first in range(0, height, LANES):
                given = bundle(column, first)[0]
                losses = loss_of(bundle(logits, first), where(given < 0, 0, given), real(1))
                for row in range(first, min(first + LANES, height)):
                    if labels[row] != DEFAULT_IGNORE_INDEX:
                        mean += lane(losses.half_loss, row) * (2 / counted)
        return real(mean)

    return mean_loss
