"""The plan for a sum."""

from prim.codegen.planning.geometry import boxes, operand
from prim.codegen.planning.tensors import Role
from prim.desc.ops.sum import Sum, SumPrimitiveDesc
from prim.engine.registry import register
from prim.impl.simd.base import ALL_TYPES, LAYOUTS, Simd, arithmetic_type_with_integers
from prim.impl.simd.shared.stream_plan import plan_stream
from prim.impl.simd.sum import kernel


@register
class SimdSum(Simd[SumPrimitiveDesc]):
    op = Sum
    supports = LAYOUTS | ALL_TYPES | {"scales"}

    def plan(self) -> None:
        dims = self.pd.dst_md.dims
        self.launch.add_scalars("scales", *self.pd.scales)
        operands = [self.operand("dst", dims, Role.OUT)]
        operands += [operand("src", md, slot, dims) for slot, md in enumerate(self.pd.src_md)]
        real = arithmetic_type_with_integers([each.data_type for each in operands])
        for box in boxes(dims, operands):
            plan_stream(self.launch, kernel.scaled_sum, operands, box, real)
