"""The sum of exponentials, kept apart from the 1 that a row's maximum contributes."""

from prim.desc.data_type import DataType
from prim.impl.simd.rows import Rows
from prim.impl.vector.convert import Narrowing
from prim.impl.vector.value import Value, where


def terms(distance: Value, exponential: Value) -> list[Value]:
    """What to sum for `excess`, from x - max and its exponential."""
    return [exponential, where(distance < 0.0, exponential, 0.0)]


def excess(total: Value, below_top: Value) -> Value:
    """total - 1. With a single maximum that is the sum of the others, exact however small."""
    return where(total < 1.5, below_top, total - 1.0)


def narrowing(rows: Rows, *, estimate: bool = False) -> Narrowing:
    """The cheapest rounding to bf16 that the inputs allow."""
    inputs = [tensor for tensor in rows.tensors.values() if tensor.role in ("in", "row")]
    if any(t.data_type.is_float and t.data_type is not DataType.bf16 for t in inputs):
        return Narrowing.MAY_FLUSH
    return Narrowing.ESTIMATE if estimate else Narrowing.FROM_BF16
