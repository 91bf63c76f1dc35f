"""Reference softmax and its backward pass."""

from typing import Any

import numpy as np

from prim.codegen.programs.evaluation import Evaluation
from prim.codegen.programs.post_ops import OPERANDS, program_of, step_of
from prim.desc.attr import Eltwise, operands_of
from prim.desc.data_type import DataType, arithmetic_type
from prim.desc.ops.softmax import (
    SoftmaxBackward,
    SoftmaxBackwardPrimitiveDesc,
    SoftmaxForward,
    SoftmaxForwardPrimitiveDesc,
)
from prim.engine.context import ExecContext
from prim.engine.memory import storage_of
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference, exp
from prim.impl.ref.chunks import Chunk, RowGroup, row_groups
from prim.impl.ref.logits import Logits, is_visible


@register
class RefSoftmaxForward(Reference[SoftmaxForwardPrimitiveDesc]):
    op = SoftmaxForward
    supports = TYPES_AND_LAYOUTS | {
        *("algorithm", "prop_kind", "temperature", "mask", "causal", "masked_rows"),
        *("row_temperature", "runtime_scales", "post_ops", "select"),
    }

    def compute(self, ctx: ExecContext) -> None:
        for rows in row_groups(self.pd.src_md, self.pd.axis):
            self._compute_rows(ctx, rows)

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup) -> None:
        op = self.pd.op_desc
        arithmetic = arithmetic_type(self.pd.src_md.data_type, self.pd.dst_md.data_type)
        temperature: Any = op.temperature
        if op.row_temperature:
            temperature = rows.read_per_row(ctx["row_temperature"]).astype(np.float64)
        logits = Logits(rows, ctx["src"], arithmetic, temperature, ctx.get("mask"), op.causal)
        log_total = rows.log_total(logits.shifted)

        def result(chunk: Chunk) -> np.ndarray:
            y = logits.shifted(chunk) - log_total
            if op.masked_rows == "zero":
                y = np.where(logits.row_max == -np.inf, -np.inf, y)
            if op.algorithm == "softmax":
                y = exp(y, arithmetic)
            return self._with_attributes(ctx, chunk, y)

        rows.write(ctx["dst"], result)

    def _with_attributes(self, ctx: ExecContext, chunk: Chunk, y: np.ndarray) -> np.ndarray:
        if "src_scale" in ctx:
            y = y * storage_of(ctx["src_scale"]).read()
        operands = map(chunk.read, ctx.get("post_op_src", ()))
        for post_op in self.pd.attr.post_ops:
            parameters: dict[str, Any] = {"x": y}
            for name in OPERANDS[: len(operands_of(post_op))]:
                parameters[name] = next(operands)
            if isinstance(post_op, Eltwise):
                parameters |= {"alpha": post_op.alpha, "beta": post_op.beta}
            y = Evaluation(program_of(step_of(post_op)), parameters).values[-1]
        if "dst_scale" in ctx:
            y = y / storage_of(ctx["dst_scale"]).read()
        return y


@register
class RefSoftmaxBackward(Reference[SoftmaxBackwardPrimitiveDesc]):
    op = SoftmaxBackward
    supports = TYPES_AND_LAYOUTS | {"algorithm", "temperature", "mask", "causal"}

    def compute(self, ctx: ExecContext) -> None:
        for rows in row_groups(self.pd.dst_md, self.pd.axis):
            self._compute_rows(ctx, rows)

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup) -> None:
        """It works on half the gradient, so that no difference of two floats overflows."""
        pd = self.pd
        arithmetic = arithmetic_type(
            *(md.data_type for md in (pd.dst_md, pd.diff_dst_md, pd.diff_src_md))
        )
        kept = rows.cached(lambda chunk: self._is_kept(ctx, chunk, arithmetic))
        y = rows.cached(lambda chunk: np.where(kept(chunk), chunk.read(ctx["dst"]), 0))
        half = rows.cached(lambda chunk: np.where(kept(chunk), chunk.read(ctx["diff_dst"]) / 2, 0))
        is_log = pd.algorithm == "log_softmax"
        total = rows.sum(half if is_log else lambda chunk: half(chunk) * y(chunk))

        def result(chunk: Chunk) -> np.ndarray:
            if is_log:
                halved = half(chunk) - exp(y(chunk), arithmetic) * total
            else:
                halved = y(chunk) * (half(chunk) - total)
            return np.where(kept(chunk), halved / pd.op_desc.temperature * 2, 0)

        rows.write(ctx["diff_src"], result)

    def _is_kept(self, ctx: ExecContext, chunk: Chunk, arithmetic: DataType) -> np.ndarray:
        op = self.pd.op_desc
        kept = is_visible(chunk, op.dst.dims) if op.causal else np.array(True)
        if op.mask is None:
            return kept
        mask = chunk.stored(ctx["mask"])
        if op.mask.data_type.is_float:
            return kept & (mask.astype(arithmetic.numpy) != -np.inf)
        return kept & mask
