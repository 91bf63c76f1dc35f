"""`scipy.special`'s softmax, log_softmax and logsumexp, for real input, without SciPy."""

from typing import Any

import numpy as np

import prim
from prim.desc.errors import InvalidArguments
from prim.engine.arrays import real_array
from prim.functions.arguments import as_floats
from prim.functions.axes import Axis, axes_of
from prim.functions.calls import call
from prim.functions.logsumexp import LOGSUMEXP

__all__ = ["log_softmax", "logsumexp", "softmax"]


def softmax(x: Any, axis: Axis = None) -> Any:
    """As scipy.special.softmax: over `axis`, and by default over the whole array.

    The result has x's float type, or f64. Input that is not real raises InvalidArguments.
    """
    return _unboxed(prim.softmax(x, axis))


def log_softmax(x: Any, axis: Axis = None) -> Any:
    """As scipy.special.log_softmax. The arguments, result and errors are those of `softmax`."""
    return _unboxed(prim.log_softmax(x, axis))


def logsumexp(
    a: Any, axis: Axis = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """As scipy.special.logsumexp: log(sum(b * exp(a))) over `axis`, by default over everything.

    `a` and `b` broadcast together, and a `b` of 0 drops its term. A negative sum gives NaN; with
    `return_sign` the result is the logarithm of its size, and its sign. Results have the common
    float type of `a` and `b`, or f64. Input that is not real raises InvalidArguments.
    """
    given = {"a": a} if b is None else {"a": a, "b": b}
    arrays = {name: real_array(name, value) for name, value in given.items()}
    # As in NumPy, a Python number gives way to the type of an array.
    typed = [
        value if type(value) in (int, float) else arrays[name] for name, value in given.items()
    ]
    dtype = np.result_type(*typed, 1.0)
    inputs = [np.atleast_1d(each).astype(dtype, copy=False) for each in arrays.values()]
    if b is None and not return_sign:
        results = [prim.logsumexp(as_floats("a", inputs[0]), axis, keepdims=bool(keepdims))]
    else:
        results = _weighted(*inputs, axis=axis, keepdims=bool(keepdims), signed=bool(return_sign))
    returned = [_unboxed(each.astype(dtype, copy=False)) for each in results]
    return tuple(returned) if return_sign else returned[0]


def _weighted(
    a: np.ndarray, b: np.ndarray | None = None, *, axis: Axis, keepdims: bool, signed: bool
) -> list[np.ndarray]:
    b = np.ones((), a.dtype) if b is None else b
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise InvalidArguments(
            f"b: expected a shape that broadcasts with {a.shape}, got {b.shape}"
        ) from None
    x = as_floats("a", np.broadcast_to(a, shape))
    found = call(
        LOGSUMEXP, {"x": x, "b": b, "axis": axis, "temperature": 1.0, "return_sign": signed}
    )
    dropped = () if keepdims else axes_of(axis, len(shape))
    results = [each.squeeze(dropped) for each in (found if signed else [found])]
    if signed and 0 in shape:
        results[1][...] = -1  # SciPy takes the sign of the logarithm, -inf
    return results


def _unboxed(result: np.ndarray) -> Any:
    return result if result.ndim else result[()]
