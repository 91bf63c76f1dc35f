"""A linear layer and its cross entropy, a chunk of rows at a time."""

from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.ops.labels import check_labels
from prim.functions.loss import Loss, LossOptions
from prim.interop.torch import bridge
from prim.interop.torch.bridge import array, check_tensor, loss_type
from prim.interop.torch.losses import check_loss_tensors

_CHUNK_ELEMENTS = 1 << 24
_FEWEST_ROWS = 128  # with fewer, a matrix product spends its time reading the weights
_MOST_16_BIT_SUMS = 16
_NO_SECOND_DERIVATIVE = "linear_cross_entropy has no second derivative"

T = TypeVar("T")


class _Layer(NamedTuple, Generic[T]):
    """Something for each of the three tensors that get a gradient."""

    input: T
    weight: T
    bias: T


class _Arguments(NamedTuple):
    """Those of the custom op."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None
    incoming: Tensor | None
    """The gradient of the loss; None stands for 1."""
    wanted: list[bool]
    """Which of the gradients of input, weight and bias to compute."""
    reduction: str
    ignore_index: int
    label_smoothing: float
    chunk_size: int
    """0 for the default."""
    softcap: float | None = None
    temperature: float = 1.0
    z_loss: float = 0.0

    def loss_options(self) -> LossOptions:
        return LossOptions.checked(*[getattr(self, name) for name in LossOptions._fields])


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
    options = LossOptions.checked(
        reduction, ignore_index, label_smoothing, softcap, temperature, z_loss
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
    reduces = options.reduction != "none"
    at_once = torch.is_grad_enabled() and reduces and rows.dtype != torch.float16
    wanted = [at_once and tensor is not None and tensor.requires_grad for tensor in layer]
    tensors = rows, weight, bias, target.reshape(-1), class_weight
    loss, *_ = _op(*tensors, None, wanted, *_in_op_order(options, chunk_size or 0))
    return loss if reduces else loss.reshape(target.shape)


def _in_op_order(options: LossOptions, chunk_size: int) -> tuple[Any, ...]:
    reduction, ignore_index, label_smoothing, *recipe = options
    return reduction, ignore_index, label_smoothing, chunk_size, *recipe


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


def _new_gradients(arguments: _Arguments) -> _Layer[Tensor]:
    """An unwanted one is empty."""
    input = arguments.input
    shapes = input.shape, arguments.weight.shape, arguments.weight.shape[:1]
    pairs = zip(shapes, arguments.wanted, strict=True)
    return _Layer(*[input.new_empty(shape if wanted else 0) for shape, wanted in pairs])


class _Chunks:
    """Works through the counted rows with one buffer, in which logits become their gradient."""

    def __init__(self, arguments: _Arguments) -> None:
        self._arguments = arguments
        self._wanted = _Layer(*arguments.wanted)
        input = arguments.input
        classes = len(arguments.weight)
        labels = array("target", arguments.target)
        check_labels(labels, classes, arguments.ignore_index)
        self._counted = torch.from_numpy(np.flatnonzero(labels != arguments.ignore_index))
        self._labels = labels[self._counted.numpy()]
        count = len(self._labels)
        self._class_weights = self._scaled_class_weights()
        self._options = arguments.loss_options()._replace(reduction="none")
        self._factor = 1 / max(count, 1) if arguments.reduction == "mean" else 1.0
        self._size = arguments.chunk_size or max(_CHUNK_ELEMENTS // max(classes, 1), _FEWEST_ROWS)
        self._buffer = bridge.with_huge_pages(input.new_empty(min(count, self._size), classes))
        self._losses = input.new_zeros(len(input), dtype=loss_type(input))
        gradients = _new_gradients(arguments)
        sum_type = self._losses.dtype if count > _MOST_16_BIT_SUMS * self._size else input.dtype
        self._gradients = _Layer(
            input=gradients.input.zero_(),
            weight=bridge.with_huge_pages(gradients.weight.to(sum_type)).zero_(),
            bias=gradients.bias.to(self._losses.dtype).zero_(),
        )

    def _scaled_class_weights(self) -> np.ndarray | None:
        """For a mean they average 1 over the labels, so that it divides by the count, as z-loss."""
        weights = array("class_weight", self._arguments.class_weight)
        classes = len(self._arguments.weight)
        if weights is not None and weights.shape != (classes,):
            raise InvalidArguments(f"class_weight: expected ({classes},), got {weights.shape}")
        if weights is None or self._arguments.reduction != "mean":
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
        values = array("logits", logits)
        incoming = self._arguments.incoming
        loss = Loss(values, labels, self._class_weights, 1, self._options)
        losses = loss.new_result()
        if incoming is None and any(self._wanted):
            loss.forward_with_gradient(losses, values, self._factor)
        else:
            workspace = loss.new_workspace()
            loss.forward(losses, workspace)
        if incoming is not None:
            row_factors = incoming.expand(len(self._losses))[rows] * self._factor
            loss.backward(workspace, array("grad", row_factors), values)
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


@torch.library.custom_op("prim_dnn::linear_cross_entropy", mutates_args=(), device_types="cpu")
def _op(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    incoming: Tensor | None,
    wanted: list[bool],
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    chunk_size: int,
    softcap: float | None = None,
    temperature: float = 1.0,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and the gradients of input, weight and bias."""
    return _Chunks(_Arguments(**locals())).results()


@_op.register_fake
def _(*given: Any) -> tuple[Tensor, ...]:
    arguments = _Arguments(*given)
    input = arguments.input
    shape = input.shape[:1] if arguments.reduction == "none" else ()
    return input.new_empty(shape, dtype=loss_type(input)), *_new_gradients(arguments)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    arguments = _Arguments(*inputs)
    _, *gradients = output
    ctx.mark_non_differentiable(*gradients)
    ctx.set_materialize_grads(False)  # or each unused output would get a tensor of zeros
    ctx.computed = arguments.wanted
    ctx.options = _in_op_order(arguments.loss_options(), arguments.chunk_size)
    ctx.layer = _Layer(arguments.input, arguments.weight, arguments.bias)
    if any(ctx.computed):
        ctx.save_for_backward(*gradients)
    else:
        ctx.save_for_backward(*ctx.layer, arguments.target, arguments.class_weight)


class _Final(torch.autograd.Function):
    """Ties a gradient to what it depends on, so that differentiating it raises and is not 0."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *_sources: Tensor | None) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise Unimplemented(_NO_SECOND_DERIVATIVE)


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = [grad is not None and bool(needed) for needed in ctx.needs_input_grad[:3]]
    if any(ctx.computed):
        pairs = zip(ctx.saved_tensors, wanted, strict=True)
        gradients = [saved * grad if is_wanted else saved for saved, is_wanted in pairs]
    else:
        gradients = _op(*ctx.saved_tensors, grad, wanted, *ctx.options)[1:]
    if not torch.is_grad_enabled():
        ctx.layer = None  # as autograd frees what was saved
    elif ctx.layer is None:
        raise Unimplemented(_NO_SECOND_DERIVATIVE)
    else:
        gradients = [_Final.apply(each, grad, *ctx.layer) for each in gradients]
    pairs = zip(gradients, wanted, strict=True)
    return bridge.gradients_for(ctx, *[each if is_wanted else None for each, is_wanted in pairs])


_op.register_autograd(_differentiate, setup_context=_save)
