"""The plan for logsumexp."""

from prim.desc.data_type import arithmetic_type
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
    supports = LAYOUTS | FLOAT_TYPES | BYTE_TYPES

    def plan(self) -> None:
        src = self.pd.src_md
        dst = require_plain("dst", self.pd.dst_md)
        operands = [self.operand("src", src.dims), self.operand("dst", src.dims, Role.ROW)]
        real = arithmetic_type(src.data_type, dst.data_type)
        problem = RowProblem(self.kernels.logsumexp, None, operands, real)
        plan_rows(self.launch, problem, src.dims, self.pd.axis)
