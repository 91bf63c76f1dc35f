"""What the kernels that sum exponentials share."""

from typing import NamedTuple

from prim.codegen.planning.tensors import Role
from prim.codegen.rows.base import Rows
from prim.codegen.vector.convert import Narrowing
from prim.codegen.vector.maths import log1p_nonnegative
from prim.codegen.vector.value import Value, muladd, where
from prim.desc.data_type import DataType


class Normaliser(NamedTuple):
    """The sum of exp(x - max), and the same sum over the x below the maximum."""

    total: Value
    below_max: Value

    @classmethod
    def terms(cls, distance: Value, exponential: Value) -> "Normaliser":
        """What to sum, from x - max and its exponential."""
        return cls(exponential, where(distance < 0.0, exponential, 0.0))

    def excess(self) -> Value:
        """total - 1. With a single maximum that is the sum of the others, exact however small."""
        return where(self.total < 1.5, self.below_max, self.total - 1.0)

    def log(self) -> Value:
        return log1p_nonnegative(self.excess())


def half_distance(x: Value, half_max: Value) -> Value:
    """(x - max) / 2, which cannot overflow as the whole distance can."""
    return muladd(x, 0.5, -half_max)


def narrowing(rows: Rows, *, estimate: bool = False) -> Narrowing:
    """The cheapest rounding to bf16 that the inputs allow."""
    types = {tensor.data_type for tensor in rows.tensors.values() if tensor.role is not Role.OUT}
    if any(each.is_float and each is not DataType.bf16 for each in types):
        return Narrowing.MAY_FLUSH
    return Narrowing.ESTIMATE if estimate else Narrowing.FROM_BF16


def times(weight: Value, value: Value) -> Value:
    """A weight or a probability of 0 adds nothing, even with the logarithm -inf."""
    return where(weight == 0.0, 0.0, weight * value)


def skip_ignored_rows(rows: Rows, indices: Value) -> None:
    """Give a length of 0 to each row whose s32 index is negative."""
    rows.limit(where(indices >= 0, indices.like(rows.length), 0))
