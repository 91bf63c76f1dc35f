"""Arrays for a row function that names types: NumPy computes, but `dtype` is the tensor's own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from prim.desc.locks import import_late
from prim.desc.ops.rowwise.value_types import OPERATORS, RowValue, float_type, shown_type

# NumPy adds bf16 up in bf16, where a sum of ones stops at 256. These are rounded once instead.
_SUMS = ("sum", "mean", "var", "std", "dot", "matmul", "nansum", "nanmean", "nanvar", "nanstd")
_OF_ONE_OPERAND = ("full_like", "nan_to_num", "var", "std", "nanvar", "nanstd")


class TypedValue(RowValue):
    """An array, a NumPy scalar or a Python number, and the type that it shows."""

    def __init__(self, value: Any, shown: np.dtype | None, first: np.dtype) -> None:
        self.value = value
        self.shown = shown
        self._first = first
        """The first tensor's type."""

    @property
    def dtype(self) -> np.dtype:
        if np.result_type(self.value) == np.bool_:
            return np.dtype(bool)
        return self._first if self.shown is None else self.shown

    def _result(self, value: Any, shown: np.dtype | None) -> "TypedValue":
        return TypedValue(value, None if np.result_type(value) == np.bool_ else shown, self._first)

    def astype(self, dtype: Any, *, copy: bool = True) -> "TypedValue":
        if not copy and self.dtype == dtype:
            return self
        return self._result(_as_numpy(self.value).astype(dtype), np.dtype(dtype))

    def fused(
        self, compute: Callable[..., Any], *others: Any, result_type: Callable[[np.dtype], np.dtype]
    ) -> "TypedValue":
        held = np.result_type(self.value)
        value = compute(_as_numpy(self.value).astype(np.float64), *map(_plain, others))
        value = value.astype(result_type(held)) if float_type(held) else value
        return self._result(value, shown_type([self.shown]))

    def __array_ufunc__(self, ufunc: np.ufunc, _: str, *operands: Any, out: Any = None) -> Any:
        values = [*map(_plain, operands)]
        value = _call(ufunc, values, {})
        if ufunc.__name__ in OPERATORS and all(type(each) in (int, float) for each in values):
            value = float(value)
        if out and isinstance(out[0].value, np.ndarray):  # a scalar never changes in place
            out[0].value[...] = value
            return out[0]
        return self._result(value, _shown(operands))

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        name = function.__name__
        if name == "astype":
            return self.astype(*arguments[1:], **options)
        values = [*map(_plain, arguments)]
        named = {key: _plain(each) for key, each in options.items()}
        if name in ("size", "shape"):
            return function(*values, **named)
        if name == "nan_to_num":
            return self._nan_to_num(named)
        value = _call(function, values, named)
        if name.endswith("_like"):
            dtype_place = 2 if name == "full_like" else 1
            if any(each is not None for each in (named.get("dtype"), *values[dtype_place:])):
                return self._result(value, value.dtype)
            return self._result(np.trunc(value) if self.dtype.kind in "iu" else value, self.shown)
        operands = [*arguments[name == "where" :], *options.values()]
        return self._result(value, _shown([self] if name in _OF_ONE_OPERAND else operands))

    def _nan_to_num(self, options: dict[str, Any]) -> "TypedValue":
        """Its limits are those of the shown type."""
        if not float_type(self.dtype):
            return self.copy()
        largest = float(import_late("ml_dtypes").finfo(self.dtype).max)
        given = {name: each for name, each in options.items() if each is not None and name != "x"}
        value = _as_numpy(self.value)
        limits: dict[str, Any] = {"posinf": largest, "neginf": -largest} | given
        finite = np.nan_to_num(value.astype(np.float64), **limits)
        return self._result(finite.astype(value.dtype), self.shown)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("shape", "size", "ndim"):
            return getattr(np, name)(self.value)
        return functools.partial(getattr(np, name), self)

    def copy(self) -> "TypedValue":
        is_array = isinstance(self.value, np.ndarray)
        return self._result(self.value.copy() if is_array else self.value, self.shown)

    def __len__(self) -> int:
        return len(self.value)

    def __round__(self, ndigits: int | None = None) -> Any:
        return self.round(ndigits or 0)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype)


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, TypedValue) else value


def _as_numpy(value: Any) -> Any:
    return value if isinstance(value, np.ndarray | np.generic) else np.float64(value)


def _shown(operands: Any) -> np.dtype | None:
    return shown_type(each.shown for each in operands if isinstance(each, TypedValue))


def _call(function: Any, values: list[Any], options: dict[str, Any]) -> Any:
    result = function(*values, **options)
    if function.__name__ not in (*_SUMS, "norm") or not float_type(np.result_type(result)):
        return result
    wide = {name: _widened(each) for name, each in options.items()}
    return function(*map(_widened, values), **wide).astype(result.dtype)


def _widened(value: Any) -> Any:
    return value.astype(np.float64) if isinstance(value, np.ndarray) else value
