"""The plan for logsumexp."""

from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.logsumexp import LogSumExp, LogSumExpPrimitiveDesc
from prim.engine.registry import register
from prim.impl.rows.geometry import require_plain
from prim.impl.rows.layout import Role
from prim.impl.rows.plan import plan_rows
from prim.impl.rows.problem import RowProblem
from prim.impl.simd.base import BYTE_TYPES, FLOAT_TYPES, LAYOUTS, Simd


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
        kernel = self.kernels.weighted if op.weight else self.kernels.plain
        masking = self.kernels.Masking(op.mask and op.mask.data_type)
        real = arithmetic_type(op.src.data_type, self.pd.dst_md.data_type)
        plan_rows(self.launch, RowProblem(kernel, masking, operands, real), dims, op.axis)
