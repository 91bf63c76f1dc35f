"""Reference softmax loss. The loss of a row is -sum(targets * log(p))."""

import math
from typing import Any, cast

import numpy as np

from prim.desc.data_type import arithmetic_type
from prim.desc.loss import (
    LossPrimitiveDesc,
    SoftmaxLossBackward,
    SoftmaxLossBackwardPrimitiveDesc,
    SoftmaxLossForward,
    SoftmaxLossForwardPrimitiveDesc,
)
from prim.engine.context import ExecContext
from prim.engine.memory import storage_of
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference, exp
from prim.impl.ref.chunks import Chunk, RowGroup, remembers_last_chunk, row_groups
from prim.impl.ref.logits import Logits

_SUPPORTS = TYPES_AND_LAYOUTS | {
    *("dst", "weight", "reduction", "ignore_index", "label_smoothing", "loss_weight")
}


class _Targets:
    """The targets of a group of rows."""

    def __init__(self, ctx: ExecContext, rows: RowGroup) -> None:
        self._ctx = ctx
        self._pd = cast(LossPrimitiveDesc[Any], ctx.pd)
        self.counted: Any = True
        if self._pd.has_class_indices:
            self._labels = rows.read_per_row(ctx["labels"]).astype(np.int64)
            self.counted = self._labels != self._pd.op_desc.ignore_index
        self.mass = rows.sum(self.of)

    def given(self, chunk: Chunk) -> np.ndarray:
        if self._pd.has_class_indices:
            return (self._labels == chunk.indices(self._pd.axis)) & self.counted
        return chunk.read(self._ctx["labels"])

    def weights(self, chunk: Chunk) -> np.ndarray | float:
        if "weight" not in self._ctx:
            return 1.0
        weights = storage_of(self._ctx["weight"]).read([chunk.window[self._pd.axis]])
        return weights.astype(np.float64).reshape(chunk.indices(self._pd.axis).shape)

    @remembers_last_chunk
    def of(self, chunk: Chunk) -> np.ndarray:
        """Smoothed and weighted."""
        smoothing = self._pd.op_desc.label_smoothing
        smoothed = self.given(chunk) * (1 - smoothing) + smoothing / self._pd.axis_size
        return smoothed * self.weights(chunk)

    def gradient(self, chunk: Chunk, p: np.ndarray, p_less_one: np.ndarray) -> np.ndarray:
        """p * mass - targets, in a form that keeps a dominant class's tiny value."""
        targets = self.of(chunk)
        return p * (self.mass - targets) + p_less_one * targets


def _reduction_factor(ctx: ExecContext, data: str) -> float:
    """What each row's loss is multiplied by."""
    pd = cast(LossPrimitiveDesc[Any], ctx.pd)
    if pd.op_desc.reduction != "mean":
        return 1.0
    divisor = float(math.prod(pd.row_dims))
    if pd.has_class_indices:
        divisor = math.fsum(
            _counted_weight(ctx, rows) for rows in row_groups(ctx[data].md, pd.axis)
        )
    return 1 / divisor if divisor else 0.0


def _counted_weight(ctx: ExecContext, rows: RowGroup) -> float:
    labels = rows.read_per_row(ctx["labels"]).astype(np.int64)
    counted = labels[labels != ctx.pd.op_desc.ignore_index]
    if "weight" not in ctx:
        return counted.size
    return float(storage_of(ctx["weight"]).read()[counted].astype(np.float64).sum())


@register
class RefLossForward(Reference[SoftmaxLossForwardPrimitiveDesc]):
    op = SoftmaxLossForward
    supports = _SUPPORTS | {"diff_src", "prop_kind"}

    def compute(self, ctx: ExecContext) -> None:
        factor = _reduction_factor(ctx, "src")
        reduces = self.pd.op_desc.reduction != "none"
        total = np.zeros(())
        for rows in row_groups(self.pd.src_md, self.pd.axis):
            half_losses = self._compute_rows(ctx, rows, factor)
            if not reduces:
                rows.write_per_row(ctx["loss"], half_losses * 2)
            elif factor:
                total += (half_losses * factor).sum() * 2
        if reduces:
            storage_of(ctx["loss"]).write(total)

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup, factor: float) -> np.ndarray:
        """Write the other outputs, and give half of each row's loss, which overflows later."""
        arithmetic = arithmetic_type(self.pd.src_md.data_type)
        targets = _Targets(ctx, rows)
        logits = Logits(rows, ctx["src"], arithmetic)
        log_total = rows.log_total(logits.shifted)

        def half_terms(chunk: Chunk) -> np.ndarray:
            half_log_p = chunk.read(ctx["src"]) / 2 - logits.top / 2 - log_total / 2
            target = targets.of(chunk)
            return np.where((target == 0) & (half_log_p == -np.inf), 0, -target * half_log_p)

        half_losses = np.where(targets.counted, rows.sum(half_terms), 0)
        if "workspace" in ctx:
            for place, values in enumerate((logits.top, log_total)):
                rows.write_per_row(ctx["workspace"], np.where(targets.counted, values, 0), place)
        for chunk in rows.chunks if "dst" in ctx or "diff_src" in ctx else ():
            log_p = logits.shifted(chunk) - log_total
            p = exp(log_p, arithmetic)
            if "diff_src" in ctx:
                gradient = targets.gradient(chunk, p, np.expm1(log_p))
                gradient *= factor * self.pd.op_desc.loss_weight
                chunk.write(ctx["diff_src"], np.where(targets.counted, gradient, 0))
            if "dst" in ctx:
                chunk.write(ctx["dst"], p)
        return half_losses


@register
class RefLossBackward(Reference[SoftmaxLossBackwardPrimitiveDesc]):
    op = SoftmaxLossBackward
    supports = _SUPPORTS | {"src", "diff_loss"}

    def compute(self, ctx: ExecContext) -> None:
        data = "src" if "src" in ctx else "dst"
        factor = _reduction_factor(ctx, data) * self.pd.op_desc.loss_weight
        for rows in row_groups(ctx[data].md, self.pd.axis):
            self._compute_rows(ctx, rows, factor)

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup, factor: Any) -> None:
        targets = _Targets(ctx, rows)
        if "diff_loss" in ctx:
            factor = factor * rows.read_per_row(ctx["diff_loss"]).astype(np.float64)
        if "src" in ctx:
            top, log_total = (rows.read_per_row(ctx["workspace"], place).copy() for place in (0, 1))

        def gradient(chunk: Chunk) -> np.ndarray:
            if "src" in ctx:
                log_p = chunk.read(ctx["src"]) - top - log_total
                p = exp(log_p, arithmetic_type(ctx["src"].md.data_type))
                unscaled = targets.gradient(chunk, p, np.expm1(log_p))
            else:
                p = chunk.read(ctx["dst"])
                unscaled = targets.gradient(chunk, p, p - 1)
            return np.where(targets.counted, unscaled * factor, 0)

        rows.write(ctx["diff_src"], gradient)
