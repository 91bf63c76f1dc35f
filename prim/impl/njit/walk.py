"""Divides the rows of a problem into tasks: single rows, or bundles of them.

It runs when a problem is offered, which is too early to import Numba.
"""

import math
from typing import NamedTuple

import numpy as np

BUNDLE_ROWS = 16  # prim.interop.numba.LANES
SHORT_ROW = 32  # prim.interop.numba.SHORT_ROW
_FEW_ROWS = 4  # fewer leave too much of a bundle empty


def bundles_span_inner(outer: int, inner: int) -> bool:
    """Whether a bundle's rows differ in their inner index, which makes them adjacent in memory."""
    return inner >= _FEW_ROWS or inner > outer


class Walk(NamedTuple):
    """How the rows of one problem are divided into tasks."""

    outer: int
    inner_dims: tuple[int, ...]
    """The inner size for a walk in bundles, and nothing for a walk along each row."""
    tasks: int

    @staticmethod
    def of(outer: int, axis_size: int, inner: int) -> "Walk":
        if inner == 1 and axis_size > SHORT_ROW:
            return Walk(outer, (), tasks=outer)
        if bundles_span_inner(outer, inner):
            return Walk(outer, (inner,), tasks=outer * math.ceil(inner / BUNDLE_ROWS))
        return Walk(outer, (inner,), tasks=inner * math.ceil(outer / BUNDLE_ROWS))

    def shaped(self, array: np.ndarray) -> np.ndarray:
        """A tensor, or a value for each row, as the kernels take it."""
        return array.reshape(self.outer, -1, *self.inner_dims)

    def room_dims(self, axis_size: int) -> tuple[int, ...]:
        """Scratch for the rows of one task."""
        if not self.inner_dims:
            return (axis_size,)
        return (axis_size, min(BUNDLE_ROWS, max(self.outer, *self.inner_dims)))
