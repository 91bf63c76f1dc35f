"""prim's functions in nopython mode. The `numba` implementation's row functions do the work."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import overload, register_jitable
from numba.np.numpy_support import as_dtype

from prim.desc.errors import InvalidArguments
from prim.desc.locks import import_late
from prim.functions.logsumexp import logsumexp
from prim.functions.loss import cross_entropy
from prim.functions.softmax import log_softmax, softmax

_IGNORE_INDEX = -100


def _rows() -> Any:
    """Every user of Numba loads this module, and only those who call prim need that one."""
    return import_late("prim.impl.njit.rows")


def _is_absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


def _check_floats(name: str, array: Any) -> None:
    is_array = isinstance(array, types.Array) and array.ndim > 0
    if not (is_array and array.dtype in (types.float32, types.float64)):
        raise TypingError(f"{name}: expected an array of float32 or float64, got {array}")


def _check_scalar(name: str, argument: Any, *kinds: type) -> None:
    if not isinstance(argument, (*kinds, types.Omitted, int, float)):
        raise TypingError(f"{name}: expected a number, got {argument}")


@register_jitable
def _sharpness(temperature: float) -> float:
    if not 1e-30 <= temperature <= 1e30:
        raise InvalidArguments("temperature: expected a positive number, from 1e-30 to 1e30")
    return 1 / temperature


@register_jitable(forceinline=True)
def _axis_from_front(axis: int, ndims: int) -> int:
    if not -ndims <= axis < ndims:
        raise InvalidArguments("axis: out of range for the array's rank")
    signed: Any = np.intp(axis)  # with a uint64 the sum would be a float
    return signed + ndims if signed < 0 else signed


def _named_after(row_function: Any, closure: Any) -> Any:
    """Numba links by name, so code from a user's disk cache could meet a twin's closure."""
    closure.__qualname__ = f"{row_function.__name__}.{closure.__name__}"
    return closure


@functools.cache
def _for_each_row(row_function: Any) -> Any:
    """A function of x, y and an axis, which calls `row_function` on each pair of their rows.

    The row function is not its argument, since Numba cannot cache code that passes functions.
    """

    def map_rows(x: Any, y: Any, axis: int, option: Any) -> None:
        raise NotImplementedError("only for @njit code")

    def on_contiguous(x: Any, y: Any, axis: Any, option: Any) -> None:
        row_function(x, y, option)

    def on_any(x: Any, y: Any, axis: Any, option: Any) -> None:
        if x.flags.c_contiguous and y.flags.c_contiguous:  # tells the compiler, and copies nothing
            row_function(np.ascontiguousarray(x), np.ascontiguousarray(y), option)
        else:
            row_function(x, y, option)

    def on_many(x: Any, y: Any, axis: Any, option: Any) -> None:
        if axis == 0:
            for index in range(x.shape[1]):
                map_rows(x[:, index], y[:, index], axis, option)
        else:
            for index in range(x.shape[0]):
                map_rows(x[index], y[index], axis - 1, option)

    @overload(map_rows)
    def _(x: Any, y: Any, axis: Any, option: Any) -> Callable[..., None]:
        if x.ndim > 1:
            return _named_after(row_function, on_many)
        return _named_after(row_function, on_contiguous if x.layout == y.layout == "C" else on_any)

    return map_rows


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
def _overlaps_itself(array: Any) -> bool:
    """Whether some dimension's step is shorter than the span of those with shorter steps."""
    for dim in range(array.ndim):
        step = abs(array.strides[dim])
        span = array.itemsize
        for inner in range(array.ndim):
            if inner != dim and abs(array.strides[inner]) <= step:
                span += (array.shape[inner] - 1) * abs(array.strides[inner])
        if array.shape[dim] > 1 and step < span:
            return array.size > 0
    return False


