"""The plan for a row function."""

from prim.codegen.planning.geometry import Operand, operand, row_operand
from prim.codegen.planning.tensors import Role
from prim.codegen.rows.plan import plan_rows
from prim.codegen.rows.problem import RowProblem
from prim.codegen.rows.row_sums import plan_row_sums
from prim.desc.ops.rowwise.descriptor import (
    Rowwise,
    RowwisePrimitiveDesc,
    first_input,
    summed_results,
)
from prim.desc.ops.rowwise.program import CASTS
from prim.desc.pd_state import members
from prim.desc.primitive_desc import state_of
from prim.engine.registry import register
from prim.impl.simd.base import ALL_TYPES, LAYOUTS, Simd, arithmetic_type_with_integers
from prim.impl.simd.rowwise import kernel
from prim.impl.simd.rowwise.schedule import RowwiseOptions, result_name


@register
class SimdRowwise(Simd[RowwisePrimitiveDesc]):
    op = Rowwise
    supports = LAYOUTS | ALL_TYPES

    def plan(self) -> None:
        op = self.pd.op_desc
        dims = first_input(op).dims
        for name, number in op.numbers().items():
            self.launch.add_scalars(name, number, name=f"number {name}")
        tables = state_of(self.pd).never_in_place
        operands = [
            self.operand(name, dims, Role.TABLE if name in tables else Role.IN)
            for name in op.tensors()
        ]
        summed = summed_results(op)
        operands += self._results(summed)
        types = {each.data_type for each in operands}
        types |= {CASTS[node.op] for node in op.program.nodes if node.op in CASTS}
        real = arithmetic_type_with_integers(types)
        options = RowwiseOptions(op.program.without_casts_to(real), tuple(sorted(tables)), summed)
        problem = RowProblem(kernel.evaluate, options, operands, real)
        plan = plan_row_sums if summed else plan_rows
        plan(self.launch, problem, dims, op.axis)

    def _results(self, summed: tuple[int, ...]) -> list[Operand]:
        op = self.pd.op_desc
        results = []
        for number, md in enumerate(members(self.pd.dst_md)):
            name = result_name(number)
            slot = self.launch.slots["dst"] + number
            if op.program.is_per_element(number):
                role = Role.SUM if number in summed else Role.OUT
                results.append(operand(name, md, slot, first_input(op).dims, role))
            else:
                results.append(row_operand(name, md, slot, self.pd.ndims, op.axis))
        return results
