"""z = x / temperature + mask, in a form that cannot overflow."""

import math

from prim.codegen.rows.base import Rows, Step
from prim.codegen.vector.emitter import F64
from prim.codegen.vector.maths import exp_nonpositive
from prim.codegen.vector.value import Value, maximum, muladd, where
from prim.desc.data_type import DataType

_EXPONENT = 0x7FF << 52


def headroom(inverse_temperature: Value) -> Value:
    """An f64 power of two by which z can be divided so that it is in range, and still exact."""
    return (maximum(inverse_temperature, 1.0).bits & _EXPONENT).view(F64) * 4.0


def mask_type(rows: Rows) -> DataType | None:
    return rows.tensors["mask"].data_type if "mask" in rows.tensors else None


def limit_to_diagonal(rows: Rows) -> None:
    rows.limit(rows.counter("diagonal") + rows.length)


class Logits:
    """Calling it gives z / scale. Subtract the maximum before multiplying by the scale.

    It uses the tensors "mask", "diagonal" and "row_temperature", if the kernel has them.
    """

    def __init__(self, rows: Rows) -> None:
        self._mask = mask_type(rows)
        if "row_temperature" in rows.tensors:
            inverse_temperature = 1.0 / rows.load("row_temperature", DataType.f64)
        else:
            inverse_temperature = 1.0 / rows.number("temperature")
        # A float mask is added after the division by the temperature, so that cannot wait.
        adds_mask = self._mask and self._mask.is_float
        scale = headroom(inverse_temperature) if adds_mask else inverse_temperature
        precision = rows.vector.element if scale.lanes else F64
        self._scale = scale.to(precision)
        self._src_factor = (inverse_temperature / scale).to(precision)
        self._mask_factor = (1.0 / scale).to(precision)
        if "diagonal" in rows.tensors:
            limit_to_diagonal(rows)

    def __call__(self, at: Step) -> Value:
        z = at.load("src")
        if self._mask is DataType.bool:
            z = where(at.is_true("mask"), z, -math.inf)
        elif self._mask:
            mask = at.load("mask") * _here(at, self._mask_factor)
            z = muladd(z, _here(at, self._src_factor), mask)
        return at.visible(z, -math.inf)

    def scale(self, at: Step) -> Value:
        return _here(at, self._scale)

    def as_z(self, per_row: Value) -> Value:
        """A per-row value, such as the maximum, multiplied by the scale."""
        return per_row * self._scale

    def exponential(self, at: Step, distance: Value, stored_as: DataType | None = None) -> Value:
        """exp(distance * scale), for a distance below the maximum."""
        if self._scale.lanes:
            return exp_nonpositive(distance * self.scale(at), 1.0, stored_as)
        return exp_nonpositive(distance, self._scale, stored_as)


def _here(at: Step, factor: Value) -> Value:
    """A factor that is a scalar, or else a per-row value."""
    return at[factor] if factor.lanes else factor
