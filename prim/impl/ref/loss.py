"""Reference softmax loss."""

import numpy as np

from prim.desc.data_type import arithmetic_type
from prim.desc.loss import SoftmaxLossBackward, SoftmaxLossForward
from prim.engine.context import ExecContext
from prim.impl.ref.base import (
    EVERY_TYPE_AND_LAYOUT,
    Reference,
    exp,
    log_total,
    read,
    row_max,
    row_sum,
)

LOSS_OPTIONS = frozenset(
    {"dst", "weight", "reduction", "ignore_index", "label_smoothing", "loss_weight"}
)


class _RefLoss(Reference):
    """Works with the class axis last. The loss of a row is -sum(targets * log(p))."""

    def _read(self, ctx: ExecContext, name: str) -> np.ndarray:
        return np.moveaxis(read(ctx[name]), self.pd.axis, -1)

    def _restore(self, values: np.ndarray) -> np.ndarray:
        return np.moveaxis(values, -1, self.pd.axis)

    def _targets(self, ctx: ExecContext) -> tuple[np.ndarray, np.ndarray, float]:
        """The smoothed and weighted targets, which rows count, and the reduction's factor."""
        op = self.pd.op_desc
        classes = self.pd.axis_size
        weight = read(ctx["weight"]) if op.weight else np.ones(classes)
        if self.pd.has_class_indices:
            labels = ctx["labels"].numpy().astype(np.int64)[..., None]
            counted = labels != op.ignore_index
            targets = (labels == np.arange(classes)) & counted
            divisor = np.where(targets, weight, 0).sum()
        else:
            targets = self._read(ctx, "labels")
            counted = np.ones((*self.pd.row_dims, 1), bool)
            divisor = counted.size
        smoothed = targets * (1 - op.label_smoothing) + op.label_smoothing / max(classes, 1)
        factor = 1.0 if op.reduction != "mean" else 1 / divisor if divisor else 0.0
        return smoothed * weight, counted, factor

    def _exp(self, log_p: np.ndarray) -> np.ndarray:
        return exp(log_p, arithmetic_type(self.pd.src_md.data_type))


class RefLossForward(_RefLoss):
    op = SoftmaxLossForward
    supports = EVERY_TYPE_AND_LAYOUT | LOSS_OPTIONS | {"diff_src", "prop_kind"}

    def compute(self, ctx: ExecContext) -> dict[str, np.ndarray]:
        op = self.pd.op_desc
        x = self._read(ctx, "src")
        targets, counted, factor = self._targets(ctx)
        top = row_max(x, -1)
        log_sum = log_total(x - top, -1)
        log_p = x - top - log_sum
        terms = np.where((targets == 0) & (log_p == -np.inf), 0, -targets * log_p)
        losses = np.where(counted, row_sum(terms, -1), 0)[..., 0]
        total = losses.sum() * factor if factor else 0.0
        outputs = {
            "loss": losses if op.reduction == "none" else np.asarray(total),
            "workspace": np.where(counted, np.concatenate([top, log_sum], -1), 0),
        }
        if op.dst or op.diff_src:
            p = self._exp(log_p)
            gradient = _gradient(p, np.expm1(log_p), targets) * (factor * op.loss_weight)
            outputs["dst"] = self._restore(p)
            outputs["diff_src"] = self._restore(np.where(counted, gradient, 0))
        return outputs


class RefLossBackward(_RefLoss):
    op = SoftmaxLossBackward
    supports = EVERY_TYPE_AND_LAYOUT | LOSS_OPTIONS | {"src", "diff_loss"}

    def compute(self, ctx: ExecContext) -> dict[str, np.ndarray]:
        op = self.pd.op_desc
        targets, counted, factor = self._targets(ctx)
        if op.dst:
            p = self._read(ctx, "dst")
            gradient = _gradient(p, p - 1, targets)
        else:
            saved = read(ctx["workspace"])
            log_p = self._read(ctx, "src") - saved[..., :1] - saved[..., 1:]
            gradient = _gradient(self._exp(log_p), np.expm1(log_p), targets)
        incoming = read(ctx["diff_loss"])[..., None] if op.diff_loss else 1.0
        gradient = gradient * (incoming * factor * op.loss_weight)
        return {"diff_src": self._restore(np.where(counted, gradient, 0))}


def _gradient(p: np.ndarray, p_less_one: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """p * sum(targets) - targets, in a form that keeps a dominant class's tiny value."""
    return p * (row_sum(targets, -1) - targets) + p_less_one * targets
