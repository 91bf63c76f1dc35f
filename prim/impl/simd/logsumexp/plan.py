"""The plan for logsumexp."""

from prim.codegen.planning.geometry import require_plain
from prim.codegen.planning.tensors import Role
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.ops.logsumexp import LogSumExp, LogSumExpPrimitiveDesc
from prim.engine.registry import register
from prim.impl.simd.base import BYTE_TYPES, FLOAT_TYPES, LAYOUTS
from prim.impl.simd.logsumexp import kernel
from prim.impl.simd.shared.axis_plan import SimdAlongAxis


@register
class SimdLogSumExp(SimdAlongAxis[LogSumExpPrimitiveDesc]):
    op = LogSumExp
    supports = LAYOUTS | {
        *(*FLOAT_TYPES, *BYTE_TYPES, DataType.bool),
        *("temperature", "mask", "weight", "return_sign"),
    }

    def plan(self) -> None:
        op = self.pd.op_desc
        self.start_plan("src")
        self.add_temperature()
        self.add_per_element("mask", "weight")
        for name in self.pd.outputs:
            require_plain(name, self.arguments[name])
            self.operands.append(self.operand(name, self.dims, Role.ROW))
        real = arithmetic_type(op.src.data_type, self.pd.dst_md.data_type)
        self.plan_rows(kernel.weighted if op.weight else kernel.plain, None, real)
