"""Checks for plain arguments. Each returns the value in its one canonical form."""

import math
import numbers
import operator
from collections.abc import Collection, Mapping, Set
from typing import Any

import numpy as np

from prim.desc.errors import InvalidArguments


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise InvalidArguments(f"{name}: expected an integer, got {value!r}")


def sequence(name: str, values: Any, of: str) -> tuple[Any, ...]:
    if type(values) is tuple:
        return values
    if not isinstance(values, str | bytes | Mapping | Set):
        try:
            return tuple(values)
        except TypeError:
            pass
    raise InvalidArguments(f"{name}: expected a sequence of {of}, got {values!r}")


def integers(name: str, values: Any) -> tuple[int, ...]:
    return tuple([integer(name, value) for value in sequence(name, values, "integers")])


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    try:
        is_scalar = getattr(value, "shape", None) == () and np.asarray(value).dtype.kind in "fiuV"
        if is_scalar or (isinstance(value, numbers.Real) and not isinstance(value, bool)):
            return float(value)
    except (OverflowError, RuntimeError, TypeError, ValueError):
        pass
    raise InvalidArguments(f"{name}: expected a real number, got {value!r}")


def finite(name: str, value: Any) -> float:
    number = real(name, value)
    if not math.isfinite(number):
        raise InvalidArguments(f"{name}: expected a finite number, got {value!r}")
    return number


def flag(name: str, value: Any) -> bool:
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    raise InvalidArguments(f"{name}: expected True or False, got {value!r}")


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """One of `choices`, in any letter case."""
    if isinstance(value, str) and (lowered := value.lower()) in choices:
        return lowered
    raise InvalidArguments(f"{name}: expected one of {', '.join(choices)}; got {value!r}")


def axis(value: Any, ndims: int, name: str = "axis") -> int:
    """The axis counted from the front."""
    index = integer(name, value)
    if not -ndims <= index < ndims:
        expected = f"{-ndims} to {ndims - 1}" if ndims else "a tensor with at least one dimension"
        raise InvalidArguments(f"{name}: expected {expected}, got {index} at rank {ndims}")
    return index % ndims
