"""softmax, log_softmax, their gradient, and logsumexp."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.logsumexp import LogSumExp
from prim.desc.memory_desc import MemoryDesc
from prim.desc.softmax import SoftmaxBackward, SoftmaxForward
from prim.desc.tensors import check_broadcast
from prim.functions.arguments import Destination, floats, new_like, numbers
from prim.functions.axes import Folding, is_single
from prim.functions.plans import chosen_engine, find_plan, make_plan, run

Axis = int | Sequence[int] | None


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

    A bool mask keeps its True entries. `causal` keeps j <= i + (cols - rows) in the last two
    axes. A row with nothing left is NaN, or 0 with `masked_rows="zero"`.
    """
    return _forward(x, axis, mask, dtype, out, "softmax", temperature, causal, masked_rows)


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
    return _forward(x, axis, mask, dtype, out, "log_softmax", temperature, causal, masked_rows)


def _describe_forward(
    mds: list[MemoryDesc], axis: int, algorithm: str, temperature: float, causal: bool, rows: str
) -> SoftmaxForward:
    return SoftmaxForward(
        mds[0],
        mds[-1],
        axis=axis,
        algorithm=algorithm,
        temperature=temperature,
        mask=mds[1] if len(mds) == 3 else None,
        causal=causal,
        masked_rows=rows,
    )


def _forward(x: Any, axis: Any, mask: Any, dtype: Any, out: Any, *options: Any) -> np.ndarray:
    key = None
    is_plain = type(axis) is int and type(options[2]) is bool and options[1] is not True
    if is_plain and out is None and type(x) is np.ndarray:  # True equals 1, but is not as valid
        # A call that ran on its arguments as they came needs no vetting the next time.
        if mask is None:
            key = chosen_engine(), x.shape, x.strides, x.dtype, axis, dtype, options
        elif type(mask) is np.ndarray:
            masking = mask.shape, mask.strides, mask.dtype
            key = chosen_engine(), x.shape, x.strides, x.dtype, axis, dtype, (options, masking)
        if plan := find_plan(key):
            result = plan.new_result()
            plan.run(x, result) if mask is None else plan.run(x, mask, result)
            return result
    inputs = [floats("x", x)] if mask is None else [floats("x", x), numbers("mask", mask)]
    as_given = inputs[0] is x and (mask is None or inputs[1] is mask)
    x = inputs[0]
    destination = Destination(out, dtype, inputs)
    if is_single(axis, x.ndim):
        arrays = *inputs, destination.array
        if key and as_given:
            make_plan(key, _describe_forward, (axis, *options), arrays).run(*arrays)
        else:
            run(_describe_forward, (axis, *options), *arrays)
        return destination.finish()
    folding = Folding(x, axis)
    if checks.flag("causal", options[2]) and folding.axes != (x.ndim - 1,):
        raise InvalidArguments(f"causal: expected the last axis alone, got axis {axis}")
    if mask is not None:
        check_broadcast("mask", MemoryDesc.of(inputs[1]), x.shape)
    _run_folded(folding, _describe_forward, options, inputs, destination.array)
    return destination.finish()


def _run_folded(
    folding: Folding, describe: Any, options: tuple[Any, ...], inputs: Any, result: np.ndarray
) -> None:
    folded = folding.fold(result)
    run(describe, (-1, *options), *map(folding.fold, inputs), folded)
    folding.unfold_into(result, folded)


def softmax_backward(
    dst: Any,
    diff_dst: Any,
    axis: Axis = -1,
    *,
    algorithm: str = "softmax",
    temperature: float = 1.0,
    out: Any = None,
) -> np.ndarray:
    """The gradient of the logits, from the forward result `dst` and its gradient `diff_dst`."""
    inputs = floats("dst", dst), floats("diff_dst", diff_dst)
    if inputs[0].shape != inputs[1].shape:
        raise InvalidArguments(f"diff_dst: expected shape {inputs[0].shape}, got {inputs[1].shape}")
    destination = Destination(out, None, inputs)
    options = (algorithm, temperature)
    if is_single(axis, inputs[0].ndim):
        run(_describe_backward, (axis, *options), *inputs, destination.array)
    else:
        _run_folded(
            Folding(inputs[0], axis), _describe_backward, options, inputs, destination.array
        )
    return destination.finish()


def _describe_backward(
    mds: list[MemoryDesc], axis: int, algorithm: str, temperature: float
) -> SoftmaxBackward:
    return SoftmaxBackward(*mds, axis=axis, algorithm=algorithm, temperature=temperature)


def logsumexp(x: Any, axis: Axis = -1, *, keepdims: bool = False) -> np.ndarray:
    """log(sum(exp(x))) over `axis`, in f32 (f64 for f64 data). An empty row gives -inf."""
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
    shape = (*rows.shape[:along], 1, *rows.shape[along + 1 :])
    result = new_like(rows, np.float64 if x.dtype == np.float64 else np.float32, shape)
    run(_describe_logsumexp, (along,), rows, result)
    result = result.squeeze(along)
    return np.expand_dims(result, axes) if keepdims else result


def _describe_logsumexp(mds: list[MemoryDesc], axis: int) -> LogSumExp:
    return LogSumExp(*mds, axis=axis)
