"""The plan for the entropy."""

from prim.codegen.planning.tensors import Role
from prim.codegen.rows.plan import plan_rows
from prim.codegen.rows.problem import RowProblem
from prim.desc.data_type import arithmetic_type
from prim.desc.ops.entropy import Entropy, EntropyPrimitiveDesc
from prim.engine.registry import register
from prim.impl.simd.base import FLOAT_TYPES, LAYOUTS, Simd
from prim.impl.simd.entropy import kernel


@register
class SimdEntropy(Simd[EntropyPrimitiveDesc]):
    op = Entropy
    supports = LAYOUTS | FLOAT_TYPES | {"temperature", "diff_src", "diff_dst"}

    def plan(self) -> None:
        op = self.pd.op_desc
        dims = op.src.dims
        self.add_temperature(op.temperature)
        operands = [self.operand("src", dims), self.row_operand("dst", len(dims), op.axis)]
        if op.diff_src:
            operands.append(self.operand("diff_src", dims, Role.OUT))
        if op.diff_dst:
            operands.append(self.row_operand("diff_dst", len(dims), op.axis))
        options = kernel.Options(writes_gradient=op.diff_src is not None)
        real = arithmetic_type(op.src.data_type, self.pd.dst_md.data_type)
        problem = RowProblem(kernel.entropy, options, operands, real)
        plan_rows(self.launch, problem, dims, op.axis)
