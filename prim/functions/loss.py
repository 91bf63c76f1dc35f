"""cross_entropy, alone or with its gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import without_axis
from prim.desc.ops.labels import (
    DEFAULT_IGNORE_INDEX,
    check_labels,
    checked_ignore_index,
    checked_label_smoothing,
    checked_loss_weight,
    checked_reduction,
    checked_softcap,
    checked_z_loss,
    class_axis,
    warn_if_nothing_to_ignore,
)
from prim.desc.ops.loss import SoftmaxLossBackward, SoftmaxLossForward
from prim.desc.ops.softmax import checked_temperature
from prim.engine.arrays import real_array
from prim.functions import shortcuts
from prim.functions.arguments import Destination, floats, numbers, real_type
from prim.functions.plans import Numbers, Ran, run
from prim.functions.shortcuts import Vetted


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
    options = LossOptions.checked(
        reduction, ignore_index, label_smoothing, softcap, temperature, z_loss
    )

    def vet_and_run() -> Vetted:
        loss = Loss(logits, labels, weight, axis, options)
        results = loss.new_result(), loss.new_workspace()
        return Vetted(results, loss.forward(*results))

    inputs = (logits, labels) if weight is None else (logits, labels, weight)
    return _run(cross_entropy, inputs, None, 1.0, axis, options, vet_and_run)[0]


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
    options = LossOptions.checked(
        reduction, ignore_index, label_smoothing, softcap, temperature, z_loss
    )
    loss_weight = checked_loss_weight(loss_weight)

    def vet_and_run() -> Vetted:
        loss = Loss(logits, labels, weight, axis, options)
        gradient = Destination(out, None, [loss.logits, loss.labels], never_in_place=loss.weights)
        result = loss.new_result()
        ran = loss.forward_with_gradient(result, gradient.array, loss_weight)
        return Vetted([result, gradient.finish()], ran)

    inputs = (logits, labels) if weight is None else (logits, labels, weight)
    loss, gradient = _run(
        cross_entropy_with_grad, inputs, out, loss_weight, axis, options, vet_and_run
    )
    return loss, gradient


def _run(
    function: Any,
    inputs: tuple[Any, ...],
    out: Any,
    loss_weight: float,
    axis: Any,
    options: "LossOptions",
    vet_and_run: Callable[[], Vetted],
) -> Sequence[np.ndarray]:
    if options.ignore_index != DEFAULT_IGNORE_INDEX:
        labels = real_array("labels", inputs[1])
        if labels.dtype.kind not in "iub" and labels.size:
            warn_if_nothing_to_ignore(options.ignore_index, stacklevel=3)
    key = function, None if axis is None else checks.integer("axis", axis), options.planned()
    return shortcuts.run(key, inputs, out, (loss_weight, options.temperature), None, vet_and_run)


class LossOptions(NamedTuple):
    reduction: str
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    temperature: float
    z_loss: float

    @classmethod
    def checked(
        cls,
        reduction: Any,
        ignore_index: Any,
        label_smoothing: Any = 0.0,
        softcap: Any = None,
        temperature: Any = 1.0,
        z_loss: Any = 0.0,
    ) -> "LossOptions":
        return cls(
            checked_reduction(reduction),
            checked_ignore_index(ignore_index),
            checked_label_smoothing(label_smoothing),
            checked_softcap(softcap),
            checked_temperature(temperature),
            checked_z_loss(z_loss),
        )

    def planned(self) -> "LossOptions":
        """Those that a plan is made for. The temperature is one of its numbers."""
        return self if self.temperature == 1.0 else self._replace(temperature=1.0)

    def fields(self, numbers: Numbers) -> dict[str, Any]:
        """A descriptor's."""
        loss_weight, temperature = numbers
        return self._asdict() | {"loss_weight": loss_weight, "temperature": temperature}


class _ForwardCall(NamedTuple):
    axis: int
    options: LossOptions
    has_gradient: bool

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> SoftmaxLossForward:
        src, labels, *weights, _loss, last = mds
        return SoftmaxLossForward(
            src,
            labels,
            weight=weights[0] if weights else None,
            diff_src=last if self.has_gradient else None,
            axis=self.axis,
            **self.options.fields(numbers),
        )


class _BackwardCall(NamedTuple):
    axis: int
    options: LossOptions

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> SoftmaxLossBackward:
        src, _workspace, labels, *weights, diff_loss, diff_src = mds
        return SoftmaxLossBackward(
            labels,
            src=src,
            weight=weights[0] if weights else None,
            diff_loss=diff_loss,
            diff_src=diff_src,
            axis=self.axis,
            **self.options.fields(numbers),
        )


class Loss:
    """The vetted arguments of a loss. Its results and its workspace are dense and row-major."""

    def __init__(
        self, logits: Any, labels: Any, weight: Any, axis: int | None, options: LossOptions
    ) -> None:
        self.logits = floats("logits", logits)
        self._axis = class_axis(axis, self.logits.ndim)
        self.labels = _labels(labels, self.logits, self._axis, options.ignore_index)
        self.weights = [] if weight is None else [floats("weight", weight)]
        if self.labels.dtype.kind not in "iu":  # the fronts warn that it has no effect
            options = options._replace(ignore_index=DEFAULT_IGNORE_INDEX)
        self._options = options.planned()
        self._temperature = options.temperature
        self._row_dims = without_axis(self.logits.shape, self._axis)

    def new_result(self) -> np.ndarray:
        shape = self._row_dims if self._options.reduction == "none" else ()
        return np.empty(shape, real_type(self.logits))

    def new_workspace(self) -> np.ndarray:
        return np.empty((*self._row_dims, 2), real_type(self.logits))

    def forward(self, loss: np.ndarray, workspace: np.ndarray) -> Ran | None:
        call = _ForwardCall(self._axis, self._options, has_gradient=False)
        arrays = self.logits, self.labels, *self.weights, loss, workspace
        return run(call, arrays, (1.0, self._temperature))

    def forward_with_gradient(
        self, loss: np.ndarray, gradient: np.ndarray, loss_weight: float
    ) -> Ran | None:
        call = _ForwardCall(self._axis, self._options, has_gradient=True)
        arrays = self.logits, self.labels, *self.weights, loss, gradient
        return run(call, arrays, (loss_weight, self._temperature))

    def backward(
        self, workspace: np.ndarray, diff_loss: np.ndarray, gradient: np.ndarray
    ) -> Ran | None:
        expected = (*self._row_dims, 2), real_type(self.logits)
        if (workspace.shape, workspace.dtype) != expected:
            raise InvalidArguments(
                f"workspace: expected shape and type {expected}, "
                f"got {workspace.shape} of {workspace.dtype}"
            )
        arrays = self.logits, workspace, self.labels, *self.weights, diff_loss, gradient
        return run(_BackwardCall(self._axis, self._options), arrays, (1.0, self._temperature))


def _labels(value: Any, logits: np.ndarray, axis: int, ignore_index: int) -> np.ndarray:
    labels = real_array("labels", value)
    if labels.dtype == np.bool_:
        raise InvalidArguments(
            "labels: expected class indices or float probabilities, got bool; convert with astype"
        )
    if labels.dtype == np.int8 or (labels.size == 0 and labels.shape != logits.shape):
        labels = labels.astype(np.int32)  # an empty list arrives as floats
    elif labels.dtype == np.uint64:
        check_labels(labels, logits.shape[axis], ignore_index)
    return numbers("labels", labels)
