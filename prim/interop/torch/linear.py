"""A linear layer and its cross entropy, a chunk of rows at a time."""

import itertools
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.labels import check_labels
from prim.functions.calls import call
from prim.functions.loss import CROSS_ENTROPY, CROSS_ENTROPY_BACKWARD, CROSS_ENTROPY_WITH_GRADIENT
from prim.interop.torch import bridge, derived, eager, formulas
from prim.interop.torch.bridge import Run, check_tensor
from prim.interop.torch.losses import LOSS_NUMBERS, check_loss_tensors, checked_options
from prim.interop.torch.operator import Arguments, Operator, operator

_CHUNK_ELEMENTS = 1 << 24
_FEWEST_ROWS = 128  # with fewer, a matrix product spends its time reading the weights
_MOST_16_BIT_SUMS = 16

T = TypeVar("T")


class _Layer(NamedTuple, Generic[T]):
    """Something for each of the three tensors that get a gradient."""

    input: T
    weight: T
    bias: T


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    chunk_size: int | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> Tensor:
    """cross_entropy(input @ weight.T + bias, target), without ever holding all the logits.

    `input` is (..., features), `weight` (classes, features), and `target` (...) has class
    indices. `chunk_size` rows go at a time: by default about 16 million logits. Ignored rows cost
    nothing. `class_weight` is `prim.cross_entropy`'s `weight`, and the other keywords are its own.
    The loss is f32 (f64 for f64 input). Bad arguments raise InvalidArguments.
    """
    check_loss_tensors(input, target, class_weight, "class_weight")
    _check_shapes(input, weight, target, bias)
    arguments = checked_options(
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        softcap=softcap,
        temperature=temperature,
        z_loss=z_loss,
    )
    if chunk_size is not None and checks.integer("chunk_size", chunk_size) < 1:
        raise InvalidArguments(f"chunk_size: expected 1 or more, got {chunk_size}")
    layer: list[Any] = [input.reshape(target.numel(), input.shape[-1]), weight, bias]
    if torch.is_autocast_enabled("cpu") and input.dtype != torch.float64:
        layer = [t if t is None else t.to(torch.get_autocast_dtype("cpu")) for t in layer]
    rows, weight, bias = layer
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != rows.dtype:
            raise InvalidArguments(f"{name}: expected dtype {rows.dtype}, got {tensor.dtype}")
    # A reduced loss gets its gradients at once. Per-row losses must wait for the incoming
    # gradient, and so must f16, which underflows without the loss scale in it.
    reduces = arguments["reduction"] != "none"
    at_once = torch.is_grad_enabled() and reduces and rows.dtype != torch.float16
    at_once = at_once and not eager.is_transformed()  # `grad` would compute them again
    wanted = [at_once and tensor is not None and tensor.requires_grad for tensor in layer]
    arguments.update(
        input=rows,
        weight=weight,
        bias=bias,
        target=target.reshape(-1),
        class_weight=class_weight,
        incoming=None,
        wanted=wanted,
        chunk_size=chunk_size or 0,
    )
    loss, *_ = _linear_cross_entropy.apply(arguments)
    return loss if reduces else loss.reshape(target.shape)


