"""A matrix in memory."""

from typing import Any

import attrs

from prim.codegen.vector.control import loop
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.value import ValueLike, opaque_integer
from prim.desc.data_type import DataType


def pieces(count: Any, size: ValueLike) -> Any:
    """How many pieces of this size it takes to hold `count`, an integer or a Value."""
    return (count + (size - 1)) // size


def rounded_up(count: Any, step: int) -> Any:
    return pieces(count, step) * step


@attrs.frozen(eq=False)
class Matrix:
    """Its steps are in bytes, as NumPy's strides are. It does not know its size."""

    first: Pointer
    row_step: ValueLike
    column_step: ValueLike

    @staticmethod
    def dense(first: Pointer, columns: ValueLike) -> "Matrix":
        itemsize = first.data_type.itemsize
        return Matrix(first, columns * itemsize, itemsize)

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether that is known at compile time."""
        return (
            isinstance(self.column_step, int) and self.column_step == self.first.data_type.itemsize
        )

    def at(self, row: ValueLike, column: ValueLike = 0) -> Pointer:
        """A pointer that runs along the row."""
        stride = self.column_step // self.first.data_type.itemsize
        return self.starting_at(row, column).first.every(stride)

    def starting_at(self, row: ValueLike, column: ValueLike = 0) -> "Matrix":
        return self.moved(row * self.row_step + column * self.column_step)

    def row_apart(self, row: ValueLike) -> "Matrix":
        """As `starting_at`, but in a register of its own unless the distance is a constant."""
        matrix = self.starting_at(row)
        if isinstance(self.row_step, int):
            return matrix
        address = opaque_integer(matrix.first.as_integer())
        return attrs.evolve(
            matrix, first=Pointer.at(address, self.first.data_type, self.first.vector)
        )

    def moved(self, nbytes: ValueLike) -> "Matrix":
        first = (self.first.cast(DataType.u8) + nbytes).cast(self.first.data_type)
        return Matrix(first, self.row_step, self.column_step)

    def transposed(self) -> "Matrix":
        return Matrix(self.first, self.column_step, self.row_step)

    def cast(self, data_type: DataType, vector: VectorType) -> "Matrix":
        """The same rows, which must be contiguous, read as another type."""
        return Matrix(self.first.cast(data_type, vector), self.row_step, data_type.itemsize)

    def fill(self, number: float, rows: ValueLike, columns: ValueLike) -> None:
        """It stores whole vectors, so the rows need room for those."""
        for row in loop(0, rows):
            for column in loop(0, columns, self.first.vector.lanes):
                self.at(row, column).store(0, number)
