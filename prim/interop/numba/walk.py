"""Calls a row function on every row of two arrays, whatever their rank and strides.

The arrays are taken as a stack of matrices. Long contiguous rows are walked one at a time, with
the vectors along the row. Short or strided rows are walked in bundles, with the vectors across.
"""

import functools
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import intrinsic, register_jitable
from numba.np.arrayobj import populate_array

from prim.interop.numba.bundles import SHORT_ROW, bundle
from prim.interop.numba.lanes import LANES

FEW_ROWS = 4  # fewer leave too much of a bundle empty

# Nothing here allocates, and Numba's reference counts would cost more than a short row does.
_walker = register_jitable(_nrt=False, error_model="numpy")


def named_after(row_function: Any, closure: Any) -> Any:
    """Numba links by name, so code from a user's disk cache could meet a twin's closure."""
    closure.__qualname__ = f"{row_function.__name__}.{closure.__name__}"
    return closure


def _view(layout: str, array: Any, shape: Any) -> Any:
    """What an intrinsic returns that views an array's memory from an offset in bytes."""
    view_type = array.copy(ndim=len(shape), layout=layout)

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value, offset, sizes, strides = arguments
        source = context.make_array(array)(context, builder, value)
        start = builder.gep(builder.bitcast(source.data, cgutils.voidptr_t), [offset])
        view = context.make_array(view_type)(context, builder)
        data = builder.bitcast(start, source.data.type)
        populate_array(view, data, sizes, strides, source.itemsize, source.meminfo)
        return impl_ret_borrowed(context, builder, view_type, view._getvalue())

    sizes = types.UniTuple(types.intp, len(shape))
    return view_type(array, types.intp, sizes, sizes), generate


@intrinsic
def strided_view(_: Any, array: Any, offset: Any, shape: Any, strides: Any) -> Any:
    return _view("A", array, shape)


@intrinsic
def contiguous_view(_: Any, array: Any, offset: Any, shape: Any, strides: Any) -> Any:
    """The caller promises that the strides are row-major, which lets loops on it vectorise."""
    return _view("C", array, shape)


class _Stack(NamedTuple):
    """The rows of an array, as matrices."""

    shape: tuple[int, ...]
    """The matrices that lie along each dimension."""
    matrices: int
    """The matrices in all."""
    down: int
    """The dimension that leads from one row of a matrix to the next."""
    height: int
    """The rows in each matrix."""


@_walker
def _stack_of(x: Any, y: Any, axis: int) -> _Stack:
    """Matrices that are as tall as can be, or else whose rows are adjacent."""
    shape = tuple_setitem(x.shape, axis, 1)
    for inner in range(x.ndim - 1, -1, -1):
        for outer in range(x.ndim - 1, -1, -1):
            size = shape[inner]
            continues_x = x.strides[outer] == size * x.strides[inner]
            continues_y = y.strides[outer] == size * y.strides[inner]
            if size > 1 and outer != inner and continues_x and continues_y:
                shape = tuple_setitem(tuple_setitem(shape, inner, size * shape[outer]), outer, 1)
    down = 0
    for dim in range(x.ndim):
        if shape[dim] >= FEW_ROWS and x.strides[dim] == x.itemsize:
            down = dim
            break
        if shape[dim] > shape[down]:
            down = dim
    height = shape[down]
    shape = tuple_setitem(shape, down, 1)
    count = 1
    for size in shape:
        count *= size
    return _Stack(shape, count, down, height)


@_walker
def _offset(shape: tuple[int, ...], strides: tuple[int, ...], number: int) -> int:
    """The bytes to an element, given by its number in row-major order."""
    offset = 0
    for dim in range(len(shape) - 1, -1, -1):
        if shape[dim] > 1:
            offset += number % shape[dim] * strides[dim]
            number //= shape[dim]
    return offset


@functools.cache
def for_each_row(row_function: Any, ndims: int, known_contiguous: bool) -> Any:
    """A function of x, y, an axis and an option, which calls `row_function` on their rows.

    The row function is not its argument, since Numba cannot cache code that passes functions.
    """

    def contiguous_vector(x: Any, y: Any, axis: int, option: Any) -> None:
        row_function(x, y, option)

    def any_vector(x: Any, y: Any, axis: int, option: Any) -> None:
        if x.strides[0] == x.itemsize and y.strides[0] == y.itemsize:
            x_row = contiguous_view(x, 0, x.shape, x.strides)
            y_row = contiguous_view(y, 0, y.shape, y.strides)
            row_function(x_row, y_row, option)
        else:
            row_function(x, y, option)

    def matrices(x: Any, y: Any, axis: int, option: Any) -> None:
        stack = _stack_of(x, y, axis)
        x_size, x_step, x_down = x.shape[axis], x.strides[axis], x.strides[stack.down]
        y_size, y_step, y_down = y.shape[axis], y.strides[axis], y.strides[stack.down]
        is_contiguous = x_step == x.itemsize and (y_step == y.itemsize or y_size == 1)
        goes_along = is_contiguous and (x_size > SHORT_ROW or stack.height < FEW_ROWS)
        for number in range(stack.matrices):
            x_start = _offset(stack.shape, x.strides, number)
            y_start = _offset(stack.shape, y.strides, number)
            if goes_along:
                for row in range(stack.height):
                    x_row = contiguous_view(x, x_start + row * x_down, (x_size,), (x_step,))
                    y_row = contiguous_view(y, y_start + row * y_down, (y_size,), (y_step,))
                    row_function(x_row, y_row, option)
            else:
                x_rows = strided_view(x, x_start, (stack.height, x_size), (x_down, x_step))
                y_rows = strided_view(y, y_start, (stack.height, y_size), (y_down, y_step))
                for first in range(0, stack.height, LANES):
                    row_function(bundle(x_rows, first), bundle(y_rows, first), option)

    walk = matrices if ndims > 1 else contiguous_vector if known_contiguous else any_vector
    return _walker(named_after(row_function, walk))
