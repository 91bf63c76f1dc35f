"""logsumexp, plain and with weights, and its gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.attr import Attr, Binary
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import with_extent
from prim.desc.ops.logsumexp import LogSumExp
from prim.desc.ops.softmax import SoftmaxForward, check_mask, checked_temperature
from prim.desc.primitive_desc import Problem
from prim.functions import shortcuts
from prim.functions.arguments import Destination, floats, new_like, numbers, real_type
from prim.functions.axes import Axis, fold_if_several, run_along, run_reducing
from prim.functions.plans import Numbers, Ran
from prim.functions.shortcuts import Vetted


def logsumexp(
    x: Any,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    temperature: float = 1.0,
    mask: Any = None,
    out: Any = None,
) -> np.ndarray:
    """log(sum(exp(x / temperature + mask))) over `axis`. A row with nothing left gives -inf.

    `axis` is an axis, several, or None for all. With `keepdims` they stay, with size 1. `mask` is
    softmax's. The result is a new array in f32 (f64 for f64 data), or else `out`, of any float
    type. Bad arguments raise InvalidArguments before anything is written.
    """
    keepdims = checks.flag("keepdims", keepdims)
    temperature = checked_temperature(temperature)

    def vet_and_run() -> Vetted:
        inputs = [floats("x", x)]
        if mask is None:
            return reduce_rows(LogSumExpCall(), inputs, axis, keepdims, temperature, out)
        inputs.append(numbers("mask", mask))
        check_mask(MemoryDesc.of(inputs[1]), MemoryDesc.of(inputs[0]))
        return reduce_rows(LogSumExpCall(("mask",)), inputs, axis, keepdims, temperature, out)

    if type(axis) is not int or out is not None:
        return vet_and_run().results[0]
    given = (x,) if mask is None else (x, mask)
    options = LogSumExpCall, axis, keepdims
    return shortcuts.run(options, given, None, (temperature,), axis, vet_and_run)[0]


class LogSumExpCall(NamedTuple):
    optional_tensors: tuple[str, ...] = ()
    """The fields that the inputs after src stand for."""
    return_sign: bool = False
    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> LogSumExp:
        src, *others = mds
        (temperature,) = numbers
        fields: dict[str, Any] = dict(zip((*self.optional_tensors, "dst"), others, strict=False))
        return LogSumExp(
            src, axis=self.axis, temperature=temperature, return_sign=self.return_sign, **fields
        )


def reduce_rows(
    call: LogSumExpCall,
    inputs: Sequence[np.ndarray],
    axis: Axis,
    keepdims: bool,
    temperature: float = 1.0,
    out: Any = None,
) -> Vetted:
    """On vetted inputs that broadcast to the first. The results are dst, and any sign."""
    folded = fold_if_several(inputs, axis)
    rows = folded.arrays[0]
    shape = with_extent(rows.shape, folded.axis, 1)

    def as_returned(result: np.ndarray) -> np.ndarray:
        squeezed = result.squeeze(folded.axis)
        return np.expand_dims(squeezed, folded.axes) if keepdims else squeezed

    results = [new_like(rows, real_type(rows), shape) for _ in range(2 if call.return_sign else 1)]
    if out is None:
        ran = run_reducing(call, folded.axis, folded.arrays, results, (temperature,))
        return Vetted([as_returned(result) for result in results], ran)
    destination = Destination(out, None, [as_returned(results[0])], never_in_place=inputs)
    squeezed = destination.array.squeeze(folded.axes) if keepdims else destination.array
    result = np.expand_dims(squeezed, folded.axis)
    ran = run_reducing(call, folded.axis, folded.arrays, [result], (temperature,))
    return Vetted([destination.finish()], ran)


class _GradientCall(NamedTuple):
    axis: int = -1

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> Problem:
        src, incoming, dst = mds
        softmax = SoftmaxForward(src, dst, axis=self.axis, masked_rows="zero")
        return Problem(softmax, Attr(post_ops=[Binary("mul", incoming)]))


def write_gradient(
    x: np.ndarray, incoming: np.ndarray, axis: Axis, gradient: np.ndarray
) -> Ran | None:
    """softmax(x) times `incoming`, which keeps the axes with size 1. A row of -inf gets 0."""
    return run_along(_GradientCall(), axis, [x, incoming], gradient, (1.0,))
