"""Plans for the softmax loss."""

import sys
from typing import Any, TypeVar

from prim.codegen.planning.geometry import Operand, require_plain
from prim.codegen.planning.tensors import Role
from prim.desc.data_type import DataType
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.loss import (
    LossPrimitiveDesc,
    SoftmaxLossBackward,
    SoftmaxLossBackwardPrimitiveDesc,
    SoftmaxLossForward,
    SoftmaxLossForwardPrimitiveDesc,
)
from prim.engine.registry import register
from prim.impl.simd.base import (
    FLOAT_TYPES,
    LAYOUTS,
    WIDE_INTEGER_TYPES,
    require_moderate,
    require_s32,
)
from prim.impl.simd.loss import kernel
from prim.impl.simd.loss.recipe import RecipeOptions
from prim.impl.simd.loss.targets import TargetOptions
from prim.impl.simd.shared.loss_plan import SimdLoss

_SUPPORTS = LAYOUTS | {
    *(*FLOAT_TYPES, *WIDE_INTEGER_TYPES, DataType.u8),
    *("dst", "weight", "reduction", "ignore_index", "label_smoothing", "loss_weight"),
    *("softcap", "temperature", "z_loss"),
}
LossPD = TypeVar("LossPD", bound=LossPrimitiveDesc[Any])


class _SoftmaxLoss(SimdLoss[LossPD]):
    def start_plan(self, data_name: str) -> None:
        """Set up the operands and values that both directions need; check class indices."""
        super().start_plan(data_name)
        op = self.pd.op_desc
        classes = self.pd.axis_size
        self.launch.add_scalars("loss_weight", op.loss_weight)
        self.launch.restrict("loss_weight", -sys.float_info.max, sys.float_info.max)
        self.add_temperature()
        if op.softcap:
            require_moderate("the softcap", op.softcap)
        self.launch.values.update(
            kept_share=1 - op.label_smoothing,
            label_smoothing=op.label_smoothing,
            softcap=op.softcap or 0.0,
            z_loss=op.z_loss,
        )
        self.targets = TargetOptions(
            has_indices=self.pd.has_class_indices,
            smoothed=self.pd.has_class_indices and op.label_smoothing > 0,
            weighted=op.weight is not None,
        )
        self.recipe = RecipeOptions(bool(op.softcap), bool(op.z_loss))
        if op.weight:
            self.operands.append(self._class_weights(op.weight))
        if not self.pd.has_class_indices:
            self.add_per_element("labels")
            return
        require_s32("the number of classes", classes)
        self.plan_labels(
            "labels",
            op.labels.data_type,
            op.weight and op.weight.data_type,
            classes=classes,
            ignore_index=op.ignore_index,
            smoothed_classes=classes if op.label_smoothing else 0,
        )

    def _class_weights(self, md: MemoryDesc) -> Operand:
        (stride,) = require_plain("weight", md).strides
        slot = self.launch.slots["weight"]
        self.launch.values.update(weight=slot, weight_stride=stride)
        strides = tuple(stride if dim == self.pd.axis else 0 for dim in range(len(self.dims)))
        return Operand("weight", md.data_type, slot, strides, Role.TABLE)

    def add_workspace(self) -> None:
        if "workspace" in self.arguments:
            pairs = self.per_row("workspace")
            self.operands.append(pairs._replace(name="row_max"))
            self.operands.append(pairs._replace(name="log_total", offset=1))


@register
class SimdLossForward(_SoftmaxLoss[SoftmaxLossForwardPrimitiveDesc]):
    op = SoftmaxLossForward
    supports = _SUPPORTS | {"diff_src", "prop_kind"}

    def plan(self) -> None:
        self.start_plan("src")
        outputs = self.pd.outputs
        self.add_per_element("dst", "diff_src")
        if self.reduces and self.recipe.has_z_loss:
            self.add_scratch_rows("penalties", self.real)
        self.add_workspace()
        options = kernel.ForwardOptions(
            self.targets,
            self.recipe,
            is_reduced=self.reduces,
            writes_probabilities="dst" in outputs,
            writes_gradient="diff_src" in outputs,
        )
        self.plan_with_total(kernel.forward, options)


@register
class SimdLossBackward(_SoftmaxLoss[SoftmaxLossBackwardPrimitiveDesc]):
    op = SoftmaxLossBackward
    supports = _SUPPORTS | {"src", "diff_loss"}

    def plan(self) -> None:
        op = self.pd.op_desc
        self.start_plan("src" if op.src else "dst")
        self.add_per_element("diff_src")
        self.add_workspace()
        self.add_per_row("diff_loss")
        options = kernel.BackwardOptions(self.targets, self.recipe, has_logits=op.src is not None)
        self.plan_rows(kernel.backward, options, self.real)
