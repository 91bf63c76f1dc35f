"""softmax, log_softmax, their gradient, and logsumexp."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.logsumexp import LogSumExp
from prim.desc.memory_desc import MemoryDesc
from prim.desc.softmax import (
    SoftmaxBackward,
    SoftmaxForward,
    check_mask,
    checked_algorithm,
    checked_causal,
    checked_masked_rows,
    checked_temperature,
)
from prim.desc.strides import with_extent
from prim.engine import cache
from prim.engine.runner import capacity
from prim.functions import engines
from prim.functions.arguments import Destination, floats, new_like, numbers, real_type
from prim.functions.axes import Axis, Folding, is_single, run_along
from prim.functions.plans import Numbers, SharedPlan, find_shortcut, remember_shortcut

_ndarray: Any = np.ndarray


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: float = 1.0,
    mask: Any = None,
    causal: bool = False,
    masked_rows: str = "nan",
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """softmax(x / temperature + mask) over `axis`: an axis, several, or None for all.

    `mask` broadcasts to x: a float one is added, and a bool one keeps its True entries. `causal`
    keeps j <= i + (cols - rows) in the last two axes. A row with nothing left is NaN, or 0 with
    `masked_rows="zero"`. The result is a new array of x's type or of `dtype`, or else `out`,
    which may be x. Bad arguments raise InvalidArguments before anything is written.
    """
    return _forward("softmax", x, axis, temperature, mask, causal, masked_rows, dtype, out)


def log_softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: float = 1.0,
    mask: Any = None,
    causal: bool = False,
    masked_rows: str = "nan",
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """The logarithm of `softmax` with the same arguments, computed without its underflow."""
    return _forward("log_softmax", x, axis, temperature, mask, causal, masked_rows, dtype, out)


class ForwardCall(NamedTuple):
    algorithm: str
    causal: bool = False
    masked_rows: str = "nan"
    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> SoftmaxForward:
        src, *masks, dst = mds
        (temperature,) = numbers
        mask = masks[0] if masks else None
        return SoftmaxForward(src, dst, mask=mask, temperature=temperature, **self._asdict())


def _forward(
    algorithm: str,
    x: Any,
    axis: Any,
    temperature: Any,
    mask: Any,
    causal: Any,
    masked_rows: Any,
    dtype: Any,
    out: Any,
) -> np.ndarray:
    if type(temperature) is not float:
        temperature = checked_temperature(temperature)
    # A call that ran on its arguments as they came needs no vetting the next time. The native
    # code refuses a temperature that is out of its range.
    key = None
    if out is None and dtype is None and type(causal) is bool and type(masked_rows) is str:
        key = _plain_form(x, axis, mask)
    if key:
        key = key, algorithm, causal, masked_rows, engines.chosen()
        if plan := find_shortcut(key):
            result = _ndarray(x.shape, x.dtype)
            arrays = (x, result) if mask is None else (x, mask, result)
            if plan.run(arrays, x.shape[-1], (temperature,)):
                return result

    generation = cache.generation
    call = ForwardCall(algorithm, checked_causal(causal), checked_masked_rows(masked_rows))
    inputs = [floats("x", x)]
    if mask is not None:
        inputs.append(numbers("mask", mask))
    destination = Destination(out, dtype, inputs)
    plan = run_forward(call, axis, inputs, destination.array, checked_temperature(temperature))
    if key and plan and inputs[0] is x and (mask is None or inputs[1] is mask):
        remember_shortcut(key, plan, generation)
    return destination.finish()


def _plain_form(x: Any, axis: Any, mask: Any) -> tuple[Any, ...] | None:
    """All that a plan depends on in dense arrays; None for any others."""
    if not (type(x) is _ndarray and type(axis) is int and x.ndim and x.flags.c_contiguous):
        return None
    shape = x.shape
    is_last = axis == -1 or axis == len(shape) - 1
    extent = capacity(shape[-1]) if is_last else shape[-1]
    if mask is None:
        return shape[:-1], extent, x.dtype, axis
    if type(mask) is _ndarray and mask.shape[-1:] == shape[-1:] and mask.flags.c_contiguous:
        return shape[:-1], extent, x.dtype, axis, mask.shape[:-1], mask.dtype
    return None


def run_forward(
    call: ForwardCall,
    axis: Axis,
    inputs: Sequence[np.ndarray],
    result: np.ndarray,
    temperature: float,
) -> SharedPlan | None:
    """`inputs` are x and any mask."""
    x, *masks = inputs
    if not is_single(axis, x.ndim):
        if call.causal and Folding(x, axis).axes != (x.ndim - 1,):
            raise InvalidArguments(f"causal: expected the last axis alone, got axis {axis}")
        for mask in masks:
            check_mask(MemoryDesc.of(mask), MemoryDesc.of(x))
    return run_along(call, axis, inputs, result, (temperature,))


class BackwardCall(NamedTuple):
    algorithm: str
    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> SoftmaxBackward:
        (temperature,) = numbers
        return SoftmaxBackward(*mds, temperature=temperature, **self._asdict())


def softmax_backward(
    dst: Any,
    diff_dst: Any,
    axis: Axis = -1,
    *,
    algorithm: str = "softmax",
    temperature: float = 1.0,
    out: Any = None,
) -> np.ndarray:
    """The gradient of the logits, from the forward result `dst` and its gradient `diff_dst`.

    `axis`, `algorithm` and `temperature` are the forward pass's. The result is a new array of
    dst's type, or else `out`, which may be either input.
    """
    dst = floats("dst", dst)
    diff_dst = floats("diff_dst", diff_dst)
    if dst.shape != diff_dst.shape:
        raise InvalidArguments(f"diff_dst: expected shape {dst.shape}, got {diff_dst.shape}")
    call = BackwardCall(checked_algorithm(algorithm))
    destination = Destination(out, None, [dst, diff_dst])
    run_along(call, axis, [dst, diff_dst], destination.array, (checked_temperature(temperature),))
    return destination.finish()


class _LogSumExpCall(NamedTuple):
    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> LogSumExp:
        return LogSumExp(*mds, axis=self.axis)


def logsumexp(x: Any, axis: Axis = -1, *, keepdims: bool = False) -> np.ndarray:
    """log(sum(exp(x))) over `axis`, in f32 (f64 for f64 data). An empty row gives -inf.

    `axis` is an axis, several, or None for all. With `keepdims` they stay, with size 1.
    """
    rows = x = floats("x", x)
    keepdims = checks.flag("keepdims", keepdims)
    if is_single(axis, x.ndim):
        along = checks.axis(axis, x.ndim)
        axes: tuple[int, ...] = (along,)
    else:
        folding = Folding(x, axis)
        rows = folding.fold(x)
        axes = folding.axes
        along = rows.ndim - 1
    result = new_like(rows, real_type(x), with_extent(rows.shape, along, 1))
    run_along(_LogSumExpCall(), along, [rows], result, reduces=True)
    result = result.squeeze(along)
    return np.expand_dims(result, axes) if keepdims else result
