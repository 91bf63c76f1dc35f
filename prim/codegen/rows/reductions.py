"""The ways in which a pass combines a row's values."""

import math
import operator
from typing import NamedTuple

from prim.codegen.vector.control import Var
from prim.codegen.vector.emitter import F64
from prim.codegen.vector.lanes import Combine, concatenate, cut
from prim.codegen.vector.value import Value, either_is_nan, quick_maximum, quick_minimum


class Reduction(NamedTuple):
    combine: Combine
    identity: float


SUM = Reduction(operator.add, 0.0)
MAX = Reduction(quick_maximum, -math.inf)
"""It may lose a NaN, as may MIN."""
MIN = Reduction(quick_minimum, math.inf)
ANY_NAN = Reduction(either_is_nan, 0.0)
"""NaN if any value is, else 0."""
ANY_BITS = Reduction(lambda x, y: (x.bits | y.bits).view(x.element), 0.0)
"""The float with each bit that is set in any value."""


class Total:
    """Merges the partial results of a row's blocks; sums move to f64, so error does not grow."""

    def __init__(self, reduction: Reduction, shape: Value) -> None:
        self._reduction = reduction
        self._shape = shape
        self._widens = reduction is SUM and shape.element != F64
        self._total = Var(self._widened(shape.like(reduction.identity)))

    def _widened(self, x: Value) -> Value:
        if not self._widens:
            return x
        return Value.join(half for part in x.split() for half in cut(part, x.lanes // 2)).to(F64)

    def add(self, partial: Value) -> None:
        self._total.value = self._reduction.combine(self._widened(partial), self._total.value)

    def result(self) -> Value:
        if not self._widens:
            return self._total.value
        halves = self._total.value.to(self._shape.element).split()
        return Value.join(concatenate(halves[i : i + 2]) for i in range(0, len(halves), 2))
