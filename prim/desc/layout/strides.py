"""Arithmetic on dims and strides."""

import math
from collections.abc import Collection, Sequence

Dims = tuple[int, ...]


def without_axis(dims: Dims, axis: int) -> Dims:
    """The dims of a tensor that has one value for each row along `axis`."""
    return dims[:axis] + dims[axis + 1 :]


def without_axes(dims: Dims, axes: Collection[int]) -> Dims:
    """As `without_axis`, for rows that span several axes."""
    return tuple([size for dim, size in enumerate(dims) if dim not in axes])


def with_extent(dims: Dims, axis: int, extent: int) -> Dims:
    return (*dims[:axis], extent, *dims[axis + 1 :])


def with_rank(dims: Sequence[int], rank: int) -> Dims:
    """With leading dims of 1, as broadcasting adds them."""
    return (1,) * (rank - len(dims)) + tuple(dims)


def dense_strides(dims: Sequence[int], order: Sequence[int], innermost: int = 1) -> Dims:
    """The strides without gaps for dimensions that nest in `order`, outermost first."""
    strides = [0] * len(dims)
    for dim in reversed(order):
        strides[dim] = innermost
        innermost *= dims[dim] or 1
    return tuple(strides)


def stride_order(dims: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The dimensions, outermost first. Those that do not move in memory keep their place."""
    order = list(range(len(dims)))
    moving = [dim for dim in order if dims[dim] > 1 and strides[dim]]
    by_stride = sorted(moving, key=lambda dim: abs(strides[dim]), reverse=True)
    for place, dim in zip(moving, by_stride, strict=True):
        order[place] = dim
    return order


def overlaps_itself(dims: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the dimensions fail to nest. Broadcast dimensions, of stride 0, do not count."""
    span = 1
    for dim in reversed(stride_order(dims, strides)):
        if dims[dim] > 1 and strides[dim]:
            if strides[dim] < span:
                return 0 not in dims
            span += (dims[dim] - 1) * strides[dim]
    return False


def reshaped_strides(
    dims: Dims, strides: Dims, new_dims: Dims, blocked: Collection[int] = ()
) -> tuple[Dims, dict[int, int]] | None:
    """The strides of a reshape in place, and where each blocked dimension went; or None.

    The volumes must be equal and not zero.
    """
    old = [dim for dim, size in enumerate(dims) if size != 1 or dim in blocked]
    new_strides = [1] * len(new_dims)
    moved = {}
    end = len(new_dims)
    while old:
        group = [old.pop()]
        if dims[group[0]] != 1:
            while new_dims[end - 1] == 1:
                end -= 1
                new_strides[end] = strides[group[0]]
        if end == 0:
            return None
        start = end - 1
        while excess := math.prod(new_dims[start:end]) - math.prod(dims[dim] for dim in group):
            if excess < 0:
                start -= 1
                continue
            outer = old.pop()
            inner = group[-1]
            if strides[outer] != strides[inner] * dims[inner]:
                return None
            group.append(outer)
        if any(dim in blocked for dim in group):
            if len(group) > 1 or end - start > 1:
                return None
            moved[group[0]] = start
        part = new_dims[start:end]
        new_strides[start:end] = dense_strides(part, range(len(part)), strides[group[0]])
        end = start
    if end < len(new_dims):
        new_strides[:end] = [new_strides[end] * new_dims[end]] * end
    return tuple(new_strides), moved
