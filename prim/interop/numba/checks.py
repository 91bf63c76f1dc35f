"""Checks of the arguments' values, when an @njit function calls one of prim's.

Numba drops an exception on a `prange` worker, and skips the rest of that thread's items. So a check
that fails there gives False, and the caller gives NaN. On any other thread it raises.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from prim.desc.errors import InvalidArguments

# It gives 0 on a thread that Python did not start, and does not need the GIL.
_python_thread = types.ExternalFunction("PyGILState_GetThisThreadState", types.intp())


@register_jitable(forceinline=True)
def has_axis(ndims: int, axis: int) -> bool:
    is_valid = -ndims <= axis < ndims
    if not is_valid and _python_thread():
        raise InvalidArguments("axis: out of range for the array's rank")
    return is_valid


@register_jitable
def has_row_labels(logits: Any, labels: Any) -> bool:
    is_valid = len(labels) == len(logits)
    if not is_valid and _python_thread():
        raise InvalidArguments("labels: expected one for each row of the logits")
    return is_valid


@register_jitable
def is_valid_out(out: Any, shape: tuple[int, ...]) -> bool:
    is_valid = out.shape == shape and not _overlaps_itself(out)
    if not is_valid and _python_thread():
        if out.shape != shape:
            raise InvalidArguments("out: expected the shape of the result")
        raise InvalidArguments("out: its elements overlap one another")
    return is_valid


@register_jitable
def filled_with_nan(result: Any) -> Any:
    for index in np.ndindex(result.shape):
        result[index] = np.nan
    return result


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
