"""How close to the reference a result must be."""

import math
from typing import Any

import attrs
import numpy as np

from prim.desc.data_type import DataType
from prim.desc.loss import LossPrimitiveDesc
from prim.desc.memory_desc import MemoryDesc
from prim.desc.primitive_desc import flatten
from prim.desc.reorder import Reorder
from prim.desc.softmax import SoftmaxForward
from prim.desc.sum import Sum

_LAST_PLACE = {DataType.f64: 0.0, DataType.f32: 0.0, DataType.bf16: 2.0**-7, DataType.f16: 2.0**-10}
# What may vanish below the normal range: f16 must round there, the others may flush.
_TINY = {DataType.f64: 1e-300, DataType.f32: 1e-36, DataType.bf16: 1e-36, DataType.f16: 2.0**-24}


def before_rounding(desc: Any) -> Any:
    """The problem with f64 for an integer dst: only the unrounded value shows a near tie."""
    if isinstance(desc, SoftmaxForward | Sum):
        dst = desc.dst or next(flatten({"src": desc.src}))[1]
        if not dst.data_type.is_float and dst.data_type is not DataType.bool:
            return attrs.evolve(desc, dst=MemoryDesc(dst.dims, DataType.f64, "any"))
    return desc


def _allowance(pd: Any, name: str, data_type: DataType, expected: np.ndarray) -> Any:
    op = pd.op_desc
    if isinstance(op, Reorder) or data_type is DataType.bool:
        return 0
    if not data_type.is_float:
        return 0.501 + 1e-6 * np.abs(expected)
    leading = next(flatten(pd.inputs))[1].data_type
    arithmetic = 1e-12 if leading is data_type is DataType.f64 else 2e-5
    magnitude = 4.0  # of the terms that may cancel
    if isinstance(op, SoftmaxForward):
        if op.mask and op.mask.data_type.is_float:
            arithmetic *= 5  # the sum of logit and mask is rounded
        if op.algorithm == "softmax" and not pd.attr.post_ops:
            magnitude = 0.0
    elif isinstance(pd, LossPrimitiveDesc) and name == "dst":
        magnitude = 0.0
    elif isinstance(pd, LossPrimitiveDesc) and name == "diff_src" and op.reduction == "mean":
        magnitude /= max(math.prod(pd.row_dims), 1)
    relative = _LAST_PLACE[data_type] + arithmetic
    tiny = max(_TINY[data_type], _TINY[DataType.f64 if leading is DataType.f64 else DataType.f32])
    return relative * np.abs(expected) + arithmetic * magnitude + tiny


@np.errstate(all="ignore")
def first_difference(
    pd: Any, name: str, data_type: DataType, got: np.ndarray, expected: np.ndarray
) -> str | None:
    """A description of the first element that is too far off, if there is one."""
    if np.shape(expected) != got.shape:
        return f"{name} has shape {got.shape}, but the reference gave {np.shape(expected)}"
    wide: Any = np.float64 if data_type.is_float else np.longdouble
    mine = got.astype(wide)
    theirs = np.asarray(expected).astype(wide)
    if got.dtype.kind in "iu":
        limits = np.iinfo(got.dtype)
        theirs = np.clip(np.where(np.isnan(theirs), 0, theirs), wide(limits.min), wide(limits.max))
    close = np.abs(mine - theirs) <= _allowance(pd, name, data_type, theirs)
    good = np.where(
        np.isfinite(theirs), close, (mine == theirs) | np.isnan(mine) & np.isnan(theirs)
    )
    if name == "workspace" and isinstance(pd, LossPrimitiveDesc):
        # Nothing reads an ignored row's entries, or the maximum of a row that is NaN.
        good |= ~theirs.any(-1, keepdims=True)
        good[..., 0] |= np.isnan(theirs[..., 1])
    if good.all():
        return None
    index = tuple(map(int, np.unravel_index(np.argmin(good), good.shape)))
    return (
        f"{name}{list(index)} is {mine[index]:.9g}, expected {theirs[index]:.9g} "
        f"({np.size(good) - np.count_nonzero(good)} of {np.size(good)} elements differ)"
    )
