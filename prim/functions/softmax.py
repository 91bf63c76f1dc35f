"""softmax, log_softmax and their gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import without_axes
from prim.desc.ops.row_options import TEMPERATURE
from prim.desc.ops.softmax import (
    SoftmaxBackward,
    SoftmaxForward,
    check_mask,
    checked_algorithm,
    checked_causal,
    checked_masked_rows,
    checked_temperature,
)
from prim.functions import shortcuts
from prim.functions.arguments import Destination, floats, is_per_row, numbers, per_row
from prim.functions.axes import Axis, Folding, axes_of, is_single, run_along
from prim.functions.plans import Numbers, Ran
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
    """The logarithm of `softmax` with the same arguments, computed without its underflow.

    An entry that is dropped gives -inf. The result's type and the errors are softmax's too.
    """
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
        destination = Destination(out, dtype, inputs)
        ran = run_forward(call, axis, inputs, destination.array, checked_temperature(temperature))
        return Vetted([destination.finish()], ran)

    if not are_plain:
        return vet_and_run().results[0]
    inputs = (x,) if mask is None else (x, mask)
    return shortcuts.run(options, inputs, out, (temperature,), axis, vet_and_run)[0]


def run_forward(
    call: ForwardCall,
    axis: Axis,
    inputs: list[np.ndarray],
    result: np.ndarray,
    temperature: float | np.ndarray,
) -> Ran | None:
    """On vetted arrays. The inputs are x, and the mask if there is one."""
    if not is_single(axis, inputs[0].ndim):
        _check_for_several_axes(call, axis, *inputs)
    if len(inputs) > 1:
        call = call._replace(optional_tensors=("mask",))
    if not isinstance(temperature, np.ndarray):
        return run_along(call, axis, inputs, result, (temperature,))
    call = call._replace(optional_tensors=(*call.optional_tensors, "row_temperature"))
    return run_along(call, axis, inputs, result, (1.0,), per_row=[temperature])


def _with_row_temperature(
    call: ForwardCall, x: np.ndarray, axis: Axis, temperature: Any, mask: Any, dtype: Any, out: Any
) -> np.ndarray:
    inputs = [x] if mask is None else [x, numbers("mask", mask)]
    axes = axes_of(axis, x.ndim)
    row_dims = without_axes(x.shape, axes)
    temperatures = per_row(TEMPERATURE, temperature, row_dims)
    destination = Destination(out, dtype, inputs, never_in_place=[temperatures])
    run_forward(call, axis, inputs, destination.array, temperatures)
    return destination.finish()


def _check_for_several_axes(
    call: "ForwardCall | BackwardCall", axis: Axis, x: np.ndarray, mask: np.ndarray | None = None
) -> None:
    """What the descriptor cannot tell once the axes are folded into one."""
    if call.causal and Folding(x, axis).axes != (x.ndim - 1,):
        raise InvalidArguments(f"causal: expected the last axis alone, got axis {axis}")
    if mask is not None:
        check_mask(MemoryDesc.of(mask), MemoryDesc.of(x))


class BackwardCall(NamedTuple):
    algorithm: str
    causal: bool = False
    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> SoftmaxBackward:
        dst, diff_dst, *masks, diff_src = mds
        (temperature,) = numbers
        mask = masks[0] if masks else None
        return SoftmaxBackward(
            dst, diff_dst, diff_src, temperature=temperature, mask=mask, **self._asdict()
        )


def softmax_backward(
    dst: Any,
    diff_dst: Any,
    axis: Axis = -1,
    *,
    algorithm: str = "softmax",
    temperature: float = 1.0,
    mask: Any = None,
    causal: bool = False,
    out: Any = None,
) -> np.ndarray:
    """The gradient of the logits, from the forward result `dst` and its gradient `diff_dst`.

    `axis`, `algorithm`, `temperature`, `mask` and `causal` are the forward pass's. An entry that
    they drop gets gradient 0, and its `diff_dst` has no effect. The result is a new array of dst's
    type, or else `out`, which may be either input. Bad arguments raise InvalidArguments.
    """
    call = BackwardCall(checked_algorithm(algorithm), checked_causal(causal))
    temperature = checked_temperature(temperature)

    def vet_and_run() -> Vetted:
        inputs = [floats("dst", dst), floats("diff_dst", diff_dst)]
        if mask is not None:
            inputs.append(numbers("mask", mask))
        destination = Destination(out, None, inputs)
        ran = run_backward(call, axis, inputs, destination.array, temperature)
        return Vetted([destination.finish()], ran)

    if type(axis) is not int:
        return vet_and_run().results[0]
    given = (dst, diff_dst) if mask is None else (dst, diff_dst, mask)
    options = BackwardCall, call, axis
    return shortcuts.run(options, given, out, (temperature,), axis, vet_and_run)[0]


def run_backward(
    call: BackwardCall, axis: Axis, inputs: list[np.ndarray], result: np.ndarray, temperature: float
) -> Ran | None:
    """On vetted arrays. The inputs are dst, diff_dst, and the mask if there is one."""
    dst, diff_dst, *masks = inputs
    if dst.shape != diff_dst.shape:
        raise InvalidArguments(f"diff_dst: expected shape {dst.shape}, got {diff_dst.shape}")
    if not is_single(axis, dst.ndim):
        _check_for_several_axes(call, axis, dst, *masks)
    return run_along(call, axis, inputs, result, (temperature,))
