"""z = x / temperature + mask, in a form that cannot overflow."""

import math
from typing import NamedTuple

from prim.desc.data_type import DataType
from prim.impl.rows.base import Rows, Step
from prim.impl.vector.value import Value, maximum, muladd, where

_EXPONENT = 0x7FF << 52


class Masking(NamedTuple):
    """How a kernel's "mask" and "diagonal" tensors, if it has them, drop elements."""

    mask: DataType | None = None
    causal: bool = False


class Logits:
    """Calling it gives z / `scale`. The scale is to be applied once the maximum is gone."""

    def __init__(self, rows: Rows, masking: Masking) -> None:
        self._mask = masking.mask
        self._sharpness = 1.0 / rows.number("temperature")
        self.scale = self._sharpness
        if self._mask and self._mask.is_float:
            # The sum needs the temperature first. A power of two keeps it in range, and exact.
            power_of_two = (maximum(self._sharpness, 1.0).bits & _EXPONENT).view(self.scale.element)
            self.scale = power_of_two * 4.0
        if masking.causal:
            rows.limit(rows.counter("diagonal") + rows.length)

    def __call__(self, at: Step) -> Value:
        z = at.load("src")
        if self._mask is DataType.bool:
            z = where(at.is_true("mask"), z, -math.inf)
        elif self._mask:
            z = muladd(z, self._sharpness / self.scale, at.load("mask") * (1.0 / self.scale))
        return at.visible(z, -math.inf)
