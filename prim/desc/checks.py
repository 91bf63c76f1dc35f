"""Checks for plain arguments. Each returns the value in its one canonical form."""

import itertools
import math
import numbers
import operator
from collections.abc import Collection, Iterable, Mapping, Set
from typing import Any

import numpy as np

from prim.desc.errors import InvalidArguments
from prim.desc.sizes import Size


def integer(name: str, value: Any) -> int:
    if type(value) is int or type(value) is Size:
        return value  # type: ignore[return-value]
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise InvalidArguments(f"{name}: expected an integer, got {value!r}")


def sequence(name: str, values: Any, of: str, most: int | None = None) -> tuple[Any, ...]:
    """`values` as a tuple. With `most`, it stops reading as soon as there are too many."""
    if type(values) is list:
        values = tuple(values)
    elif type(values) is not tuple:
        if isinstance(values, str | bytes | Mapping | Set) or not np.iterable(values):
            raise InvalidArguments(f"{name}: expected a sequence of {of}, got {values!r}")
        values = tuple(itertools.islice(values, None if most is None else most + 1))
    if most is not None and len(values) > most:
        raise InvalidArguments(f"{name}: expected at most {most} {of}, got more")
    return values


def integers(name: str, values: Any, most: int | None = None) -> tuple[int, ...]:
    return tuple([integer(name, value) for value in sequence(name, values, "integers", most)])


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
    if not -math.inf < number < math.inf:  # torch.compile can trace this, but not isfinite
        raise InvalidArguments(f"{name}: expected a finite number, got {value!r}")
    return number


def positive(name: str, value: Any) -> float:
    if type(value) is float and 0 < value < math.inf:
        return value
    number = finite(name, value)
    if number <= 0:
        raise InvalidArguments(f"{name}: expected a positive number, got {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    # A tuple, because PyTorch 2.7 cannot trace a union.
    if isinstance(value, (int, np.bool_, np.integer)) and value in (0, 1):
        return bool(value)
    raise InvalidArguments(f"{name}: expected True or False, got {value!r}")


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """One of `choices`, in any letter case."""
    if isinstance(value, str) and (lowered := str.lower(value)) in choices:
        return lowered
    raise InvalidArguments(f"{name}: expected one of {', '.join(choices)}; got {value!r}")


def axis(value: Any, ndims: int, name: str = "axis") -> int:
    """The axis counted from the front."""
    index = integer(name, value)
    if not -ndims <= index < ndims:
        expected = f"{-ndims} to {ndims - 1}" if ndims else "a tensor with at least one dimension"
        raise InvalidArguments(f"{name}: expected {expected}, got {index} at rank {ndims}")
    return index % ndims


def row_name(index: Iterable[Any]) -> str:
    """How an error names the row with this index among the rows' dims."""
    row = tuple(map(int, index))
    return f"row {row[0] if len(row) == 1 else row}"
