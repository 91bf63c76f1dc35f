"""The dims and strides of a launch's arrays, read on each run, so that one plan serves any lengths.

Axes are counted from the last, which is 0, so tensors of different ranks line up as they broadcast.
"""

from collections.abc import Callable
from typing import NamedTuple

from prim.codegen.compiler.frame import WORD, Frame, array_object, words_at
from prim.codegen.compiler.object_layout import DATA, NDIM, SHAPE, STRIDES
from prim.codegen.tiles.matrix import Matrix
from prim.codegen.vector.control import Var, loop
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.value import Value, ValueLike, where
from prim.desc.data_type import DataType
from prim.desc.layout.tags import MAX_NDIMS

COLUMNS, ROWS = range(2)
"""The axes of a tensor's matrices."""


class TensorType(NamedTuple):
    """What a kernel is compiled to know of an array. The value of this name is its slot."""

    name: str
    data_type: DataType
    has_contiguous_rows: bool


class Tensor:
    def __init__(
        self, frame: Frame, type: TensorType, vector: VectorType, missing_axes: int = 0
    ) -> None:
        """The array counts as having `missing_axes` more at its end, of extent 1."""
        self.type = type
        array = array_object(frame, frame.integer(type.name))
        self._first = Pointer.at(array[DATA], type.data_type, vector)
        self.rank = (array[NDIM] & 0xFFFFFFFF) + missing_axes
        dims, strides = (words_at(array[field]) for field in (SHAPE, STRIDES))
        # Both start as zeros, which suits an axis that the array lacks.
        self._last_indices = Pointer.stack(WORD, MAX_NDIMS)
        self._strides = Pointer.stack(WORD, MAX_NDIMS)
        for dim in loop(0, self.rank - missing_axes):
            axis = self.rank - 1 - dim
            self._last_indices[axis] = dims[dim] - 1
            self._strides[axis] = where(dims[dim] == 1, 0, strides[dim])

    def extent(self, axis: ValueLike) -> Value:
        return self._last_indices[axis] + 1

    def stride(self, axis: ValueLike) -> Value:
        """In bytes; 0 if the extent is 1."""
        return self._strides[axis]

    def matrix(self, index: "Index") -> Matrix:
        """The last two axes, at this index of the others."""
        is_contiguous = self.type.has_contiguous_rows
        step = self.type.data_type.itemsize if is_contiguous else self.stride(COLUMNS)
        return Matrix(self._first, self.stride(ROWS), step).moved(index.weighted_sum(self.stride))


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
