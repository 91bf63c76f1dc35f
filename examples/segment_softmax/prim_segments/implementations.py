"""Launches the kernels, on the pd's inputs and then its output."""

import math
from collections.abc import Callable

import prim
from prim.kernel import Kernel, parallel
from prim_segments import kernels
from prim_segments.ops import SegmentSoftmax, SegmentSoftmaxBackward

_MOST_LANES = 8


class _OnSegments(prim.Implementation):
    name = "example:segments"
    supports = {"f32", "f64", "s32", "s64"}
    kernel: Kernel

    def build(self) -> Callable[[prim.ExecContext], None]:
        pd = self.pd
        data, offsets = pd.dst_md, pd.op_desc.offsets
        heads = math.prod(data.dims[1:])
        segments = offsets.size - 1
        lanes = math.gcd(heads, _MOST_LANES)
        launch = parallel(
            self.kernel.compile(pd.engine.isa, data.data_type, offsets.data_type, lanes),
            math.ceil(segments / kernels.SEGMENTS_PER_TASK),
            threads=pd.engine.threads,
            work=data.size,
            segments=segments,
            heads=heads,
        )
        names = [*pd.inputs, *pd.outputs]
        return lambda ctx: launch(*[ctx[name].raw() for name in names])


class VectorForward(_OnSegments):
    op = SegmentSoftmax
    kernel = kernels.forward


class VectorBackward(_OnSegments):
    op = SegmentSoftmaxBackward
    kernel = kernels.backward
