"""What the plans of the ops along an axis share."""

from typing import Any, TypeVar

from prim.codegen.planning.geometry import Operand, Planes, boxes, require_plain, row_operand
from prim.codegen.planning.launch_plan import Stage
from prim.codegen.planning.tensors import Role
from prim.codegen.rows.kernel import Options, RowKernel
from prim.codegen.rows.plan import plan_rows
from prim.codegen.rows.problem import RowProblem
from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import DataType
from prim.desc.ops.row_options import RowOption
from prim.impl.simd.base import MODERATE, Simd, require_moderate
from prim.impl.simd.range_check import check_range

AxisPD = TypeVar("AxisPD", bound=AxisPrimitiveDesc[Any])


class SimdAlongAxis(Simd[AxisPD]):
    """The planner starts `operands` with the data, adds the others, and plans a kernel on them."""

    def start_plan(self, data_name: str) -> None:
        self.dims = self.arguments[data_name].dims
        self.operands = [self.operand(data_name, self.dims)]

    def add_per_element(self, *names: str) -> None:
        """Add those of these arguments that the pd has, broadcast to the data's dims."""
        for name in names:
            if name in self.arguments:
                role = Role.OUT if name in self.pd.outputs else Role.IN
                self.operands.append(self.operand(name, self.dims, role))

    def add_per_row(self, *names: str) -> None:
        """Add those of these arguments that the pd has, each with a value for each row."""
        self.operands += [self.per_row(name) for name in names if name in self.arguments]

    def per_row(self, name: str) -> Operand:
        slot = self.launch.slots[name]
        return row_operand(name, self.arguments[name], slot, len(self.dims), self.pd.axis)

    def add_temperature(self) -> None:
        temperature = self.pd.op_desc.temperature
        require_moderate("the temperature", temperature)
        self.launch.add_scalars("temperature", temperature)
        self.launch.restrict("temperature", *MODERATE)

    def check_range(self, option: RowOption, argument: str) -> None:
        """Add a stage that fails if a value of the per-row option is out of its range."""
        md = require_plain(argument, self.arguments[argument])
        operands = [self.operand(argument, md.dims)]
        (box,) = boxes(md.dims, operands)
        values = Planes.along_innermost(box).values(operands) | {
            "low": option.low,
            "high": option.high,
            "also": 0.0 if option.allows_zero else option.low,
        }
        self.launch.stages.append(Stage(check_range, (md.data_type,), values))

    def plan_rows(self, kernel: RowKernel[Options], options: Options, real: DataType) -> None:
        problem = RowProblem(kernel, options, self.operands, real)
        plan_rows(self.launch, problem, self.dims, self.pd.axis)
