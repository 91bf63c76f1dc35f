"""The table of a program's operations on integers, which are NumPy's int64."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.codegen.vector.emitter import builder
from prim.codegen.vector.value import Value, lanewise, maximum, minimum, where

Interval = tuple[Any, Any]
"""The least and the greatest value."""


class IntegerOperation(NamedTuple):
    evaluate: Callable[..., Any]
    emit: Callable[..., Value]
    directions: tuple[int, ...] = ()
    """If it is monotonic: for each argument, 1 if the result rises with it and -1 if it falls."""


def _floor_divide(x: Value, y: Value) -> Value:
    """The instruction would trap on a divisor of 0, which gives 0 here, and may on one of -1."""
    divisor = where((y == 0) | (y == -1), 1, y)
    truncated = lanewise(builder().sdiv, x, divisor)
    was_rounded_up = (truncated * divisor != x) & ((x ^ divisor) < 0)
    quotient = where(was_rounded_up, truncated - 1, truncated)
    return where((y == 0) | (y == -1), x * y, quotient)


def _remainder(x: Value, y: Value) -> Value:
    return where(y == 0, 0, x - _floor_divide(x, y) * y)


INTEGER_OPERATIONS = {
    "int_add": IntegerOperation(np.add, operator.add, (1, 1)),
    "int_subtract": IntegerOperation(np.subtract, operator.sub, (1, -1)),
    "int_multiply": IntegerOperation(np.multiply, operator.mul),
    "int_floor_divide": IntegerOperation(np.floor_divide, _floor_divide),
    "int_remainder": IntegerOperation(np.remainder, _remainder),
    "int_minimum": IntegerOperation(np.minimum, minimum, (1, 1)),
    "int_maximum": IntegerOperation(np.maximum, maximum, (1, 1)),
    "int_bitwise_and": IntegerOperation(np.bitwise_and, operator.and_),
    "int_bitwise_or": IntegerOperation(np.bitwise_or, operator.or_),
    "int_bitwise_xor": IntegerOperation(np.bitwise_xor, operator.xor),
    "int_where": IntegerOperation(np.where, where),
    "int_less": IntegerOperation(np.less, operator.lt, (-1, 1)),
    "int_less_equal": IntegerOperation(np.less_equal, operator.le, (-1, 1)),
    "int_greater": IntegerOperation(np.greater, operator.gt, (1, -1)),
    "int_greater_equal": IntegerOperation(np.greater_equal, operator.ge, (1, -1)),
    "int_equal": IntegerOperation(np.equal, operator.eq),
    "int_not_equal": IntegerOperation(np.not_equal, operator.ne),
}
DIVISIONS = "int_floor_divide", "int_remainder"
S64: Interval = -(2**63), 2**63 - 1
_AT_CORNERS: dict[str, Callable[..., int]] = {
    "int_add": operator.add,
    "int_subtract": operator.sub,
    "int_multiply": operator.mul,
    "int_minimum": min,
    "int_maximum": max,
}


def interval_of(op: str, arguments: Sequence[Interval]) -> Interval:
    """Bounds on an integer result, as if it could not wrap round."""
    if op == "int_where":
        ends = [*arguments[1], *arguments[2]]
    elif op in _AT_CORNERS:
        ends = list(itertools.starmap(_AT_CORNERS[op], itertools.product(*arguments)))
    elif op == "int_floor_divide" and arguments[1][0] > 0:
        ends = list(itertools.starmap(operator.floordiv, itertools.product(*arguments)))
    elif op == "int_remainder" and arguments[1][0] > 0:
        ends = [0, arguments[1][1] - 1]
    else:  # no other result has more bits than its arguments
        bits = max(abs(end) for interval in arguments for end in interval).bit_length()
        ends = [-(2**bits), 2**bits]
    return min(ends), max(ends)
