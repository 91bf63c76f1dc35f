"""Treats several axes as if they were one."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims, stride_order, with_rank
from prim.desc.tensors import check_broadcast

Axis = int | Sequence[int] | None


class Axes(tuple[int, ...]):
    """Axes that are known to be ints. A plain tuple is no key, since (1.0, 2) equals (1, 2)."""


def is_single(axis: Any, ndims: int) -> bool:
    return ndims > 0 and axis is not None and not isinstance(axis, (tuple, list))


def axes_of(axis: Any, ndims: int) -> tuple[int, ...]:
    """The axes counted from the front. A scalar has none, but may be said to have axis 0 or -1."""
    if type(axis) is int and -ndims <= axis < ndims:
        return (axis % ndims,)
    if axis is None:
        return tuple(range(ndims))
    listed = axis if isinstance(axis, (tuple, list)) else [axis]
    axes = tuple([checks.axis(each, ndims or 1) for each in listed])
    if len(set(axes)) < len(axes):
        raise InvalidArguments(f"axis: expected distinct axes, got {axis}")
    return axes if ndims else ()


class Folding:
    """Moves some axes to the end and merges them, in the order that avoids a copy if any does."""

    def __init__(self, shape: Dims, strides: Dims, axis: Any) -> None:
        axes = axes_of(axis, len(shape))
        self._shape = shape
        others = [dim for dim in range(len(shape)) if dim not in axes]
        self._merged = [dim for dim in stride_order(shape, strides) if dim in axes]
        self._order = others + self._merged
        self._kept = len(others)

    def fold_md(self, name: str, md: MemoryDesc) -> MemoryDesc:
        """As `fold`, for a tensor that it does not have to copy."""
        check_broadcast(name, md, self._shape)
        dims = with_rank(md.dims, len(self._shape))
        strides = [0] * (len(dims) - md.ndims) + list(md.strides)
        expanded = self._expanded(dims)
        for dim in self._merged:
            if dims[dim] != expanded[dim]:
                strides[dim] = 0
        moved = MemoryDesc(expanded, md.data_type, strides=strides).transpose(self._order)
        return moved.reshape(self._folded_shape(moved.dims))

    def fold(self, array: np.ndarray) -> np.ndarray:
        """`array` may broadcast to the shape."""
        if array.shape != self._shape:
            array = array.reshape(with_rank(array.shape, len(self._shape)))
            if (shape := self._expanded(array.shape)) != array.shape:
                array = np.broadcast_to(array, shape)
        moved = array.transpose(self._order)
        return moved.reshape(self._folded_shape(moved.shape))

    def unfold_into(self, array: np.ndarray, folded: np.ndarray) -> None:
        moved = array.transpose(self._order)
        moved[...] = folded.reshape(moved.shape)

    def _expanded(self, dims: Dims) -> Dims:
        """Broadcast along the merged axes, unless one value serves a whole row."""
        if all([dims[dim] == 1 for dim in self._merged]):
            return dims
        return tuple([self._shape[dim] if dim in self._merged else n for dim, n in enumerate(dims)])

    def _folded_shape(self, moved: Dims) -> Dims:
        return (*moved[: self._kept], math.prod(moved[self._kept :]))
