"""Turns the functions' arguments into arrays that a descriptor can describe."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.desc.data_type import DataType, data_type_of, find_data_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import overlaps_itself, stride_order
from prim.desc.ops.row_options import RowOption
from prim.engine.arrays import real_array, shared_array
from prim.engine.binding import overlap
from prim.engine.torch_data import is_torch_tensor, mark_written

_FLOATS = frozenset(map(np.dtype, ("float32", "float64", "float16")))
_NUMBERS = _FLOATS | frozenset(map(np.dtype, ("int8", "uint8", "int32", "int64")))
_F32 = np.dtype(np.float32)
_F64 = np.dtype(np.float64)


def floats(name: str, value: Any) -> np.ndarray:
    """Floats keep their type; integers and booleans become f64."""
    if type(value) is np.ndarray and value.dtype in _FLOATS and value.flags.forc:
        return value
    array = real_array(name, value)
    if array.dtype.kind in "iub":
        array = array.astype(np.float64)
    return numbers(name, array)


def numbers(name: str, value: Any) -> np.ndarray:
    """Any real array. An integer type that prim lacks widens to one that it has."""
    if type(value) is np.ndarray and value.dtype in _NUMBERS and value.flags.forc:
        return value
    array = real_array(name, value)
    if find_data_type(array.dtype) is None:
        if array.dtype.kind == "f":
            raise InvalidArguments(f"{name}: {array.dtype} is not supported; use float64")
        if array.dtype == np.uint64 and array.size and array.max() >= 2**63:
            raise InvalidArguments(f"{name}: {array.max()} does not fit in s64")
        array = array.astype(np.int32 if array.itemsize < 4 else np.int64)
    return array if _is_describable(array) else array.copy(order="K")


def is_per_row(value: Any) -> bool:
    """Whether an option is given as an array, rather than as one number for all rows."""
    if type(value) is float or type(value) is int:
        return False
    return isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))


def per_row(option: RowOption, value: Any, row_dims: tuple[int, ...]) -> np.ndarray:
    """An option's values in one type, whatever they came in, so that they share a kernel."""
    array = numbers(option.name, value)
    if array.shape != row_dims:
        raise InvalidArguments(
            f"{option.name}: expected one value for each row, in the shape {row_dims}, "
            f"got {array.shape}"
        )
    if array.dtype.kind == "b" or (option.is_count and array.dtype.kind not in "iu" and array.size):
        expected = "integers" if option.is_count else "numbers"
        raise InvalidArguments(f"{option.name}: expected {expected}, got {array.dtype}")
    return array.astype(np.int64 if option.is_count else np.float64, copy=False)


def real_type(array: np.ndarray) -> np.dtype:
    """The type of the arithmetic on a float array, and of its per-row results."""
    return _F64 if array.dtype == _F64 else _F32


def _is_describable(array: np.ndarray) -> bool:
    if array.flags.forc:
        return True
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    if any(step < 0 or step % array.itemsize for step in steps):
        return False
    return not overlaps_itself(array.shape, [step // array.itemsize for step in array.strides])


def new_like(
    array: np.ndarray, dtype: Any = None, shape: Sequence[int] | None = None
) -> np.ndarray:
    """An empty, dense array whose dimensions nest as `array`'s do."""
    if array.flags.forc or 0 not in array.strides:
        return np.empty_like(array, dtype, shape=shape)
    order = stride_order(array.shape, array.strides)  # NumPy would put broadcast dimensions last
    permuted = [(shape or array.shape)[dim] for dim in order]
    return np.empty(permuted, dtype or array.dtype).transpose(np.argsort(order))


class Destination:
    """Where a result goes. `array` is safe to write while the inputs are read.

    It is `out` itself if that can be, and else a new array that `finish` copies.
    """

    __slots__ = ("_out", "_target", "array")

    def __init__(
        self,
        out: Any,
        dtype: Any,
        inputs: Sequence[np.ndarray],
        never_in_place: Sequence[np.ndarray] = (),
    ) -> None:
        wanted = None if dtype is None else data_type_of(dtype, "dtype")
        self._out = out
        self._target = None
        like = inputs[0]
        if out is None:
            self.array = new_like(like, wanted and wanted.numpy)
            return
        target = shared_array("out", out)
        data_type = _check_out(target, like, wanted)
        if target.dtype.isnative and _is_describable(target):
            kept_apart = [*never_in_place, *[a for a in inputs if not _is_same(a, target)]]
            if not any([np.may_share_memory(a, target) and overlap(a, target) for a in kept_apart]):
                self.array = target
                return
        self._target = target
        self.array = new_like(like, data_type.numpy)

    @property
    def final(self) -> np.ndarray:
        """Where the result ends up."""
        return self.array if self._target is None else self._target

    def finish(self) -> Any:
        if self._target is not None:
            self._target[...] = self.array
        if self._out is None:
            return self.array
        if is_torch_tensor(self._out):
            mark_written(self._out)
        return self._out


def _check_out(out: np.ndarray, like: np.ndarray, wanted: DataType | None) -> DataType:
    if out.shape != like.shape:
        raise InvalidArguments(f"out: expected shape {like.shape}, got {out.shape}")
    dtype = out.dtype if out.dtype.isnative else out.dtype.newbyteorder("=")
    data_type = data_type_of(dtype, "out's dtype")
    if wanted not in (None, data_type):
        raise InvalidArguments(f"out: expected the data type {wanted}, got {data_type}")
    if not out.flags.writeable:
        raise InvalidArguments("out: expected a writable array, got a read-only one")
    if not out.flags.forc:
        steps = [abs(step) for step in out.strides]
        repeats = any(step == 0 and size > 1 for step, size in zip(steps, out.shape, strict=True))
        if repeats or overlaps_itself((*out.shape, out.itemsize), (*steps, 1)):
            raise InvalidArguments(f"out: its elements overlap one another (strides {out.strides})")
    return data_type


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    if a is b:
        return True
    if not np.may_share_memory(a, b) or a.ctypes.data != b.ctypes.data:
        return False
    return MemoryDesc.of(a).same_layout(MemoryDesc.of(b))
