"""Plans for softmax and its backward pass."""

from prim.codegen.planning.geometry import Operand, operand
from prim.codegen.planning.tensors import Role
from prim.codegen.programs.post_ops import OPERANDS, PostStep, step_of
from prim.desc.attr import Eltwise, operands_of
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.ops.row_options import TEMPERATURE
from prim.desc.ops.softmax import (
    SoftmaxBackward,
    SoftmaxBackwardPrimitiveDesc,
    SoftmaxForward,
    SoftmaxForwardPrimitiveDesc,
)
from prim.desc.sizes import maximum
from prim.engine.registry import register
from prim.impl.simd.base import ALL_TYPES, FLOAT_TYPES, LAYOUTS, require_s32
from prim.impl.simd.shared.axis_plan import SimdAlongAxis
from prim.impl.simd.softmax import kernel


@register
class SimdSoftmaxForward(SimdAlongAxis[SoftmaxForwardPrimitiveDesc]):
    op = SoftmaxForward
    supports = LAYOUTS | {
        *ALL_TYPES,
        *("algorithm", "prop_kind", "temperature", "mask", "causal", "masked_rows"),
        *("row_temperature", "runtime_scales", "post_ops", "select"),
    }

    def plan(self) -> None:
        op = self.pd.op_desc
        self.start_plan("src")
        self.add_temperature()
        self.launch.values["zero_masked_rows"] = op.masked_rows == "zero"
        self.add_per_element("dst", "mask")
        if op.row_temperature:
            self.check_range(TEMPERATURE, "row_temperature")
            self.add_per_row("row_temperature")
        if op.causal:
            self.operands.append(_diagonal(self.dims))
        options = kernel.ForwardOptions(
            is_log=op.algorithm == "log_softmax",
            is_causal=op.causal,
            post_steps=self._plan_post_ops(),
        )
        real = arithmetic_type(op.src.data_type, self.pd.dst_md.data_type)
        self.plan_rows(kernel.forward, options, real)

    def _plan_post_ops(self) -> tuple[PostStep, ...]:
        """Add the post-ops' operands and values, and give the steps."""
        attr = self.pd.attr
        slots = self.launch.slots
        values = self.launch.values
        for name in attr.runtime_scales:
            values[f"{name}_scale"] = slots[f"{name}_scale"]
        steps = [PostStep("src_scale")] if "src" in attr.runtime_scales else []
        slot = slots.get("post_op_src", 0)
        for number, post_op in enumerate(attr.post_ops, len(steps)):
            for role, md in zip(OPERANDS, operands_of(post_op), strict=False):
                self.operands.append(operand(f"{role}{number}", md, slot, self.dims))
                slot += 1
            if isinstance(post_op, Eltwise):
                values[f"alpha{number}"] = post_op.alpha
                values[f"beta{number}"] = post_op.beta
            steps.append(step_of(post_op))
        if "dst" in attr.runtime_scales:
            steps.append(PostStep("dst_scale"))
        return tuple(steps)


def _diagonal(dims: tuple[int, ...]) -> Operand:
    """Counts, for each row, how many elements a causal mask keeps, less the row's length."""
    rows, cols = (1, *dims)[-2:]
    require_s32("a causal mask's size", maximum(rows, cols))
    strides = tuple(1 if dim == len(dims) - 2 else 0 for dim in range(len(dims)))
    return Operand("diagonal", DataType.s32, 0, strides, Role.COUNTER, offset=1 - rows)


@register
class SimdSoftmaxBackward(SimdAlongAxis[SoftmaxBackwardPrimitiveDesc]):
    op = SoftmaxBackward
    supports = LAYOUTS | FLOAT_TYPES | {DataType.bool, "algorithm", "temperature", "mask", "causal"}

    def plan(self) -> None:
        op = self.pd.op_desc
        self.start_plan("dst")
        self.add_temperature()
        self.add_per_element("diff_dst", "diff_src")
        real = arithmetic_type(*(each.data_type for each in self.operands))
        self.add_per_element("mask")
        if op.causal:
            self.operands.append(_diagonal(self.dims))
        options = kernel.BackwardOptions(is_log=op.algorithm == "log_softmax", is_causal=op.causal)
        self.plan_rows(kernel.backward, options, real)
