"""The conversion rules between data types, in NumPy."""

import numpy as np

from prim.desc.data_type import ML_DTYPES, DataType
from prim.desc.float_mode import default_float_mode


def cast(values: np.ndarray, to: DataType) -> np.ndarray:
    """`values` as `to`: rounded once to nearest even. Integers saturate, and NaN gives 0."""
    if values.dtype == to.numpy:
        return values
    with np.errstate(all="ignore"), default_float_mode():
        if values.dtype.name in ML_DTYPES:
            values = values.astype(np.float32)
        if to.numpy_name in ML_DTYPES:
            return _to_odd_float32(values).astype(to.numpy)
        if to.is_float or to is DataType.bool or values.dtype.kind == "b":
            return values.astype(to.numpy)
        return _saturate(values, to.numpy)


def _saturate(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    if values.dtype.kind in "iu":
        own = np.iinfo(values.dtype)
        clipped = np.clip(values, max(limits.min, own.min), min(limits.max, own.max))
        return np.asarray(clipped).astype(dtype)
    whole = np.rint(values.astype(np.result_type(values.dtype, np.float64)))
    too_big = whole >= float(limits.max + 1)  # the maximum itself may have no float
    inside = np.where(too_big | np.isnan(whole), 0, np.maximum(whole, limits.min))
    return np.where(too_big, dtype.type(limits.max), inside.astype(dtype))


def _to_odd_float32(values: np.ndarray) -> np.ndarray:
    """Round to the neighbour with an odd last bit, which a second rounding cannot get wrong."""
    if values.dtype.kind in "iu" and values.itemsize == 8:
        # Past 2**53 the low bits would be lost on the way to f64: fold them into one sticky bit.
        low = values & 0x7FF
        sticky = (values - low) | np.where(low != 0, 0x800, 0).astype(values.dtype)
        values = np.where(np.abs(values.astype(np.float64)) < 2.0**53, values, sticky)
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    nearest = values.astype(np.float32)
    if values.itemsize <= 4:
        return nearest
    truncated = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(values))
    return np.asarray(truncated | (nearest != values)).view(np.float32)
