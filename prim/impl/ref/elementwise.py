"""Reference sum and reorder."""

import numpy as np

from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.reorder import Reorder
from prim.desc.sum import Sum
from prim.engine.context import ExecContext
from prim.impl.ref.base import EVERY_TYPE_AND_LAYOUT, Reference


class RefSum(Reference):
    op = Sum
    supports = EVERY_TYPE_AND_LAYOUT | {"scales"}

    def compute(self, ctx: ExecContext) -> dict[str, np.ndarray]:
        dtype = _accumulator([md.data_type for md in (*self.pd.src_md, self.pd.dst_md)])
        terms = (
            _widened(source.numpy()).astype(dtype) * dtype.type(scale)
            for source, scale in zip(ctx["src"], self.pd.scales, strict=True)
        )
        return {"dst": np.asarray(sum(terms, next(terms)))}


class RefReorder(Reference):
    op = Reorder
    supports = EVERY_TYPE_AND_LAYOUT

    def compute(self, ctx: ExecContext) -> dict[str, np.ndarray]:
        return {"dst": ctx["src"].numpy()}


def _accumulator(data_types: list[DataType]) -> np.dtype:
    """The rounding of each step is part of a sum's result. Wide integers need more than f32."""
    if DataType.s64 in data_types:
        return np.dtype(np.longdouble)
    return (
        np.dtype(np.float64) if DataType.s32 in data_types else arithmetic_type(*data_types).numpy
    )


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.itemsize == 2 else values
