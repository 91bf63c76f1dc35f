"""logsumexp, plain and with weights, and its gradient."""

from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.attr import Attr, Binary
from prim.desc.data_type import arithmetic_type
from prim.desc.layout.strides import Dims
from prim.desc.ops.logsumexp import LogSumExp
from prim.desc.ops.rowwise import vocabulary
from prim.desc.ops.rowwise.tracing import Symbol
from prim.desc.ops.softmax import SoftmaxForward
from prim.engine.torch_data import is_torch_tensor, mark_written
from prim.functions.arguments import as_floats, checked_out
from prim.functions.axes import Axis, axes_of
from prim.functions.calls import call
from prim.functions.signature import Fields, Input, Result, Signature, Tensors, row_shape, unchecked
from prim.functions.softmax import MASK, TEMPERATURE_NUMBER


def kept_shape(shape: Dims, tensors: Tensors, fields: Fields) -> Dims:
    """The axes stay, with size 1."""
    axes = axes_of(fields["axis"], len(shape))
    return tuple([1 if dim in axes else size for dim, size in enumerate(shape)])


LOGSUMEXP = Signature(
    LogSumExp,
    inputs={"src": Input("x"), "mask": MASK, "weight": Input("b", optional=True)},
    results={
        "dst": Result(kept_shape, arithmetic_type),
        "sign": Result(kept_shape, arithmetic_type, only_if="return_sign"),
    },
    options={"axis": unchecked, "return_sign": bool},
    numbers=TEMPERATURE_NUMBER,
    varying="last axis",
)
LOGSUMEXP_GRADIENT = Signature(
    SoftmaxForward,
    inputs={"src": Input("x"), "post_op_src[0]": Input("grad")},
    results={"dst": Result()},
    options={"axis": unchecked, "masked_rows": unchecked},
    numbers=TEMPERATURE_NUMBER,
    attr=lambda mds, _: Attr(post_ops=[Binary("mul", mds["post_op_src[0]"])]),
    varying="last axis",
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
    if isinstance(x, Symbol):
        return vocabulary.logsumexp(x, axis, keepdims, temperature, mask, out=out is not None)
    tensors = {"src": x, "mask": mask}
    fields = {"axis": axis, "temperature": temperature, "return_sign": False}
    if out is None:
        result = call(LOGSUMEXP, tensors, fields)["dst"]
        return result if keepdims else result.squeeze(axes_of(axis, result.ndim))
    tensors["src"] = x = as_floats("x", x)
    shape = kept_shape(x.shape, tensors, fields)
    target = checked_out(out, shape if keepdims else row_shape(x.shape, tensors, fields), None)
    call(LOGSUMEXP, tensors | {"dst": target.reshape(shape)}, fields)
    if is_torch_tensor(out):
        mark_written(out)
    return out
