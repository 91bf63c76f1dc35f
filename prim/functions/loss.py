"""cross_entropy, alone or with its gradient."""

from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.labels import (
    DEFAULT_IGNORE_INDEX,
    check_labels,
    checked_loss_weight,
    class_axis,
    warn_if_nothing_to_ignore,
)
from prim.desc.ops.loss import SoftmaxLossBackward, SoftmaxLossForward
from prim.engine.arrays import real_array
from prim.functions.arguments import as_reals
from prim.functions.calls import call
from prim.functions.signature import (
    LOSS,
    PER_ROW,
    Arguments,
    Input,
    Result,
    Signature,
    one_float,
    row_shape,
)
from prim.functions.softmax import TEMPERATURE_SCALAR


def _prepare(arguments: Arguments) -> None:
    logits = arguments["logits"]
    labels = arguments["labels"]
    axis = arguments["axis"] = class_axis(arguments["axis"], logits.ndim)
    if labels.dtype == np.bool_:
        raise InvalidArguments(
            "labels: expected class indices or float probabilities, got bool; convert with astype"
        )
    if labels.dtype == np.int8 or (labels.size == 0 and labels.shape != logits.shape):
        labels = labels.astype(np.int32)  # an empty list arrives as floats
    elif labels.dtype == np.uint64:
        check_labels(labels, logits.shape[axis], arguments["ignore_index"])
    if labels.dtype.kind not in "iu":  # the functions warn that it has no effect
        arguments["ignore_index"] = DEFAULT_IGNORE_INDEX
    arguments["labels"] = as_reals("labels", labels)


_INPUTS = {
    "logits": Input("src"),
    "labels": Input(convert=real_array),
    "weight": Input(in_place=False, optional=True),
}
_WORKSPACE = PER_ROW._replace(shape=lambda shape, arguments: (*row_shape(shape, arguments), 2))
CROSS_ENTROPY = Signature(
    SoftmaxLossForward,
    inputs=_INPUTS,
    results={"loss": LOSS, "workspace": _WORKSPACE},
    options=("axis", "reduction", "ignore_index", "label_smoothing", "softcap", "z_loss"),
    scalars=TEMPERATURE_SCALAR | {"loss_weight": one_float(checked_loss_weight)},
    prepare=_prepare,
)
CROSS_ENTROPY_WITH_GRADIENT = attrs.evolve(
    CROSS_ENTROPY, results={"loss": LOSS, "out": Result("diff_src")}
)
CROSS_ENTROPY_BACKWARD = attrs.evolve(
    CROSS_ENTROPY,
    op=SoftmaxLossBackward,
    inputs=_INPUTS | {"workspace": Input(per_row=True), "grad": Input("diff_loss", per_row=True)},
    results={"out": Result("diff_src")},
)


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    axis: int | None = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> np.ndarray:
    """The softmax loss, in f32 (f64 for f64 logits).

    `labels` are class indices, or as floats in the shape of `logits`, probabilities. `axis` is
    the class axis: the last by default, and required above rank 2. `weight` has one value for
    each class. `reduction` is "mean", "sum" or "none". Rows whose label is `ignore_index` do not
    count; any other label out of range raises InvalidArguments, which names its row.

    `label_smoothing` moves that share of the target to all classes alike.

    It works on z = softcap * tanh(logits / softcap) / temperature. Each counted row adds
    z_loss * logsumexp(z)^2, which has no class weight.
    """
    _warn_of_ignore_index(labels, ignore_index)
    loss, _workspace = call(CROSS_ENTROPY, locals() | {"loss_weight": 1.0})
    return loss


def cross_entropy_with_grad(
    logits: Any,
    labels: Any,
    *,
    axis: int | None = None,
    weight: Any = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
    loss_weight: float = 1.0,
    out: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`cross_entropy`, and the gradient of `loss_weight * loss.sum()`, in one pass.

    With `out=logits` the gradient replaces the logits and needs no memory of its own.

    The result is `(loss, gradient)`. The other arguments and the errors are `cross_entropy`'s.
    """
    _warn_of_ignore_index(labels, ignore_index)
    return call(CROSS_ENTROPY_WITH_GRADIENT, locals())


def _warn_of_ignore_index(labels: Any, ignore_index: Any) -> None:
    if checks.integer("ignore_index", ignore_index) != DEFAULT_IGNORE_INDEX:
        labels = real_array("labels", labels)
        if labels.dtype.kind not in "iub" and labels.size:
            warn_if_nothing_to_ignore(ignore_index, stacklevel=3)
