"""Runs a call along an axis, or along several as if they were one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import stride_order
from prim.functions.plans import Numbers, Ran, Rows, run

Axis = int | Sequence[int] | None


def run_along(
    call: Any,
    axis: Axis,
    inputs: Sequence[np.ndarray],
    result: np.ndarray,
    numbers: Numbers = (),
    *,
    per_row: Sequence[np.ndarray] = (),
) -> Ran | None:
    """As `plans.run`, for a call whose field `axis` is still -1. The inputs broadcast to the first.

    `per_row` are further inputs, with the rows' dims.
    """
    data = inputs[0]
    if not is_single(axis, data.ndim):
        folding = Folding(data, axis)
        folded = folding.fold(result)
        run_along(
            call, -1, [folding.fold(array) for array in inputs], folded, numbers, per_row=per_row
        )
        folding.unfold_into(result, folded)
        return None
    along = checks.axis(axis, data.ndim)
    arrays = (*inputs, *per_row, result)
    if along != data.ndim - 1:
        return run(call._replace(axis=along), arrays, numbers)
    rows = last_axis_rows(inputs, [len(arrays) - 1])
    return run(call, arrays, numbers, rows)


def run_reducing(
    call: Any,
    axis: int,
    inputs: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    numbers: Numbers,
) -> Ran | None:
    """As `run_along`, for one checked axis and results that have a value for each row."""
    arrays = (*inputs, *results)
    if axis != inputs[0].ndim - 1:
        return run(call._replace(axis=axis), arrays, numbers)
    return run(call, arrays, numbers, last_axis_rows(inputs, []))


class Folded(NamedTuple):
    arrays: Sequence[np.ndarray]
    axis: int
    """The one axis of those arrays that stands for `axes`."""
    axes: tuple[int, ...]


def fold_if_several(arrays: Sequence[np.ndarray], axis: Axis) -> Folded:
    """The arrays broadcast to the first. For a single axis they stay as they are."""
    ndim = arrays[0].ndim
    if is_single(axis, ndim):
        along = checks.axis(axis, ndim)
        return Folded(arrays, along, (along,))
    folding = Folding(arrays[0], axis)
    return Folded([folding.fold(array) for array in arrays], ndim - len(folding.axes), folding.axes)


def last_axis_rows(inputs: Sequence[np.ndarray], full_results: list[int]) -> Rows | None:
    """The inputs that span the first one's last axis, and the results at these places."""
    last = inputs[0].shape[-1:]
    places = []
    for place, array in enumerate(inputs):
        if array.shape[-1:] == last:
            places.append(place)
        elif array.shape[-1:] not in ((1,), ()):
            return None  # it does not broadcast, as the descriptor will say
    return Rows(places + full_results)


def is_single(axis: Any, ndims: int) -> bool:
    return ndims > 0 and not isinstance(axis, tuple | list | None)


def axes_of(axis: Any, ndims: int) -> tuple[int, ...]:
    """The axes counted from the front. A scalar has none, but may be said to have axis 0 or -1."""
    if axis is None:
        return tuple(range(ndims))
    listed = axis if isinstance(axis, (tuple, list)) else [axis]
    axes = tuple(checks.axis(each, ndims or 1) for each in listed)
    if len(set(axes)) < len(axes):
        raise InvalidArguments(f"axis: expected distinct axes, got {axis}")
    return axes if ndims else ()


class Folding:
    """Moves some axes to the end and merges them, in the order that avoids a copy if any does."""

    def __init__(self, like: np.ndarray, axis: Any) -> None:
        self.axes = axes_of(axis, like.ndim)
        self._shape = like.shape
        self._others = [dim for dim in range(like.ndim) if dim not in self.axes]
        self._merged = [dim for dim in stride_order(like.shape, like.strides) if dim in self.axes]

    def fold(self, array: np.ndarray) -> np.ndarray:
        """`array` may broadcast to the shape; it is expanded only along the merged axes."""
        array = array.reshape((1,) * (len(self._shape) - array.ndim) + array.shape)
        moved = array.transpose(self._others + self._merged)
        kept = len(self._others)
        if any(size != 1 for size in moved.shape[kept:]):
            sizes = [self._shape[dim] for dim in self._merged]
            if list(moved.shape[kept:]) != sizes:
                moved = np.broadcast_to(moved, (*moved.shape[:kept], *sizes))
        return moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:]))

    def unfold_into(self, array: np.ndarray, folded: np.ndarray) -> None:
        """Put the values back, unless `folded` is a view of `array` already."""
        if not np.may_share_memory(array, folded):
            moved = array.transpose(self._others + self._merged)
            moved[...] = folded.reshape(moved.shape)
