"""The plan for the divergences."""

import math

from prim.desc.data_type import DataType
from prim.desc.ops.divergence import Divergence, DivergencePrimitiveDesc
from prim.engine.registry import register
from prim.impl.simd.base import FLOAT_TYPES, LAYOUTS, require_moderate, require_s32
from prim.impl.simd.divergence import kernel
from prim.impl.simd.shared.loss_plan import SimdLoss


@register
class SimdDivergence(SimdLoss[DivergencePrimitiveDesc]):
    op = Divergence
    supports = LAYOUTS | {
        *(*FLOAT_TYPES, DataType.bool),
        *("algorithm", "beta", "temperature", "reduction", "row_mask", "diff_src", "diff_loss"),
    }

    def plan(self) -> None:
        op = self.pd.op_desc
        self.start_plan("src")
        self.add_temperature()
        require_moderate("beta or 1 - beta", min(op.beta, 1 - op.beta))
        self.launch.values.update(beta=op.beta, log_odds=math.log(op.beta / (1 - op.beta)))
        self.add_per_element("target")
        if op.row_mask:  # its bytes are read as labels, of which 0 is ignored
            require_s32("the number of classes", self.pd.axis_size)
            self.plan_labels("row_mask", DataType.u8, classes=256, ignore_index=0)
        self.add_per_element("diff_src")
        self.add_per_row("diff_loss")
        options = kernel.Options(
            op.algorithm,
            is_reduced=self.reduces,
            has_row_mask=op.row_mask is not None,
            writes_gradient=op.diff_src is not None,
        )
        self.plan_with_total(kernel.divergence, options)
