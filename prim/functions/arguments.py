"""Turns the functions' arguments into arrays that a descriptor can describe."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from prim.desc.data_type import DataType, data_type_of, find_data_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import overlaps_itself, stride_order
from prim.desc.ops.row_options import RowOption
from prim.engine.arrays import real_array, shared_array
from prim.engine.binding import overlap

_FLOATS = frozenset(map(np.dtype, ("float32", "float64", "float16")))
_SCALARS = _FLOATS | frozenset(map(np.dtype, ("int8", "uint8", "int32", "int64")))


def as_floats(name: str, value: Any) -> np.ndarray:
    """Floats keep their type; integers and booleans become f64."""
    if type(value) is np.ndarray and value.dtype in _FLOATS and value.flags.forc:
        return value
    array = real_array(name, value)
    if array.dtype.kind in "iub":
        array = array.astype(np.float64)
    return _describable(name, array)


def as_reals(name: str, value: Any) -> np.ndarray:
    """Any real array. An integer type that prim lacks widens to one that it has."""
    if type(value) is np.ndarray and value.dtype in _SCALARS and value.flags.forc:
        return value
    return _describable(name, real_array(name, value))


def _describable(name: str, array: np.ndarray) -> np.ndarray:
    if find_data_type(array.dtype) is None:
        if array.dtype.kind == "f":
            raise InvalidArguments(f"{name}: {array.dtype} is not supported; use float64")
        if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
            raise InvalidArguments(f"{name}: {array.max()} does not fit in s64")
        array = array.astype(np.int32 if array.itemsize < 4 else np.int64)
    if _is_describable(array):
        return array
    if 0 not in array.strides:
        return array.copy(order="K")
    order = stride_order(array.shape, array.strides)  # NumPy would put broadcast dimensions last
    return array.transpose(order).copy().transpose(np.argsort(order))


def is_per_row(value: Any) -> bool:
    """Whether an option is given as an array, rather than as one number for all rows."""
    if type(value) is float or type(value) is int:
        return False
    return isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))


def per_row(option: RowOption, value: Any, row_dims: tuple[int, ...]) -> np.ndarray:
    """An option's values in one type, whatever they came in, so that they share a kernel."""
    array = as_reals(option.name, value)
    if array.shape != row_dims:
        raise InvalidArguments(
            f"{option.name}: expected one value for each row, in the shape {row_dims}, "
            f"got {array.shape}"
        )
    if array.dtype.kind == "b" or (option.is_count and array.dtype.kind not in "iu" and array.size):
        expected = "integers" if option.is_count else "numbers"
        raise InvalidArguments(f"{option.name}: expected {expected}, got {array.dtype}")
    return array.astype(np.int64 if option.is_count else np.float64, copy=False)


def _is_describable(array: np.ndarray) -> bool:
    if array.flags.forc:
        return True
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if any(step < 0 or step % array.itemsize for step in steps):
        return False
    return not overlaps_itself(array.shape, [step // array.itemsize for step in array.strides])


def check_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InvalidArguments(f"{name}: expected shape {shape}, got {array.shape}")


def checked_out(out: Any, shape: tuple[int, ...], wanted: DataType | None) -> np.ndarray:
    """The array behind `out`, if a result of this shape, and of any `wanted` type, can go there."""
    array = shared_array("out", out)
    check_shape("out", array, shape)
    data_type = data_type_of(array.dtype.newbyteorder("="), "out's dtype")
    if wanted not in (None, data_type):
        raise InvalidArguments(f"out: expected the data type {wanted}, got {data_type}")
    if not array.flags.writeable:
        raise InvalidArguments("out: expected a writable array, got a read-only one")
    if not has_distinct_elements(array):
        raise InvalidArguments(f"out: its elements overlap one another (strides {array.strides})")
    return array


def has_distinct_elements(array: np.ndarray) -> bool:
    if array.flags.forc:
        return True
    steps = [abs(step) for step in array.strides]
    repeats = any(step == 0 and size > 1 for step, size in zip(steps, array.shape, strict=True))
    return not (repeats or overlaps_itself((*array.shape, array.itemsize), (*steps, 1)))


def can_write_directly(out: np.ndarray, inputs: Iterable[tuple[np.ndarray, bool]]) -> bool:
    """Whether a kernel can write to `out`. Each input comes with whether `out` may replace it."""
    if not (out.dtype.isnative and _is_describable(out)):
        return False
    return not any(
        np.may_share_memory(array, out)
        and not (may_replace and _is_same(array, out))
        and overlap(array, out)
        for array, may_replace in inputs
    )


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.ctypes.data == b.ctypes.data and MemoryDesc.of(a).same_layout(MemoryDesc.of(b))
