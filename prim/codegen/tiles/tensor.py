"""Tensors of any rank, as stacks of matrices.

Axes are counted from the last, which is 0, so tensors of different ranks line up as they broadcast.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.native import WORD
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector.control import Var, loop
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.value import Value, ValueLike
from prim.desc.data_type import DataType
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.tags import MAX_NDIMS

COLUMNS, ROWS = range(2)
"""The axes of a tensor's matrices."""


class TensorType(NamedTuple):
    """What a kernel is compiled to know of a tensor. The value of this name is its `table`."""

    name: str
    data_type: DataType
    has_contiguous_rows: bool


def table(
    slot: int, md: MemoryDesc, rank: int, missing_axes: int = 0, *, in_bytes: bool = False
) -> list[int]:
    """The slot, and each axis's extent and stride. It lacks `missing_axes` at its end."""
    unit = md.data_type.itemsize if in_bytes else 1
    axes = [(1, 0)] * missing_axes
    for extent, stride in zip(md.dims[::-1], md.strides[::-1], strict=True):
        axes.append((1, 0) if extent == 1 else (extent, stride * unit))
    axes += [(1, 0)] * (rank - len(axes))
    return [slot, *itertools.chain(*axes)]


class Tensor:
    def __init__(self, frame: Frame, type: TensorType, vector: VectorType) -> None:
        self.type = type
        words = frame.table(type.name)
        self.first = frame.array(words[0], type.data_type, vector)
        self._extents = (words + 1).every(2)
        self._strides = (words + 2).every(2)

    def extent(self, axis: ValueLike) -> Value:
        return self._extents[axis]

    def stride(self, axis: ValueLike) -> Value:
        """In bytes; 0 if the extent is 1."""
        return self._strides[axis] * self.type.data_type.itemsize

    def matrix(self, index: "Index") -> Matrix:
        """The last two axes, at this index of the others."""
        is_contiguous = self.type.has_contiguous_rows
        step = self.type.data_type.itemsize if is_contiguous else self.stride(COLUMNS)
        return Matrix(self.first, self.stride(ROWS), step).moved(index.weighted_sum(self.stride))


class Axes(NamedTuple):
    """Some of the axes before a matrix's, with an extent for each."""

    first: int
    end: Value
    extent: Callable[[Value], Value]

    def volume(self) -> Value:
        product = Var(1)
        for axis in loop(self.first, self.end):
            product.value *= self.extent(axis)
        return product.value

    def own(self, tensor: Tensor) -> "Axes":
        """With the extents of a tensor that broadcasts to them."""
        return self._replace(extent=tensor.extent)

    def broadcast(self, tensor: Tensor) -> "Axes":
        """With the extents along which that tensor is repeated, and 1 for the others."""
        return self._replace(extent=lambda axis: self.extent(axis) // tensor.extent(axis))


class Index:
    """An index along each of the axes before a matrix's. They start at 0."""

    def __init__(self, rank: Value) -> None:
        self._rank = rank
        self._indices = Pointer.stack(WORD, MAX_NDIMS)
        for axis in loop(ROWS + 1, rank):
            self._indices[axis] = 0

    def __getitem__(self, axis: ValueLike) -> Value:
        return self._indices[axis]

    def advance(self, axes: Axes, steps: Value) -> "Index":
        """Add the index that is so many steps into `axes`, in row-major order."""
        rest = Var(steps)
        for axis in loop(axes.first, axes.end):
            extent = axes.extent(axis)
            self._indices[axis] += rest.value % extent
            rest.value //= extent
        return self

    def weighted_sum(self, weight: Callable[[Value], Value]) -> Value:
        total = Var(0)
        for axis in loop(ROWS + 1, self._rank):
            total.value += self._indices[axis] * weight(axis)
        return total.value
