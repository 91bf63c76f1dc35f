"""cross_entropy, alone or with its gradient."""

from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.loss import (
    REDUCTIONS,
    SoftmaxLossBackward,
    SoftmaxLossForward,
    check_labels,
    class_axis,
)
from prim.desc.memory_desc import MemoryDesc
from prim.engine.arrays import real_array
from prim.functions.arguments import Destination, floats, numbers
from prim.functions.plans import run


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    axis: int | None = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> np.ndarray:
    """The softmax loss, in f32 (f64 for f64 logits).

    `labels` are class indices, or as floats in the shape of `logits`, probabilities.
    `axis` is the class axis: the last by default, and required above rank 2.
    """
    call = LossCall(logits, labels, axis, weight, reduction, ignore_index, label_smoothing)
    return call.forward(call.new_workspace())


def cross_entropy_with_grad(
    logits: Any,
    labels: Any,
    *,
    axis: int | None = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    loss_weight: float = 1.0,
    out: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`cross_entropy`, and the gradient of `loss_weight * loss.sum()`, in one pass.

    With `out=logits` the gradient replaces the logits and needs no memory of its own.
    """
    call = LossCall(logits, labels, axis, weight, reduction, ignore_index, label_smoothing)
    gradient = Destination(out, None, call.inputs[:2], call.inputs[2:])
    return call.forward(gradient.array, loss_weight, is_gradient=True), gradient.finish()


class LossCall:
    """The vetted arguments of a loss. `inputs` are the logits, the labels and any weights."""

    def __init__(
        self,
        logits: Any,
        labels: Any,
        axis: int | None,
        weight: Any,
        reduction: str,
        ignore_index: int,
        label_smoothing: float,
    ) -> None:
        logits = floats("logits", logits)
        axis = class_axis(axis, logits.ndim)
        reduction = checks.choice("reduction", reduction, REDUCTIONS)
        self.inputs = [logits, _labels(labels, logits, axis, ignore_index)]
        if weight is not None:
            self.inputs.append(floats("weight", weight))
        self.options = axis, reduction, ignore_index, label_smoothing
        self.rows = logits.shape[:axis] + logits.shape[axis + 1 :]
        self.loss_shape = self.rows if reduction == "none" else ()
        self.loss_type = np.float64 if logits.dtype == np.float64 else np.float32

    def new_workspace(self) -> np.ndarray:
        return np.empty((*self.rows, 2), self.loss_type)

    def forward(
        self, second: np.ndarray, loss_weight: float = 1.0, *, is_gradient: bool = False
    ) -> np.ndarray:
        """The loss. `second` receives the workspace or the gradient."""
        loss = np.empty(self.loss_shape, self.loss_type)
        run(
            _describe_forward, (is_gradient, loss_weight, *self.options), *self.inputs, loss, second
        )
        return loss

    def backward(self, workspace: np.ndarray, diff_loss: np.ndarray, diff_src: np.ndarray) -> None:
        logits, *others = self.inputs
        run(_describe_backward, self.options, logits, workspace, *others, diff_loss, diff_src)


def _fields(axis: int, reduction: str, ignore_index: int, smoothing: float) -> dict[str, Any]:
    return {
        "axis": axis,
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": smoothing,
    }


def _describe_forward(
    mds: list[MemoryDesc], is_gradient: bool, loss_weight: float, *options: Any
) -> SoftmaxLossForward:
    src, labels, *weight, _, second = mds
    return SoftmaxLossForward(
        src,
        labels,
        weight=weight[0] if weight else None,
        diff_src=second if is_gradient else None,
        loss_weight=loss_weight,
        **_fields(*options),
    )


def _describe_backward(mds: list[MemoryDesc], *options: Any) -> SoftmaxLossBackward:
    src, _, labels, *weight, diff_loss, diff_src = mds
    return SoftmaxLossBackward(
        labels,
        src=src,
        weight=weight[0] if weight else None,
        diff_loss=diff_loss,
        diff_src=diff_src,
        **_fields(*options),
    )


def _labels(value: Any, logits: np.ndarray, axis: int, ignore_index: int) -> np.ndarray:
    labels = real_array("labels", value)
    if labels.dtype == np.bool_:
        raise InvalidArguments(
            "labels: expected class indices or float probabilities, got bool; convert with astype"
        )
    if labels.dtype == np.int8 or (labels.size == 0 and labels.shape != logits.shape):
        labels = labels.astype(np.int32)  # an empty list arrives as floats
    elif labels.dtype == np.uint64:
        check_labels(labels, logits.shape[axis], checks.integer("ignore_index", ignore_index))
    return numbers("labels", labels)
