"""softmax, log_softmax, their gradient, and logsumexp."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.logsumexp import LogSumExp
from prim.desc.memory_desc import MemoryDesc
from prim.desc.row_options import TEMPERATURE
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
from prim.functions import shortcuts
from prim.functions.arguments import (
    Destination,
    floats,
    is_per_row,
    new_like,
    numbers,
    per_row,
    real_type,
)
from prim.functions.axes import Axis, Folding, axes_of, is_single, run_along
from prim.functions.plans import Numbers
from prim.functions.shortcuts import Vetted


def softmax(
    x: Any,
    axis: Axis = -1,
    *,
    temperature: Any = 1.0,
    mask: Any = None,
    causal: bool = False,
    masked_rows: str = "nan",
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """softmax(x / temperature + mask) over `axis`: an axis, several, or None for all.

    `temperature` is a number, or an array with the dims of x without the axis.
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
    temperature: Any = 1.0,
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
    optional_tensors: tuple[str, ...] = ()
    """The fields that the arrays between src and dst stand for."""
    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> SoftmaxForward:
        src, *optional, dst = mds
        (temperature,) = numbers
        fields = self._asdict()
        fields.update(zip(fields.pop("optional_tensors"), optional, strict=True))
        return SoftmaxForward(src, dst, temperature=temperature, **fields)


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
        if is_per_row(temperature):
            call = ForwardCall(algorithm, checked_causal(causal), checked_masked_rows(masked_rows))
            return _with_row_temperature(call, floats("x", x), axis, temperature, mask, dtype, out)
        temperature = checked_temperature(temperature)
    data_type = None if dtype is None else data_type_of(dtype, "dtype")
    options = algorithm, axis, causal, masked_rows, data_type
    are_plain = type(axis) is int and type(causal) is bool and type(masked_rows) is str
    if (
        are_plain
        and type(x) is np.ndarray
        and mask is dtype is out is None
        and axis in (-1, x.ndim - 1)
    ):
        result = shortcuts.run_on_rows(options, x, (temperature,))
        if result is not None:
            return result

    def vet_and_run() -> Vetted:
        call = ForwardCall(algorithm, checked_causal(causal), checked_masked_rows(masked_rows))
        inputs = [floats("x", x)]
        if mask is not None:
            inputs.append(numbers("mask", mask))
            call = call._replace(optional_tensors=("mask",))
        if not is_single(axis, inputs[0].ndim):
            _check_for_several_axes(call, axis, *inputs)
        destination = Destination(out, dtype, inputs)
        ran = run_along(call, axis, inputs, destination.array, (checked_temperature(temperature),))
        return Vetted([destination.finish()], ran)

    if not are_plain:
        return vet_and_run().results[0]
    inputs = (x,) if mask is None else (x, mask)
    return shortcuts.run(options, inputs, out, (temperature,), axis, vet_and_run)[0]


def _with_row_temperature(
    call: ForwardCall, x: np.ndarray, axis: Axis, temperature: Any, mask: Any, dtype: Any, out: Any
) -> np.ndarray:
    inputs = [x] if mask is None else [x, numbers("mask", mask)]
    axes = axes_of(axis, x.ndim)
    row_dims = tuple(size for dim, size in enumerate(x.shape) if dim not in axes)
    temperatures = per_row(TEMPERATURE, temperature, row_dims)
    destination = Destination(out, dtype, inputs, never_in_place=[temperatures])
    names = ("row_temperature",) if mask is None else ("mask", "row_temperature")
    if not is_single(axis, x.ndim):
        _check_for_several_axes(call, axis, *inputs)
    call = call._replace(optional_tensors=names)
    run_along(call, axis, inputs, destination.array, (1.0,), per_row=[temperatures])
    return destination.finish()


def _check_for_several_axes(
    call: ForwardCall, axis: Axis, x: np.ndarray, mask: np.ndarray | None = None
) -> None:
    """What the descriptor cannot tell once the axes are folded into one."""
    if call.causal and Folding(x, axis).axes != (x.ndim - 1,):
        raise InvalidArguments(f"causal: expected the last axis alone, got axis {axis}")
    if mask is not None:
        check_mask(MemoryDesc.of(mask), MemoryDesc.of(x))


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
    call = BackwardCall(checked_algorithm(algorithm))
    given_numbers = (checked_temperature(temperature),)

    def vet_and_run() -> Vetted:
        result = floats("dst", dst)
        gradient = floats("diff_dst", diff_dst)
        if result.shape != gradient.shape:
            raise InvalidArguments(f"diff_dst: expected shape {result.shape}, got {gradient.shape}")
        destination = Destination(out, None, [result, gradient])
        ran = run_along(call, axis, [result, gradient], destination.array, given_numbers)
        return Vetted([destination.finish()], ran)

    if type(axis) is not int:
        return vet_and_run().results[0]
    options = BackwardCall, call, axis
    return shortcuts.run(options, (dst, diff_dst), out, given_numbers, axis, vet_and_run)[0]


class _LogSumExpCall(NamedTuple):
    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> LogSumExp:
        return LogSumExp(*mds, axis=self.axis)


def logsumexp(x: Any, axis: Axis = -1, *, keepdims: bool = False) -> np.ndarray:
    """log(sum(exp(x))) over `axis`, in f32 (f64 for f64 data). An empty row gives -inf.

    `axis` is an axis, several, or None for all. With `keepdims` they stay, with size 1.
    """
    vet_and_run = functools.partial(_logsumexp, x, axis, checks.flag("keepdims", keepdims))
    if type(axis) is not int:
        return vet_and_run().results[0]
    return shortcuts.run((_LogSumExpCall, axis, keepdims), (x,), None, (), axis, vet_and_run)[0]


def _logsumexp(x: Any, axis: Axis, keepdims: bool) -> Vetted:
    rows = x = floats("x", x)
    if is_single(axis, x.ndim):
        along = checks.axis(axis, x.ndim)
        axes: tuple[int, ...] = (along,)
    else:
        folding = Folding(x, axis)
        rows = folding.fold(x)
        axes = folding.axes
        along = rows.ndim - 1
    result = new_like(rows, real_type(x), with_extent(rows.shape, along, 1))
    ran = run_along(_LogSumExpCall(), along, [rows], result, reduces=True)
    result = result.squeeze(along)
    return Vetted([np.expand_dims(result, axes) if keepdims else result], ran)
