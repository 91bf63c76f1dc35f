"""The plan for the entropy."""

from prim.desc.data_type import arithmetic_type
from prim.desc.ops.entropy import Entropy, EntropyPrimitiveDesc
from prim.engine.registry import register
from prim.impl.simd.base import FLOAT_TYPES, LAYOUTS
from prim.impl.simd.entropy import kernel
from prim.impl.simd.shared.axis_plan import SimdAlongAxis


@register
class SimdEntropy(SimdAlongAxis[EntropyPrimitiveDesc]):
    op = Entropy
    supports = LAYOUTS | FLOAT_TYPES | {"temperature", "diff_src", "diff_dst"}

    def plan(self) -> None:
        self.start_plan("src")
        self.add_temperature()
        self.add_per_row("dst")
        self.add_per_element("diff_src")
        self.add_per_row("diff_dst")
        op = self.pd.op_desc
        options = kernel.Options(writes_gradient=op.diff_src is not None)
        real = arithmetic_type(op.src.data_type, self.pd.dst_md.data_type)
        self.plan_rows(kernel.entropy, options, real)
