"""Reference softmax loss. The loss of a row is -sum(targets * log(p))."""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from prim.desc.data_type import arithmetic_type
from prim.desc.ops.loss import (
    LossPrimitiveDesc,
    SoftmaxLossBackward,
    SoftmaxLossBackwardPrimitiveDesc,
    SoftmaxLossForward,
    SoftmaxLossForwardPrimitiveDesc,
    soft_capped,
)
from prim.engine.context import ExecContext
from prim.engine.memory import storage_of
from prim.engine.registry import register
from prim.impl.ref.base import TYPES_AND_LAYOUTS, Reference, exp, write_losses
from prim.impl.ref.chunks import Chunk, RowGroup, remembers_last_chunk, row_groups
from prim.impl.ref.logits import Logits

_SUPPORTS = TYPES_AND_LAYOUTS | {
    *("dst", "weight", "reduction", "ignore_index", "label_smoothing", "loss_weight"),
    *("softcap", "temperature", "z_loss"),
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
        """The chunk's targets, smoothed and weighted."""
        smoothing = self._pd.op_desc.label_smoothing
        smoothed = self.given(chunk) * (1 - smoothing) + smoothing / self._pd.axis_size
        return smoothed * self.weights(chunk)


class _Factors(NamedTuple):
    """What the reduction multiplies the two parts of each row's loss by."""

    cross_entropy: float = 1.0
    z_loss: float = 1.0


def _reduction_factors(ctx: ExecContext, data: str) -> _Factors:
    pd = cast(LossPrimitiveDesc[Any], ctx.pd)
    if pd.op_desc.reduction != "mean":
        return _Factors()
    if not pd.has_class_indices:
        share = _inverse(math.prod(pd.row_dims))
        return _Factors(share, share)
    count = 0
    weights = []
    for rows in row_groups(ctx[data].md, pd.axis):
        labels = rows.read_per_row(ctx["labels"]).astype(np.int64)
        counted = labels[labels != pd.op_desc.ignore_index]
        count += counted.size
        if "weight" in ctx:
            weights.append(storage_of(ctx["weight"]).read()[counted].astype(np.float64).sum())
    return _Factors(_inverse(math.fsum(weights) if "weight" in ctx else count), _inverse(count))


def _inverse(divisor: float) -> float:
    return 1 / divisor if divisor else 0.0


class _Gradient:
    """The gradient of a group of rows."""

    def __init__(
        self, ctx: ExecContext, rows: RowGroup, targets: _Targets, factors: _Factors
    ) -> None:
        self._ctx = ctx
        self._op = ctx.pd.op_desc
        self._targets = targets
        self._factors = factors
        self._scale: Any = self._op.loss_weight / self._op.temperature
        if "diff_loss" in ctx:
            self._scale = self._scale * rows.read_per_row(ctx["diff_loss"]).astype(np.float64)

    def of(self, chunk: Chunk, p: np.ndarray, p_less_one: np.ndarray, logsumexp: Any) -> np.ndarray:
        op = self._op
        targets = self._targets.of(chunk)
        # p * mass - targets, in a form that keeps a dominant class's tiny value.
        gradient = p * (self._targets.mass - targets) + p_less_one * targets
        gradient *= self._factors.cross_entropy
        if op.z_loss:
            gradient += p * (2 * op.z_loss * logsumexp * self._factors.z_loss)
        if op.softcap:
            gradient /= np.cosh(chunk.read(self._ctx["src"]) / op.softcap) ** 2
        return np.where(self._targets.counted, gradient * self._scale, 0)


@register
class RefLossForward(Reference[SoftmaxLossForwardPrimitiveDesc]):
    op = SoftmaxLossForward
    supports = _SUPPORTS | {"diff_src", "prop_kind"}

    def compute(self, ctx: ExecContext) -> None:
        factors = _reduction_factors(ctx, "src")
        write_losses(ctx, lambda rows: self._compute_rows(ctx, rows, factors))

    def _compute_rows(self, ctx: ExecContext, rows: RowGroup, factors: _Factors) -> np.ndarray:
        """Write the other outputs, and give what each row adds to the loss."""
        op = self.pd.op_desc
        arithmetic = arithmetic_type(op.src.data_type)
        targets = _Targets(ctx, rows)
        logits = Logits(rows, ctx["src"], arithmetic, op.temperature, softcap=op.softcap)
        log_total = rows.log_total(logits.shifted)
        logsumexp = logits.largest_z + log_total

        def half_terms(chunk: Chunk) -> np.ndarray:
            """Halved, because a mean may be in range when one of its terms is not."""
            half_distance = logits.held(chunk) / 2 - logits.row_max / 2
            half_log_p = half_distance / op.temperature - log_total / 2
            target = targets.of(chunk)
            return np.where((target == 0) & (half_log_p == -np.inf), 0, -target * half_log_p)

        losses = np.zeros_like(log_total)
        if factors.cross_entropy:
            losses += rows.sum(half_terms) * factors.cross_entropy * 2
        if op.z_loss:
            losses += op.z_loss * factors.z_loss * logsumexp * logsumexp
        if "workspace" in ctx:
            for place, values in enumerate((logits.row_max, log_total)):
                rows.write_per_row(ctx["workspace"], np.where(targets.counted, values, 0), place)
        gradient = _Gradient(ctx, rows, targets, factors)
        for chunk in rows.chunks if "dst" in ctx or "diff_src" in ctx else ():
            log_p = logits.shifted(chunk) - log_total
            p = exp(log_p, arithmetic)
            if "diff_src" in ctx:
                chunk.write(ctx["diff_src"], gradient.of(chunk, p, np.expm1(log_p), logsumexp))
            if "dst" in ctx:
                chunk.write(ctx["dst"], p)
        return np.where(targets.counted, losses, 0)


@register
class RefLossBackward(Reference[SoftmaxLossBackwardPrimitiveDesc]):
    op = SoftmaxLossBackward
    supports = _SUPPORTS | {"src", "diff_loss"}

    def compute(self, ctx: ExecContext) -> None:
        data = "src" if "src" in ctx else "dst"
        factors = _reduction_factors(ctx, data)
        for rows in row_groups(ctx[data].md, self.pd.axis):
            gradient = _Gradient(ctx, rows, _Targets(ctx, rows), factors)
            if data == "src":
                self._from_logits(ctx, rows, gradient)
                continue
            for chunk in rows.chunks:
                p = chunk.read(ctx["dst"])
                chunk.write(ctx["diff_src"], gradient.of(chunk, p, p - 1, logsumexp=None))

    def _from_logits(self, ctx: ExecContext, rows: RowGroup, gradient: _Gradient) -> None:
        op = self.pd.op_desc
        arithmetic = arithmetic_type(ctx["src"].md.data_type)
        row_max = rows.read_per_row(ctx["workspace"], 0).astype(np.float64)
        log_total = rows.read_per_row(ctx["workspace"], 1).astype(np.float64)
        logsumexp = row_max / op.temperature + log_total
        for chunk in rows.chunks:
            # Rounded as the maximum in the workspace was, so that it is at distance 0.
            capped = soft_capped(chunk.read(ctx["src"]), op.softcap).astype(arithmetic.numpy)
            log_p = (capped - row_max) / op.temperature - log_total
            p = exp(log_p, arithmetic)
            chunk.write(ctx["diff_src"], gradient.of(chunk, p, np.expm1(log_p), logsumexp))
