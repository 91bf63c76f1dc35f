"""What the plans of the losses share: check the labels, walk the rows, add their losses up."""

import math
from typing import Any

from prim.codegen.planning.geometry import (
    Operand,
    Planes,
    boxes,
    operand,
    require_plain,
    row_operand,
)
from prim.codegen.planning.launch_plan import Stage
from prim.codegen.rows.kernel import Options, RowKernel
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.layout.memory_desc import MemoryDesc
from prim.impl.simd.shared import loss_stages
from prim.impl.simd.shared.axis_plan import AxisPD, SimdAlongAxis


class SimdLoss(SimdAlongAxis[AxisPD]):
    """For an op with a class axis and a `reduction`."""

    pd: Any

    def start_plan(self, data_name: str) -> None:
        super().start_plan(data_name)
        self.real = arithmetic_type(self.arguments[data_name].data_type)
        self.reduces = self.pd.op_desc.reduction != "none"
        is_mean = self.pd.op_desc.reduction == "mean"
        self.launch.values.update(count=math.prod(self.pd.row_dims), is_mean=is_mean)

    def plan_labels(
        self, name: str, label_type: DataType, weight_type: DataType | None = None, **values: int
    ) -> None:
        """Add the stage that checks and counts labels, and their copies as the operand "indices".

        The `values` are its `classes` and `ignore_index`, and with weights `smoothed_classes`.
        """
        row_dims = self.pd.row_dims
        require_plain(name, self.arguments[name])
        self.add_scratch_rows("indices", DataType.s32)
        self.launch.values["summary"] = self.launch.reserve(24)
        copies = operand("indices", MemoryDesc(row_dims, "s32"), self.launch.scratch_slot, row_dims)
        operands = [self._in_scratch(copies), self.operand(name, row_dims)]
        (box,) = boxes(row_dims, operands)
        planes = Planes.along_innermost(box)
        values |= planes.values(operands)
        options = loss_stages.LabelOptions(label_type, planes.axis.strides[1] != 1, weight_type)
        self.launch.stages.append(Stage(loss_stages.prepare, (options,), values))

    def add_scratch_rows(self, name: str, data_type: DataType) -> None:
        """Add a dense operand of the rows' dims, in the scratchpad.

        Its offset counts from the unaligned start, so call this before `plan_rows`, whose regions
        count from the aligned one.
        """
        md = MemoryDesc(self.pd.row_dims, data_type)
        self.launch.values[name] = self.launch.reserve(md.nbytes)
        rows = row_operand(name, md, self.launch.scratch_slot, len(self.dims), self.pd.axis)
        self.operands.append(self._in_scratch(rows))

    def _in_scratch(self, tensor: Operand) -> Operand:
        return tensor._replace(offset=self.launch.values[tensor.name] // tensor.data_type.itemsize)

    def plan_with_total(self, kernel: RowKernel[Options], options: Options) -> None:
        """For a kernel that stores "losses": halved if they are then reduced."""
        if not self.reduces:
            self.operands.append(self.per_row("loss")._replace(name="losses"))
            self.plan_rows(kernel, options, self.real)
            return
        self.add_scratch_rows("losses", self.real)
        self.plan_rows(kernel, options, self.real)
        values = self.launch.values
        total_options = self.real, "summary" in values, "penalties" in values
        stage = Stage(loss_stages.total, total_options, {"loss": self.launch.slots["loss"]})
        self.launch.stages.append(stage)
