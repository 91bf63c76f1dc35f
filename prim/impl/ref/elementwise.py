"""Reference sum and reorder."""

import numpy as np

from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.reorder import Reorder, ReorderPrimitiveDesc
from prim.desc.sum import Sum, SumPrimitiveDesc
from prim.engine.context import ExecContext
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference
from prim.impl.ref.chunks import CHUNK_ELEMENTS, Chunk, windows


@register
class RefSum(Reference[SumPrimitiveDesc]):
    op = Sum
    supports = TYPES_AND_LAYOUTS | {"scales"}

    def compute(self, ctx: ExecContext) -> None:
        dst = self.pd.dst_md
        dtype = _accumulator({md.data_type for md in (*self.pd.src_md, dst)})
        for chunk in map(Chunk, windows(dst, dst.dims, CHUNK_ELEMENTS)):
            terms = (
                _widened(chunk.stored(source)).astype(dtype) * dtype.type(scale)
                for source, scale in zip(ctx["src"], self.pd.scales, strict=True)
            )
            chunk.write(ctx["dst"], sum(terms, next(terms)))


@register
class RefReorder(Reference[ReorderPrimitiveDesc]):
    op = Reorder
    supports = TYPES_AND_LAYOUTS

    def compute(self, ctx: ExecContext) -> None:
        dst = self.pd.dst_md
        for chunk in map(Chunk, windows(dst, dst.dims, CHUNK_ELEMENTS)):
            chunk.write(ctx["dst"], chunk.stored(ctx["src"]))


def _accumulator(data_types: set[DataType]) -> np.dtype:
    """The rounding of each step is part of a sum's result. Wide integers need more than f32."""
    if DataType.s64 in data_types:
        return np.dtype(np.longdouble)
    if DataType.s32 in data_types:
        return np.dtype(np.float64)
    return arithmetic_type(*data_types).numpy


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.itemsize == 2 else values
