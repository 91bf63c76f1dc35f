"""The plan for logsumexp."""

from prim.codegen.planning.geometry import require_plain
from prim.codegen.planning.tensors import Role
from prim.codegen.rows.plan import plan_rows
from prim.codegen.rows.problem import RowProblem
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.ops.logsumexp import LogSumExp, LogSumExpPrimitiveDesc
from prim.engine.registry import register
from prim.impl.simd.base import BYTE_TYPES, FLOAT_TYPES, LAYOUTS, Simd
from prim.impl.simd.logsumexp import kernel
from prim.impl.simd.shared.logits import Masking


@register
class SimdLogSumExp(Simd[LogSumExpPrimitiveDesc]):
    op = LogSumExp
    supports = LAYOUTS | {
        *(*FLOAT_TYPES, *BYTE_TYPES, DataType.bool),
        *("temperature", "mask", "weight", "return_sign"),
    }

    def plan(self) -> None:
        op = self.pd.op_desc
        dims = op.src.dims
        self.add_temperature(op.temperature)
        operands = [self.operand(name, dims) for name in self.pd.inputs]
        for name in self.pd.outputs:
            require_plain(name, self.arguments[name])
            operands.append(self.operand(name, dims, Role.ROW))
        body = kernel.weighted if op.weight else kernel.plain
        masking = Masking(op.mask.data_type if op.mask else None)
        real = arithmetic_type(op.src.data_type, self.pd.dst_md.data_type)
        plan_rows(self.launch, RowProblem(body, masking, operands, real), dims, op.axis)
