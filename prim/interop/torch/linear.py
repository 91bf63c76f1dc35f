"""A linear layer and its cross entropy, a chunk of rows at a time."""

from typing import Any

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.loss import check_labels
from prim.functions.loss import LossCall
from prim.interop.torch.bridge import array, check_tensor, loss_type, output, torch_threads
from prim.interop.torch.losses import check_loss_tensors, checked_options

_CHUNK_ELEMENTS = 1 << 24
_FEWEST_ROWS = 128  # with fewer, a matrix product spends its time reading the weights
_MOST_16_BIT_SUMS = 16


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
) -> Tensor:
    """cross_entropy(input @ weight.T + bias, target), without ever holding all the logits.

    `input` is (..., features), `weight` (classes, features), and `target` (...) has class
    indices. `chunk_size` rows go at a time: by default about 16 million logits.
    """
    check_loss_tensors(input, target, class_weight, "class_weight")
    _check_shapes(input, weight, target, bias)
    options: Any = checked_options(reduction, ignore_index, label_smoothing)
    reduction = options[0]
    if chunk_size is not None and checks.integer("chunk_size", chunk_size) < 1:
        raise InvalidArguments(f"chunk_size: expected 1 or more, got {chunk_size}")
    layer: list[Any] = [input.reshape(target.numel(), input.shape[-1]), weight, bias]
    if torch.is_autocast_enabled("cpu") and input.dtype != torch.float64:
        layer = [t if t is None else t.to(torch.get_autocast_dtype("cpu")) for t in layer]
    for name, tensor in (("weight", layer[1]), ("bias", layer[2])):
        if tensor is not None and tensor.dtype != layer[0].dtype:
            raise InvalidArguments(f"{name}: expected dtype {layer[0].dtype}, got {tensor.dtype}")
    # A reduced loss gets its gradients at once. Per-row losses must wait for the incoming
    # gradient, and so must f16, which underflows without the loss scale in it.
    at_once = torch.is_grad_enabled() and reduction != "none" and layer[0].dtype != torch.float16
    wanted = [at_once and tensor is not None and tensor.requires_grad for tensor in layer]
    options = *options, chunk_size or 0
    loss = _chunked(*layer, target.reshape(-1), class_weight, None, wanted, *options)[0]
    return loss.reshape(target.shape) if reduction == "none" else loss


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


def _new_results(input: Tensor, weight: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *_, wanted, reduction = arguments[:6]
    loss = input.new_empty(input.shape[:1] if reduction == "none" else (), dtype=loss_type(input))
    shapes = input.shape, weight.shape, weight.shape[:1]
    return loss, *(input.new_empty(s if w else 0) for s, w in zip(shapes, wanted, strict=True))


@torch.library.custom_op("prim_dnn::linear_cross_entropy", mutates_args=(), device_types="cpu")
def _chunked(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The loss, and those gradients of input, weight and bias that are `wanted`.

    `incoming` is the gradient of the loss; None stands for 1.
    """
    (rows, _) = input.shape
    classes = len(weight)
    labels = array("target", target)
    weights = array("class_weight", class_weight)
    check_labels(labels, classes, ignore_index)
    if class_weight is not None and class_weight.shape != (classes,):
        raise InvalidArguments(f"class_weight: expected ({classes},), got {weights.shape}")
    factor = _mean_factor(labels[labels != ignore_index], weights) if reduction == "mean" else 1.0
    chunk_size = chunk_size or max(_CHUNK_ELEMENTS // max(classes, 1), _FEWEST_ROWS)
    _, grad_input, grad_weight, grad_bias = _new_results(input, weight, *[None] * 4, wanted, "")
    losses = input.new_empty(rows, dtype=loss_type(input))
    if rows > _MOST_16_BIT_SUMS * chunk_size:
        grad_weight = grad_weight.to(losses.dtype)
    output(grad_weight)[...] = 0
    grad_bias = grad_bias.to(losses.dtype).zero_()
    buffer = input.new_empty(min(rows, chunk_size), classes)
    options = weights, "none", ignore_index, label_smoothing
    if incoming is not None:
        row_factors = array("grad", (incoming * factor).expand(rows))
    with torch_threads(), torch.autocast("cpu", enabled=False), torch.no_grad():
        for start in range(0, rows, chunk_size):
            part = slice(start, start + chunk_size)
            logits = buffer[: len(labels[part])]
            values = output(logits)
            if bias is None:
                torch.mm(input[part], weight.T, out=logits)
            else:
                torch.addmm(bias, input[part], weight.T, out=logits)
            call = LossCall(values, labels[part], 1, *options)
            if incoming is None and any(wanted):
                output(losses)[part] = call.forward(values, factor, is_gradient=True)
            else:
                output(losses)[part] = call.forward(workspace := call.new_workspace())
                if incoming is not None:
                    call.backward(workspace, row_factors[part], values)
            if wanted[0]:
                torch.mm(logits, weight, out=grad_input[part])
            if wanted[1] and grad_weight.dtype == logits.dtype:
                grad_weight.addmm_(logits.T, input[part])
            elif wanted[1]:
                grad_weight += logits.T @ input[part]
            if wanted[2]:
                grad_bias += logits.sum(0)
    if reduction != "none":
        losses = (losses.sum(dtype=torch.float64) * factor).to(losses.dtype)
    return losses, grad_input, grad_weight.to(input.dtype), grad_bias.to(input.dtype)


def _mean_factor(counted: Any, weights: Any) -> float:
    divisor = len(counted) if weights is None else float(weights[counted].astype(float).sum())
    return 1 / divisor if divisor else 0.0


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or each unused output would get a tensor of zeros
    ctx.has_gradients = any(inputs[6])
    ctx.options = inputs[7:]
    ctx.save_for_backward(*(output[1:] if ctx.has_gradients else inputs[:5]))


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = [grad is not None and bool(needed) for needed in ctx.needs_input_grad[:3]]
    if not ctx.has_gradients:
        gradients = _chunked(*ctx.saved_tensors, grad, wanted, *ctx.options)[1:]
    else:
        gradients = [t * grad if w else t for t, w in zip(ctx.saved_tensors, wanted, strict=True)]
    return *(t if w else None for t, w in zip(gradients, wanted, strict=True)), *[None] * 8


_chunked.register_fake(_new_results)
_chunked.register_autograd(_differentiate, setup_context=_save)
