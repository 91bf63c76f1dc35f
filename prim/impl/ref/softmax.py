"""Reference softmax, its backward pass, and logsumexp."""

import numpy as np

from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.logsumexp import LogSumExp
from prim.desc.softmax import SoftmaxBackward, SoftmaxForward
from prim.engine.context import ExecContext
from prim.impl.ref import post_ops
from prim.impl.ref.base import (
    EVERY_TYPE_AND_LAYOUT,
    Reference,
    exp,
    log_total,
    read,
    row_max,
    row_sum,
)


class RefSoftmaxForward(Reference):
    op = SoftmaxForward
    supports = EVERY_TYPE_AND_LAYOUT | {
        *("algorithm", "prop_kind", "temperature", "mask", "causal", "masked_rows"),
        *("runtime_scales", "post_ops"),
    }

    def compute(self, ctx: ExecContext) -> dict[str, np.ndarray]:
        op = self.pd.op_desc
        axis = self.pd.axis
        arithmetic = arithmetic_type(self.pd.src_md.data_type, self.pd.dst_md.data_type)
        z, temperature = self._logits(ctx, arithmetic)
        top = row_max(z, axis)
        shifted = (z - top) / temperature
        result = shifted - log_total(shifted, axis)
        if op.masked_rows == "zero":
            result = np.where(top == -np.inf, -np.inf, result)
        if op.algorithm == "softmax":
            result = exp(result, arithmetic)
        if "src_scale" in ctx:
            result = result * read(ctx["src_scale"])
        operands = map(read, ctx.get("post_op_src", ()))
        for post_op in self.pd.attr.post_ops:
            result = post_ops.apply(post_op, result, operands)
        if "dst_scale" in ctx:
            result = result / read(ctx["dst_scale"])
        return {"dst": result}

    def _logits(self, ctx: ExecContext, arithmetic: DataType) -> tuple[np.ndarray, float]:
        """The masked logits, and the temperature that is still to be applied."""
        op = self.pd.op_desc
        z = read(ctx["src"])
        temperature = op.temperature
        if op.mask and op.mask.data_type is DataType.bool:
            z = np.where(ctx["mask"].numpy(), z, -np.inf)
        elif op.mask:
            # A large mask value absorbs the logit, as it does in every other implementation.
            mask = ctx["mask"].numpy().astype(arithmetic.numpy)
            z = (z / temperature + mask).astype(arithmetic.numpy).astype(np.float64)
            temperature = 1.0
        if op.causal:
            rows, cols = (1, *z.shape)[-2:]
            visible = np.tri(rows, cols, cols - rows, dtype=bool)
            z = np.where(visible if z.ndim > 1 else visible[0], z, -np.inf)
        return z, temperature


class RefSoftmaxBackward(Reference):
    op = SoftmaxBackward
    supports = EVERY_TYPE_AND_LAYOUT | {"algorithm", "temperature"}

    def compute(self, ctx: ExecContext) -> dict[str, np.ndarray]:
        y = read(ctx["dst"])
        gradient = read(ctx["diff_dst"])
        axis = self.pd.axis
        if self.pd.algorithm == "softmax":
            result = y * (gradient - row_sum(gradient * y, axis))
        else:
            arithmetic = arithmetic_type(*(ctx[name].md.data_type for name in self.pd._arguments))
            result = gradient - exp(y, arithmetic) * row_sum(gradient, axis)
        return {"diff_src": result / self.pd.op_desc.temperature}


class RefLogSumExp(Reference):
    op = LogSumExp
    supports = EVERY_TYPE_AND_LAYOUT

    def compute(self, ctx: ExecContext) -> dict[str, np.ndarray]:
        x = read(ctx["src"])
        axis = self.pd.axis
        top = row_max(x, axis)
        return {"dst": np.where(np.isinf(top), top, top + log_total(x - top, axis))}