@register_jitable
def _is_unsafe_out(x: Any, out: Any) -> bool:
    """Whether writing one row of `out` might change a part of x that is still to be read."""
    if out.shape != x.shape:
        raise InvalidArguments("out: expected the shape of x")
    if _overlaps_itself(out):
        raise InvalidArguments("out: its elements overlap one another")
    x_low, x_high = _extent(x)
    out_low, out_high = _extent(out)
    is_x = x_low == out_low and x.strides == out.strides and x.itemsize == out.itemsize
    return x.size > 0 and x_low < out_high and out_low < x_high and not is_x


def _forward(row_function: Any, x: Any, axis: Any, temperature: Any, out: Any) -> Any:
    _check_floats("x", x)
    _check_scalar("axis", axis, types.Integer)
    _check_scalar("temperature", temperature, types.Integer, types.Float)
    data_types = {x.dtype}
    if not _is_absent(out):
        _check_floats("out", out)
        if out.ndim != x.ndim or not out.mutable:
            raise TypingError(f"out: expected a writable array of rank {x.ndim}, got {out}")
        data_types.add(out.dtype)
    real = np.float64 if types.float64 in data_types else np.float32
    map_rows = _for_each_row(row_function)

    def into_new(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
        result = np.empty_like(x)
        map_rows(x, result, _axis_from_front(axis, x.ndim), real(_sharpness(temperature)))
        return result

    def into_out(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
        along = _axis_from_front(axis, x.ndim)
        sharpness = real(_sharpness(temperature))
        if _is_unsafe_out(x, out):
            map_rows(x.copy(), out, along, sharpness)
        else:
            map_rows(x, out, along, sharpness)
        return out

    return _named_after(row_function, into_new if _is_absent(out) else into_out)


@overload(softmax)
def _(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
    return _forward(_rows().softmax, x, axis, temperature, out)


@overload(log_softmax)
def _(x: Any, axis: Any = -1, temperature: Any = 1.0, out: Any = None) -> Any:
    return _forward(_rows().log_softmax, x, axis, temperature, out)


@overload(logsumexp, jit_options={"forceinline": True})  # on a short row a call would show
def _(x: Any, axis: Any = -1) -> Any:
    _check_floats("x", x)
    _check_scalar("axis", axis, types.Integer)
    of_row = _rows().logsumexp
    map_rows = _for_each_row(_rows().logsumexp_into)
    one = as_dtype(x.dtype).type(1)

    def of_one(x: Any, axis: Any = -1) -> Any:
        _axis_from_front(axis, 1)
        return of_row(x, one)

    def of_many(x: Any, axis: Any = -1) -> Any:
        along = _axis_from_front(axis, x.ndim)
        shape = x.shape[1:]
        for dim in range(along):
            shape = tuple_setitem(shape, dim, x.shape[dim])
        result = np.empty(shape, x.dtype)
        map_rows(x, result.reshape(tuple_setitem(x.shape, along, 1)), along, one)
        return result

    return of_one if x.ndim == 1 else of_many


@overload(cross_entropy)
def _(logits: Any, labels: Any) -> Any:
    _check_floats("logits", logits)
    if logits.ndim != 2:
        raise TypingError(f"logits: expected 2 dimensions, got {logits.ndim}")
    is_vector = isinstance(labels, types.Array) and labels.ndim == 1
    if not (is_vector and isinstance(labels.dtype, types.Integer)):
        raise TypingError(f"labels: expected a vector of class indices, got {labels}")
    loss_of = _rows().loss
    real = as_dtype(logits.dtype).type

    def mean_loss(logits: Any, labels: Any) -> Any:
        rows, classes = logits.shape
        if len(labels) != rows:
            raise InvalidArguments("labels: expected one for each row of the logits")
        counted = 0
        for label in labels:
            if label != _IGNORE_INDEX:
                if not 0 <= label < classes:
                    raise InvalidArguments("labels: expected a class of the logits, or -100")
                counted += 1
        mean = 0.0
        for row in range(rows):
            if labels[row] != _IGNORE_INDEX:
                mean += loss_of(logits[row], labels[row], real(1)).half_loss * (2 / counted)
        return real(mean)

    return mean_loss
