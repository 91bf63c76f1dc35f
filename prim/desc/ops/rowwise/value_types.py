"""The types of the values in a row function.

A value has two, because a 16-bit tensor is computed on in f32 and yet shows its own `dtype`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from prim.desc.data_type import DataType, arithmetic_type, data_type_of, find_data_type
from prim.desc.ops.rowwise.refusals import refuse

Held = np.dtype | type
"""A dtype; or `int` or `float` for a Python number, which takes the type of what it meets."""
Types = Mapping[str, np.dtype | None]
"""Each tensor's type, or None if it is absent."""

OPERATORS = ("add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute")
"""The ufuncs behind Python's arithmetic, which makes a Python number of Python numbers."""


class ValueType(NamedTuple):
    shown: np.dtype | None = None
    """What `.dtype` gives. None, as for a constant or a count, stands for the first tensor's."""
    held: Held = float
    """In a body that casts, the type whose precision the value has."""


class RowValue(NDArrayOperatorsMixin):
    """What a body gets in place of an array."""

    def fused(
        self, compute: Callable[..., Any], *others: Any, result_type: Callable[[np.dtype], np.dtype]
    ) -> Any:
        """`compute(self, *others)`, rounded only at its end, to `result_type` of this one's."""
        raise NotImplementedError


def float_type(held: Held | None) -> DataType | None:
    """The data type, if it is a float dtype."""
    found = find_data_type(held) if isinstance(held, np.dtype) else None
    return found if found and found.is_float else None


def at_least_f32(dtype: np.dtype) -> np.dtype:
    return arithmetic_type(data_type_of(dtype)).numpy


def checked_cast_type(dtype: Any) -> np.dtype:
    try:
        found = float_type(np.dtype(dtype).newbyteorder("="))
    except (TypeError, ValueError):
        found = None
    if found is None:
        names = ", ".join(each.numpy_name for each in DataType if each.is_float)
        refuse(
            f"a cast to {dtype!r}, by astype or dtype=,",
            f"expected one of {names}; to round to integers, use np.rint or np.floor",
        )
    return found.numpy


def tensor_types(types: Types) -> dict[str, ValueType]:
    """The type of each tensor that is present. Numbers are held in f32, or f64 if any needs it."""
    present = {name: dtype for name, dtype in types.items() if dtype is not None}
    is_wide = any(not np.can_cast(dtype, np.float32) for dtype in present.values())
    real = np.dtype(np.float64 if is_wide else np.float32)
    return {
        name: ValueType(dtype, dtype if dtype == np.bool_ else real)
        for name, dtype in present.items()
    }


def constant_type(value: Any) -> ValueType:
    if isinstance(value, np.generic | np.ndarray | bool):
        return ValueType(held=np.asarray(value).dtype)
    return ValueType(held=int if isinstance(value, int) else float)


def shown_type(operands: Iterable[np.dtype | None]) -> np.dtype | None:
    """The `dtype` of a result: the promotion of its operands' float types."""
    floats = [each for each in operands if float_type(each)]
    return functools.reduce(functools.partial(held_type, np.add), floats) if floats else None


@functools.lru_cache(1024, typed=True)
@np.errstate(all="ignore")
def held_type(function: Callable[..., Any], *operands: Held) -> np.dtype:
    """The type of a NumPy function's result, found by trying it."""
    samples = [each(1) if isinstance(each, type) else np.ones(2, each) for each in operands]
    try:
        return np.asarray(function(*samples)).dtype
    except (TypeError, ValueError):
        # NumPy lacks a few that a row function has, such as - of booleans.
        return np.dtype(np.float32)
