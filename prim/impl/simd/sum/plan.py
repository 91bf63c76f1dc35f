"""The plan for a sum."""

from prim.codegen.planning.geometry import boxes, operand
from prim.codegen.planning.tensors import Role
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.ops.sum import Sum, SumPrimitiveDesc
from prim.engine.registry import register
from prim.impl.simd.base import BYTE_TYPES, FLOAT_TYPES, LAYOUTS, WIDE_INTEGER_TYPES, Simd
from prim.impl.simd.shared.stream_plan import plan_stream
from prim.impl.simd.sum import kernel


@register
class SimdSum(Simd[SumPrimitiveDesc]):
    op = Sum
    supports = LAYOUTS | FLOAT_TYPES | BYTE_TYPES | WIDE_INTEGER_TYPES | {DataType.bool, "scales"}

    def plan(self) -> None:
        dims = self.pd.dst_md.dims
        self.launch.add_scalars("scales", *self.pd.scales)
        operands = [self.operand("dst", dims, Role.OUT)]
        operands += [operand("src", md, slot, dims) for slot, md in enumerate(self.pd.src_md)]
        types = {each.data_type for each in operands}
        real = DataType.f64 if types & WIDE_INTEGER_TYPES else arithmetic_type(*types)
        for box in boxes(dims, operands):
            plan_stream(self.launch, kernel.scaled_sum, operands, box, real)
