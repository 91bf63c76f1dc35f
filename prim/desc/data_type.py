"""Element types."""

import builtins
import enum
import functools
from typing import Any

import numpy as np

from prim.desc.errors import InvalidArguments
from prim.desc.locks import import_late


class DataType(enum.StrEnum):
    """An element type. `DataType(x)` takes its name, NumPy name, or NumPy or PyTorch dtype.

    Anything else raises InvalidArguments. Its members are strings too.
    """

    numpy_name: str
    itemsize: int
    """The bytes in one element."""
    is_float: builtins.bool
    storage: np.dtype
    """The dtype of `Memory.raw()`: an unsigned integer for the floats narrower than f32."""

    f32 = "f32", "float32", 4
    bf16 = "bf16", "bfloat16", 2
    f16 = "f16", "float16", 2
    f64 = "f64", "float64", 8
    s8 = "s8", "int8", 1
    u8 = "u8", "uint8", 1
    s32 = "s32", "int32", 4
    s64 = "s64", "int64", 8
    bool = "bool", "bool", 1
    f8_e4m3 = "f8_e4m3", "float8_e4m3fn", 1
    f8_e5m2 = "f8_e5m2", "float8_e5m2", 1

    def __new__(cls, name: Any, numpy_name: str = "", itemsize: int = 0) -> "DataType":
        member = str.__new__(cls, name)
        member._value_ = name
        member.numpy_name = numpy_name
        member.itemsize = itemsize
        member.is_float = "float" in numpy_name
        is_narrow_float = member.is_float and itemsize < 4
        member.storage = np.dtype(f"u{itemsize}" if is_narrow_float else numpy_name)
        return member

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return repr(self._value_)

    @classmethod
    def _missing_(cls, value: object) -> "DataType":
        return data_type_of(value)

    @property
    def numpy(self) -> np.dtype:
        """The NumPy dtype. For bf16 and fp8 this imports ml_dtypes, which is slow."""
        return _numpy_dtype(self.numpy_name)


@functools.cache
def _numpy_dtype(name: str) -> np.dtype:
    if name not in ML_DTYPES:
        return np.dtype(name)
    return np.dtype(getattr(import_late("ml_dtypes"), name))


ALL_TYPES = tuple(DataType)
FLOATS = (DataType.f32, DataType.bf16, DataType.f16, DataType.f64)
FP8 = (DataType.f8_e4m3, DataType.f8_e5m2)
INTEGERS = (DataType.s8, DataType.u8, DataType.s32, DataType.s64)
ML_DTYPES = {each.numpy_name: each for each in (DataType.bf16, *FP8)}
"""The types that NumPy lacks, by their names in ml_dtypes and PyTorch."""
LARGEST_FP8 = {DataType.f8_e4m3: 448.0, DataType.f8_e5m2: 57344.0}
_BY_NAME = {name: member for member in DataType for name in (member.value, member.numpy_name)}
_BY_DTYPE: dict[np.dtype, DataType] = {}


def find_data_type(dtype: np.dtype) -> DataType | None:
    """The data type that holds `dtype` as it is, if there is one."""
    found = _BY_DTYPE.get(dtype)
    if found is None and dtype.isnative and (found := _BY_NAME.get(dtype.name)):
        _BY_DTYPE[dtype] = found
    return found


def data_type_of(value: Any, name: str = "data_type") -> DataType:
    """The data type that `value` spells; `name` is the argument to blame."""
    found = None
    if isinstance(value, np.dtype):
        found = find_data_type(value)
        if not value.isnative:
            raise InvalidArguments(f"{name}: expected native byte order, got {value.str!r}")
    elif isinstance(value, str):
        found = _BY_NAME.get(value.lower())
    elif type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        found = _BY_NAME.get(str(value).removeprefix("torch."))
    elif isinstance(value, type):
        try:
            found = find_data_type(np.dtype(value))
        except (TypeError, ValueError):
            found = None
    if found is None:
        raise InvalidArguments(f"{name}: expected one of {', '.join(DataType)}; got {value!r}")
    return found


def arithmetic_type(*data_types: DataType) -> DataType:
    """The type that an op computes in when it handles data of these types."""
    return DataType.f64 if DataType.f64 in data_types else DataType.f32