def _check_shapes(input: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    check_tensor("weight", weight)
    if weight.dim() != 2 or input.shape[-1:] != weight.shape[1:]:
        raise InvalidArguments(
            f"weight: expected (classes, features) for an input of shape {tuple(input.shape)}, "
            f"got {tuple(weight.shape)}"
        )
    if target.is_floating_point() or target.shape != input.shape[:-1]:
        raise InvalidArguments(
            f"target: expected class indices of shape {tuple(input.shape[:-1])}, "
            f"got {target.dtype} of shape {tuple(target.shape)}"
        )
    if bias is not None:
        check_tensor("bias", bias)
        if bias.shape != weight.shape[:1]:
            raise InvalidArguments(f"bias: expected ({len(weight)},), got {tuple(bias.shape)}")


def _new_gradients(arguments: SimpleNamespace) -> _Layer[Tensor]:
    """An unwanted one is empty."""
    input = arguments.input
    shapes = input.shape, arguments.weight.shape, arguments.weight.shape[:1]
    pairs = zip(shapes, arguments.wanted, strict=True)
    return _Layer(*[input.new_empty(shape if wanted else 0) for shape, wanted in pairs])


class _Chunks:
    """Works through the counted rows with one buffer, in which logits become their gradient."""

    def __init__(self, arguments: SimpleNamespace) -> None:
        self._arguments = arguments
        self._wanted = _Layer(*arguments.wanted)
        input = arguments.input
        classes = len(arguments.weight)
        labels = bridge.as_array("target", arguments.target)
        check_labels(labels, classes, arguments.ignore_index)
        self._counted = torch.from_numpy(np.flatnonzero(labels != arguments.ignore_index))
        self._labels = labels[self._counted.numpy()]
        count = len(self._labels)
        self._class_weights = self._scaled_class_weights()
        self._factor = 1 / max(count, 1) if arguments.reduction == "mean" else 1.0
        self._size = arguments.chunk_size or max(_CHUNK_ELEMENTS // max(classes, 1), _FEWEST_ROWS)
        self._buffer = bridge.with_huge_pages(input.new_empty(min(count, self._size), classes))
        self._losses = input.new_zeros(len(input), dtype=formulas.arithmetic_type(input))
        gradients = _new_gradients(arguments)
        sum_type = self._losses.dtype if count > _MOST_16_BIT_SUMS * self._size else input.dtype
        self._gradients = _Layer(
            input=gradients.input.zero_(),
            weight=bridge.with_huge_pages(gradients.weight.to(sum_type)).zero_(),
            bias=gradients.bias.to(self._losses.dtype).zero_(),
        )

    def _scaled_class_weights(self) -> np.ndarray | None:
        """For a mean they average 1 over the labels, so that it divides by the count, as z-loss."""
        if self._arguments.class_weight is None:
            return None
        weights = bridge.as_array("class_weight", self._arguments.class_weight)
        classes = len(self._arguments.weight)
        if weights.shape != (classes,):
            raise InvalidArguments(f"class_weight: expected ({classes},), got {weights.shape}")
        if self._arguments.reduction != "mean":
            return weights
        weights = weights.astype(np.float64)
        total = weights[self._labels].sum()
        return weights * (len(self._labels) / total if total else 0.0)

    def results(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        input = self._arguments.input
        with bridge.torch_threads(), torch.autocast("cpu", enabled=False), torch.no_grad():
            for start in range(0, len(self._labels), self._size):
                chunk = slice(start, start + self._size)
                rows = self._counted[chunk]
                features = input[rows]
                logits = self._logits(features)
                self._take_loss(logits, self._labels[chunk], rows)
                self._add_gradients(logits, features, rows)
        loss = self._losses
        if self._arguments.reduction != "none":
            loss = (loss.sum(dtype=torch.float64) * self._factor).to(loss.dtype)
        of_input, of_weight, of_bias = self._gradients
        return loss, of_input, of_weight.to(input.dtype), of_bias.to(input.dtype)

    def _logits(self, features: Tensor) -> Tensor:
        weight = self._arguments.weight
        logits = self._buffer[: len(features)]
        if self._arguments.bias is None:
            return torch.mm(features, weight.T, out=logits)
        return torch.addmm(self._arguments.bias, features, weight.T, out=logits)

    def _take_loss(self, logits: Tensor, labels: np.ndarray, rows: Tensor) -> None:
        """If any gradient is wanted, that of the logits replaces them."""
        values = bridge.as_array("logits", logits)
        incoming = self._arguments.incoming
        given = vars(self._arguments) | {"logits": values, "labels": labels, "axis": 1}
        given.update(weight=self._class_weights, reduction="none", loss_weight=1.0)
        if incoming is None and any(self._wanted):
            given.update(loss_weight=self._factor, out=values)
            losses, _ = call(CROSS_ENTROPY_WITH_GRADIENT, given)
        else:
            losses, given["workspace"] = call(CROSS_ENTROPY, given)
        if incoming is not None:
            row_factors = incoming.expand(len(self._losses))[rows] * self._factor
            given.update(grad=bridge.as_array("grad", row_factors), out=values)
            call(CROSS_ENTROPY_BACKWARD, given)
        self._losses[rows] = torch.from_numpy(losses)

    def _add_gradients(self, of_logits: Tensor, features: Tensor, rows: Tensor) -> None:
        gradients = self._gradients
        if self._wanted.input:
            gradients.input[rows] = of_logits @ self._arguments.weight
        if self._wanted.weight and gradients.weight.dtype == of_logits.dtype:
            gradients.weight.addmm_(of_logits.T, features)
        elif self._wanted.weight:
            gradients.weight.add_(of_logits.T @ features)
        if self._wanted.bias:
            gradients.bias.add_(of_logits.sum(0))


def _loss_and_gradients(run: Run, given: Arguments) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and those of the gradients of input, weight and bias that are `wanted`.

    `incoming` is the gradient of the loss; None stands for 1. A `chunk_size` of 0 is the default.
    """
    arguments = SimpleNamespace(**given)
    if run is bridge.run:
        return _Chunks(arguments).results()
    input = arguments.input
    shape = input.shape[:1] if arguments.reduction == "none" else ()
    return input.new_empty(shape, dtype=formulas.arithmetic_type(input)), *_new_gradients(arguments)


_linear_cross_entropy = Operator(
    _loss_and_gradients,
    "Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    "Tensor? incoming, bool[] wanted, str reduction, SymInt ignore_index, float label_smoothing, "
    f"SymInt chunk_size, {LOSS_NUMBERS}",
    returns="(Tensor, Tensor, Tensor, Tensor)",
    formula=formulas.linear_cross_entropy,
    name="linear_cross_entropy",
)


def _wanted_names(arguments: Arguments) -> list[str]:
    return [*itertools.compress(_Layer._fields, arguments["wanted"])]


def _backward_formula(arguments: Arguments) -> list[Tensor]:
    names, grads = _wanted_names(arguments), [arguments["incoming"]]
    return derived.gradients(formulas.linear_cross_entropy, arguments, names, grads)


@operator(_linear_cross_entropy.parameters, returns="Tensor[]", formula=_backward_formula)
def _linear_cross_entropy_backward(run: Run, given: Arguments) -> list[Tensor]:
    """The gradients that are `wanted`, as outputs that can be differentiated."""
    _, *gradients = _loss_and_gradients(run, given)
    return [*itertools.compress(gradients, given["wanted"])]


class _Held:
    """The tensors of a call that already has its gradients. Only a second derivative needs them.

    Autograd would refuse a change in place to a saved tensor, which a first derivative allows.
    """

    def __init__(self, arguments: Arguments) -> None:
        names = *_Layer._fields, "target", "class_weight"
        self.tensors = {name: arguments.pop(name) for name in names}
        is_traced = torch.compiler.is_compiling()
        self._versions = None if is_traced else self._present_versions()

    def _present_versions(self) -> list[int]:
        return [eager.version(tensor) for tensor in self.tensors.values()]

    def unchanged(self) -> Arguments:
        if self._present_versions() != self._versions:
            raise InvalidArguments(
                "linear_cross_entropy: a second derivative needs its tensors, but one has been "
                "changed in place"
            )
        return self.tensors


def _save(arguments: Arguments, _loss: Tensor, *gradients: Tensor) -> Arguments:
    """The gradients, if the forward pass gave all that are needed.

    They may be missing in an exported program, which fixed `wanted` when it was traced.
    """
    pairs = zip([arguments[name] for name in _Layer._fields], arguments["wanted"], strict=True)
    if any(each is not None and each.requires_grad and not wanted for each, wanted in pairs):
        return {}
    arguments["held"] = _Held(arguments)
    return {f"diff_{name}": each for name, each in zip(_Layer._fields, gradients, strict=True)}


def _gradients(saved: Arguments, needed: Collection[str], grad: Tensor) -> Arguments:
    if held := saved.pop("held", None):
        if not torch.is_grad_enabled():
            if not eager.keeps_graph():
                held.tensors.clear()  # as autograd frees what was saved
            return {name: saved[f"diff_{name}"] * grad for name in needed}
        saved.update(held.unchanged())
    saved.update(incoming=grad, wanted=[name in needed for name in _Layer._fields])
    return dict(zip(_wanted_names(saved), _linear_cross_entropy_backward.apply(saved), strict=True))


_linear_cross_entropy.differentiate(_gradients, _save)
