"""logsumexp, plain and with weights, and its gradient."""

from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.attr import Attr, Binary
from prim.desc.data_type import arithmetic_type
from prim.desc.layout.strides import Dims
from prim.desc.ops.logsumexp import LogSumExp
from prim.desc.ops.rowwise import vocabulary
from prim.desc.ops.rowwise.value_types import RowValue
from prim.desc.ops.softmax import SoftmaxForward
from prim.engine.torch_data import is_torch_tensor, mark_written
from prim.functions.arguments import as_floats, checked_out
from prim.functions.axes import Axis, axes_of
from prim.functions.calls import call
from prim.functions.signature import Arguments, Input, Result, Signature, row_shape
from prim.functions.softmax import MASK, TEMPERATURE_SCALAR


def kept_shape(shape: Dims, arguments: Arguments) -> Dims:
    """The axes stay, with size 1."""
    axes = axes_of(arguments["axis"], len(shape))
    return tuple([1 if dim in axes else size for dim, size in enumerate(shape)])


_KEPT = Result(shape=kept_shape, data_type=arithmetic_type)
LOGSUMEXP = Signature(
    LogSumExp,
    inputs={"x": Input("src"), "mask": MASK, "b": Input("weight", optional=True)},
    results={"dst": _KEPT, "sign": _KEPT._replace(only_if="return_sign")},
    options=("axis", "return_sign"),
    scalars=TEMPERATURE_SCALAR,
)
LOGSUMEXP_GRADIENT = Signature(
    SoftmaxForward,
    inputs={"x": Input("src"), "mask": MASK, "grad": Input("post_op_src[0]")},
    results={"dst": Result()},
    options=("axis", "masked_rows"),
    scalars=TEMPERATURE_SCALAR,
    attr=lambda arguments: Attr(post_ops=[Binary("mul", arguments["grad"])]),
)
"""A softmax, times the incoming gradient."""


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
    if isinstance(x, RowValue):
        return vocabulary.logsumexp(x, axis, keepdims, temperature, mask, out=out is not None)
    arguments = {
        "x": x,
        "mask": mask,
        "axis": axis,
        "temperature": temperature,
        "return_sign": False,
    }
    if out is None:
        result = call(LOGSUMEXP, arguments)
        return result if keepdims else result.squeeze(axes_of(axis, result.ndim))
    x = as_floats("x", x)
    shape = kept_shape(x.shape, arguments)
    target = checked_out(out, shape if keepdims else row_shape(x.shape, arguments), None)
    call(LOGSUMEXP, arguments | {"x": x, "dst": target.reshape(shape)})
    if is_torch_tensor(out):
        mark_written(out)
    return out
