"""How close to the reference a result must be."""

from typing import Any

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.samples import samples_of
from prim.desc.settlement import flatten

_LAST_PLACE = {DataType.f64: 0.0, DataType.f32: 0.0, DataType.bf16: 2.0**-7, DataType.f16: 2.0**-10}
# What may vanish below the normal range: f16 must round there, the others may flush.
_TINY = {DataType.f64: 1e-300, DataType.f32: 1e-36, DataType.bf16: 1e-36, DataType.f16: 2.0**-24}


def _allowance(pd: Any, name: str, data_type: DataType, expected: np.ndarray) -> Any:
    tolerance = samples_of(type(pd.op_desc)).tolerance(pd, name)
    if not tolerance.roundings or data_type is DataType.bool:
        return 0
    if not data_type.is_float:
        return 0.501 + 1e-6 * np.abs(expected)
    _, leading = next(flatten(pd.inputs))
    is_double = leading.data_type is DataType.f64
    arithmetic = tolerance.roundings * (1e-12 if is_double and data_type is DataType.f64 else 2e-5)
    relative = _LAST_PLACE[data_type] + arithmetic
    tiny = max(_TINY[data_type], _TINY[DataType.f64 if is_double else DataType.f32])
    return relative * np.abs(expected) + arithmetic * tolerance.cancelling + tiny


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
    good |= samples_of(type(pd.op_desc)).unspecified(name, theirs)
    if good.all():
        return None
    index = tuple(map(int, np.unravel_index(np.argmin(good), good.shape)))
    return (
        f"{name}{list(index)} is {mine[index]:.9g}, expected {theirs[index]:.9g} "
        f"({np.size(good) - np.count_nonzero(good)} of {np.size(good)} elements differ)"
    )
