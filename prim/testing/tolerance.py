"""How close to the reference a result must be."""

from typing import Any, NamedTuple

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.pd_state import flatten
from prim.testing.problems import problems_of


class _Precision(NamedTuple):
    last_place: float
    tiny: float
    """What may vanish below the normal range, by flushing or by rounding."""


_PRECISIONS = {
    DataType.f64: _Precision(0.0, 1e-300),
    DataType.f32: _Precision(0.0, 1e-36),
    DataType.bf16: _Precision(2.0**-7, 1e-36),
    DataType.f16: _Precision(2.0**-10, 2.0**-24),
    DataType.f8_e4m3: _Precision(2.0**-3, 2.0**-9),
    DataType.f8_e5m2: _Precision(2.0**-2, 2.0**-16),
}


def _allowance(pd: Any, name: str, data_type: DataType, expected: np.ndarray) -> Any:
    tolerance = problems_of(type(pd.op_desc)).tolerance(pd, name)
    if not tolerance.roundings or data_type is DataType.bool:
        return 0
    if not data_type.is_float:
        return 0.501 + 1e-6 * np.abs(expected)
    _, leading = next(flatten(pd.inputs))
    is_double = leading.data_type is DataType.f64
    arithmetic = tolerance.roundings * (1e-12 if is_double and data_type is DataType.f64 else 2e-5)
    arithmetic += tolerance.last_place
    relative = _PRECISIONS[data_type].last_place + arithmetic
    real = DataType.f64 if is_double else DataType.f32
    tiny = max(_PRECISIONS[data_type].tiny, _PRECISIONS[real].tiny)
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
    good |= problems_of(type(pd.op_desc)).unspecified(name, theirs)
    if good.all():
        return None
    index = tuple(map(int, np.unravel_index(np.argmin(good), good.shape)))
    return (
        f"{name}{list(index)} is {mine[index]:.9g}, expected {theirs[index]:.9g} "
        f"({np.size(good) - np.count_nonzero(good)} of {np.size(good)} elements differ)"
    )
