"""Plans for the softmax loss: check the labels, walk the rows, add their losses up."""

import math
from typing import Any, TypeVar

from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.loss import (
    LossPrimitiveDesc,
    SoftmaxLossBackward,
    SoftmaxLossBackwardPrimitiveDesc,
    SoftmaxLossForward,
    SoftmaxLossForwardPrimitiveDesc,
)
from prim.desc.memory_desc import MemoryDesc
from prim.engine.registry import register
from prim.impl.jit.launch_plan import Stage
from prim.impl.rows.geometry import Operand, Planes, boxes, operand, require_plain, row_operand
from prim.impl.rows.layout import Role
from prim.impl.rows.plan import plan_rows
from prim.impl.rows.problem import RowProblem
from prim.impl.simd.base import FLOAT_TYPES, LAYOUTS, WIDE_INTEGER_TYPES, Simd, require_s32

_SUPPORTS = LAYOUTS | {
    *(*FLOAT_TYPES, *WIDE_INTEGER_TYPES, DataType.u8),
    *("dst", "weight", "reduction", "ignore_index", "label_smoothing", "loss_weight"),
}
LossPD = TypeVar("LossPD", bound=LossPrimitiveDesc[Any])


class _SimdLoss(Simd[LossPD]):
    def start_plan(self, data_name: str) -> None:
        """Set up the operands and values that both directions need; check class indices."""
        op = self.pd.op_desc
        data = self.arguments[data_name]
        self.dims = data.dims
        self.real = arithmetic_type(data.data_type)
        self.count = math.prod(self.pd.row_dims)
        self.launch.add_numbers("loss_weight", op.loss_weight)
        self.launch.values.update(
            count=self.count,
            kept_share=1 - op.label_smoothing,
            class_share=op.label_smoothing / self.pd.axis_size,
            factor=1 / self.count if op.reduction == "mean" else 1.0,
        )
        self.targets = self.beside("targets").TargetOptions(
            has_indices=self.pd.has_class_indices,
            smoothed=self.pd.has_class_indices and op.label_smoothing > 0,
            weighted=op.weight is not None,
        )
        self.operands = [self.operand(data_name, self.dims)]
        if op.weight:
            self.operands.append(self._class_weights(op.weight))
        if self.pd.has_class_indices:
            self.operands.append(self.scratch_rows("indices", DataType.s32))
            self._plan_labels()
        else:
            self.operands.append(self.operand("labels", self.dims))

    def _class_weights(self, md: MemoryDesc) -> Operand:
        (stride,) = require_plain("weight", md).strides
        slot = self.launch.slots["weight"]
        self.launch.values.update(weight=slot, weight_stride=stride)
        strides = tuple(stride if dim == self.pd.axis else 0 for dim in range(len(self.dims)))
        return Operand("weight", md.data_type, slot, strides, Role.TABLE)

    def _plan_labels(self) -> None:
        op = self.pd.op_desc
        row_dims = self.pd.row_dims
        classes = self.pd.axis_size
        require_s32("the number of classes", classes)
        require_plain("labels", op.labels)
        self.launch.values["summary"] = self.launch.reserve(16)
        copies = operand("indices", MemoryDesc(row_dims, "s32"), self.launch.scratch_slot, row_dims)
        operands = [self._in_scratch(copies), self.operand("labels", row_dims)]
        (box,) = boxes(row_dims, operands)
        planes = Planes.along_innermost(box)
        values = planes.values(operands) | {
            "planes": planes.planes,
            "classes": classes,
            "smoothed_classes": classes if op.label_smoothing else 0,
            "ignore_index": op.ignore_index,
            "is_mean": op.reduction == "mean",
        }
        options = self.beside("labels").LabelOptions(
            label_type=op.labels.data_type,
            is_strided=planes.axis.strides[1] != 1,
            weight_type=op.weight and op.weight.data_type,
        )
        self.launch.stages.append(Stage(self.beside("labels").prepare, (options,), values))

    def per_row(self, name: str) -> Operand:
        return self.row_operand(name, len(self.dims), self.pd.axis)

    def scratch_rows(self, name: str, data_type: DataType) -> Operand:
        """A dense tensor of the rows' dims, in the scratchpad."""
        md = MemoryDesc(self.pd.row_dims, data_type)
        self.launch.values[name] = self.launch.reserve(md.nbytes)
        slot = self.launch.scratch_slot
        return self._in_scratch(row_operand(name, md, slot, len(self.dims), self.pd.axis))

    def _in_scratch(self, tensor: Operand) -> Operand:
        return tensor._replace(offset=self.launch.values[tensor.name] // tensor.data_type.itemsize)

    def workspace(self) -> list[Operand]:
        pairs = self.per_row("workspace")
        return [pairs._replace(name="row_max"), pairs._replace(name="log_total", offset=1)]

    def plan_main(self, kernel: Any, options: Any) -> None:
        problem = RowProblem(kernel, options, self.operands, self.real, may_shrink=False)
        plan_rows(self.launch, problem, self.dims, self.pd.axis)


@register
class SimdLossForward(_SimdLoss[SoftmaxLossForwardPrimitiveDesc]):
    op = SoftmaxLossForward
    supports = _SUPPORTS | {"diff_src", "prop_kind"}

    def plan(self) -> None:
        self.start_plan("src")
        outputs = self.pd.outputs
        reduces = self.pd.op_desc.reduction != "none"
        for name in ("dst", "diff_src"):
            if name in outputs:
                self.operands.append(self.operand(name, self.dims, Role.OUT))
        if reduces:
            self.operands.append(self.scratch_rows("losses", self.real))
        else:
            self.operands.append(self.per_row("loss")._replace(name="losses"))
        if "workspace" in outputs:
            self.operands += self.workspace()
        options = self.kernels.ForwardOptions(
            self.targets,
            halves_losses=reduces,
            writes_probabilities="dst" in outputs,
            writes_gradient="diff_src" in outputs,
            writes_workspace="workspace" in outputs,
        )
        self.plan_main(self.kernels.forward, options)
        if reduces:
            values = {"loss": self.launch.slots["loss"]}
            total_options = self.real, self.pd.has_class_indices
            self.launch.stages.append(Stage(self.beside("labels").total, total_options, values))


@register
class SimdLossBackward(_SimdLoss[SoftmaxLossBackwardPrimitiveDesc]):
    op = SoftmaxLossBackward
    supports = _SUPPORTS | {"src", "diff_loss"}

    def plan(self) -> None:
        op = self.pd.op_desc
        self.start_plan("src" if op.src else "dst")
        self.operands.append(self.operand("diff_src", self.dims, Role.OUT))
        if op.src:
            self.operands += self.workspace()
        if op.diff_loss:
            self.operands.append(self.per_row("diff_loss"))
        options = self.kernels.BackwardOptions(
            self.targets, has_logits=op.src is not None, has_diff_loss=op.diff_loss is not None
        )
        self.plan_main(self.kernels.backward, options)
