"""Divides the rows of some arrays into tasks, whatever their rank and strides, and runs those.

The arrays are taken as a stack of matrices. A task is one long contiguous row, with the vectors
along it, or a bundle of short or strided rows, with the vectors across them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import intrinsic, overload, register_jitable
from numba.np.arrayobj import populate_array

from prim.codegen.numba.bundles import bundle
from prim.codegen.numba.sizes import LANES, SHORT_ROW

Row = Any
"""A 1-D array, or a bundle."""

_FEW_ROWS = 4  # fewer leave too much of a bundle empty

# Nothing here allocates, so it can do without Numba's reference counts, which would cost more than
# a short row's arithmetic. Unlike @njit, `register_jitable` builds no entry for calls from Python.
# A caller's `fastmath` would otherwise be inherited, and void the rules for NaN and infinity.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "fastmath": False}
jitted = register_jitable(**_OPTIONS)
inlined = register_jitable(**_OPTIONS, forceinline=True)


def named_after(function: Any, closure: Any) -> Any:
    """Give a closure a name of its own. Numba links cached code by name, so two must not clash."""
    closure.__qualname__ = f"{function.__qualname__}.{closure.__name__}"
    return closure


def _view(layout: str, array: Any, shape: Any) -> Any:
    """The signature and code of an intrinsic that views an array from an offset in bytes."""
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


class Stack(NamedTuple):
    """The rows of an array, as matrices."""

    shape: tuple[int, ...]
    """The matrices that lie along each dimension."""
    matrices: int
    """The matrices in all."""
    down: int
    """The dimension that leads from one row of a matrix to the next."""
    height: int
    """The rows in each matrix."""
    axis: int
    is_interleaved: bool
    """Whether the matrices share cache lines, so that the tasks should take them in turns."""


@jitted
def stack_of(x: Any, y: Any, axis: int) -> Stack:
    """Merge the dimensions that x and y allow. Prefer adjacent rows, and then tall matrices."""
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
        if shape[dim] >= _FEW_ROWS and x.strides[dim] == x.itemsize:
            down = dim
            break
        if shape[dim] > shape[down]:
            down = dim
    height = shape[down]
    shape = tuple_setitem(shape, down, 1)
    count = 1
    for size in shape:
        count *= size
    is_interleaved = shape[-1] > 1 and x.strides[-1] == x.itemsize
    return Stack(shape, count, down, height, axis, is_interleaved)


class Task(NamedTuple):
    stack: Stack
    matrix: int
    row: int
    thread: int


class BundleTask(Task):
    """For the bundle that starts at `row`. Numba chooses the code by the task's type."""


@inlined
def _divide(number: int, size: int) -> tuple[int, int]:
    """As divmod. The quotient is mostly 0, and a division would show beside a short row."""
    return (0, number) if number < size else divmod(number, size)


@inlined
def _matrix_offset(array: Any, task: Task) -> int:
    """The bytes to the task's matrix. Matrices are numbered in row-major order."""
    number = task.matrix
    offset = 0
    for dim in range(array.ndim - 1, -1, -1):
        if task.stack.shape[dim] > 1:
            number, index = _divide(number, task.stack.shape[dim])
            offset += index * array.strides[dim]
    return offset


def row_of(array: Any, task: Task) -> Row:
    """The task's row, or its bundle. An array with a value for each row has an axis of size 1."""
    raise NotImplementedError("only for @njit code")


# Without reference counts Numba refuses to return a view, so this is inlined before it checks.
@overload(row_of, inline="always", jit_options={"_nrt": True})
def _(array: Any, task: Any) -> Any:
    def one_row(array: Any, task: Any) -> Row:
        axis = task.stack.axis
        start = _matrix_offset(array, task) + task.row * array.strides[task.stack.down]
        return contiguous_view(array, start, (array.shape[axis],), (array.strides[axis],))

    def bundle_of_rows(array: Any, task: Any) -> Row:
        stack = task.stack
        shape = stack.height, array.shape[stack.axis]
        strides = array.strides[stack.down], array.strides[stack.axis]
        return bundle(strided_view(array, _matrix_offset(array, task), shape, strides), task.row)

    return bundle_of_rows if task.instance_class is BundleTask else one_row


@inlined
def share_of(count: int, thread: int, threads: int) -> range:
    return range(count * thread // threads, count * (thread + 1) // threads)


def walkers(body: Callable[..., None]) -> tuple[Any, Any]:
    """Two @njit functions that call `body(task, *arguments)` for one thread's share of a stack.

    The first goes along each row, and the second across bundles. The body is not their argument,
    since Numba cannot cache code that passes functions.
    """
    inlined(body)
    return _walker(body, Task, 1), _walker(body, BundleTask, LANES)


def _walker(body: Callable[..., None], task_type: type[Task], task_rows: int) -> Any:
    def walk(stack: Stack, thread: int, threads: int, arguments: tuple[Any, ...]) -> None:
        per_matrix = (stack.height + task_rows - 1) // task_rows
        for number in share_of(stack.matrices * per_matrix, thread, threads):
            if stack.is_interleaved:
                part, matrix = _divide(number, stack.matrices)
            else:
                matrix, part = _divide(number, per_matrix)
            body(task_type(stack, matrix, part * task_rows, thread), *arguments)

    walk.__name__ = task_type.__name__
    # Numba inlines it by itself, which spares LLVM optimising the body once more.
    return register_jitable(**_OPTIONS, inline="always")(named_after(body, walk))


@inlined
def goes_along(rows: int, length: int) -> bool:
    """Whether contiguous rows are walked one by one, and not in bundles."""
    return length > SHORT_ROW or rows < _FEW_ROWS


@functools.cache
def for_each_row(row_function: Any, ndims: int, known_contiguous: bool) -> Any:
    """A function of x, y, an axis and an option, which calls `row_function` on their rows."""

    def body(task: Task, x: Any, y: Any, option: Any) -> None:
        row_function(row_of(x, task), row_of(y, task), option)

    along, across = walkers(named_after(row_function, body))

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
        stack = stack_of(x, y, axis)
        is_y_contiguous = y.strides[axis] == y.itemsize or y.shape[axis] == 1
        is_contiguous = x.strides[axis] == x.itemsize and is_y_contiguous
        if is_contiguous and goes_along(stack.height, x.shape[axis]):
            along(stack, 0, 1, (x, y, option))
        else:
            across(stack, 0, 1, (x, y, option))

    walk = matrices if ndims > 1 else contiguous_vector if known_contiguous else any_vector
    return jitted(named_after(row_function, walk))
