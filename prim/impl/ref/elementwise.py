"""Reference sum and reorder."""

import numpy as np

from prim.desc.attr import runtime_values
from prim.desc.data_type import LARGEST_FP8, DataType, arithmetic_type
from prim.desc.ops.reorder import Reorder, ReorderPrimitiveDesc, has_arithmetic
from prim.desc.ops.sum import Sum, SumPrimitiveDesc
from prim.engine.context import ExecContext
from prim.engine.memory import Memory, storage_of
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
    supports = TYPES_AND_LAYOUTS | {
        *("runtime_scales", "runtime_zero_points", "vary_along", "post_ops", "saturate")
    }

    def compute(self, ctx: ExecContext) -> None:
        dst = self.pd.dst_md
        for chunk in map(Chunk, windows(dst, dst.dims, CHUNK_ELEMENTS)):
            values = chunk.stored(ctx["src"])
            if has_arithmetic(self.pd.attr):
                values = self._with_attributes(ctx, chunk, values)
            chunk.write(ctx["dst"], values)

    def _with_attributes(self, ctx: ExecContext, chunk: Chunk, x: np.ndarray) -> np.ndarray:
        """The rounding of each step is part of the result."""
        dst_type = self.pd.dst_md.data_type
        real = arithmetic_type(self.pd.src_md.data_type, dst_type).numpy
        given = {
            each.name: _along_axes(ctx[each.name], each.axes, chunk)
            for each in runtime_values(self.pd.attr, self.pd.dst_md.dims)
        }
        if "src_zero_point" in given:
            x = x.astype(np.float64) - given["src_zero_point"]
        x = x.astype(real) * given.get("src_scale", 1)
        if self.pd.accumulation is not None:
            x = x + chunk.stored(ctx["dst"]).astype(real) * real.type(self.pd.accumulation)
        x = x / given.get("dst_scale", 1)
        if "dst_zero_point" in given:
            x = np.rint(x).astype(np.float64) + given["dst_zero_point"]
        if self.pd.attr.saturate and dst_type in LARGEST_FP8:
            x = np.clip(x, -LARGEST_FP8[dst_type], LARGEST_FP8[dst_type])
        return x


def _along_axes(memory: Memory, axes: tuple[int, ...], chunk: Chunk) -> np.ndarray:
    values = storage_of(memory).read([chunk.window[axis] for axis in axes])
    return values.reshape([size if dim in axes else 1 for dim, size in enumerate(chunk.shape)])


def _accumulator(data_types: set[DataType]) -> np.dtype:
    """The rounding of each step is part of a sum's result. Wide integers need more than f32."""
    if DataType.s64 in data_types:
        return np.dtype(np.longdouble)
    if DataType.s32 in data_types:
        return np.dtype(np.float64)
    return arithmetic_type(*data_types).numpy


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.itemsize <= 2 else values
