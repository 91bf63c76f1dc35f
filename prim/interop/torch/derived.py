"""Evaluates an op's formula, and derives gradients from it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from prim.functions.signature import Arguments
from prim.interop.torch import eager
from prim.interop.torch.places import Place, tensor_at, with_tensors

Formula = Callable[[Arguments], Any]
"""The op's differentiable output, or a list of them, in plain PyTorch. It changes no argument."""


def evaluate(formula: Formula, arguments: Arguments) -> Any:
    if not torch.is_autocast_enabled("cpu"):
        return formula(arguments)
    with torch.autocast("cpu", enabled=False):  # a formula chooses its own types
        return formula(arguments)


def gradients(
    formula: Formula, arguments: Arguments, places: Sequence[Place], grads: Sequence[Tensor | None]
) -> list[Tensor]:
    """The gradients of the tensors in these places, from those of the formula's outputs.

    They can be differentiated in turn, in either mode.
    """

    def outputs_with_grads(*tensors: Tensor) -> list[Tensor]:
        outputs = evaluate(formula, with_tensors(arguments, places, tensors))
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        pairs = zip(outputs, grads, strict=True)
        return [output.reshape(grad.shape) for output, grad in pairs if grad is not None]

    tensors = [tensor_at(arguments, place) for place in places]
    given = [grad for grad in grads if grad is not None]
    if eager.is_transformed():
        _, pull_back = torch.func.vjp(outputs_with_grads, *tensors)[:2]
        return list(pull_back(given))
    # torch.func would refuse to run under checkpointing, or any other hook on saved tensors.
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        tensors = [_own_node(tensor) for tensor in tensors]
        pairs = zip(outputs_with_grads(*tensors), given, strict=True)
        connected = [(output, grad) for output, grad in pairs if output.requires_grad]
    if not connected:
        return [torch.zeros_like(tensor) for tensor in tensors]
    outputs, incoming = zip(*connected, strict=True)
    found = torch.autograd.grad(
        outputs, tensors, incoming, create_graph=create_graph, allow_unused=True
    )
    pairs = zip(tensors, found, strict=True)
    return [torch.zeros_like(tensor) if each is None else each for tensor, each in pairs]


def _own_node(tensor: Tensor) -> Tensor:
    """A tensor that is passed twice, or that another argument comes from, gets only its share."""
    view = tensor.view_as(tensor)
    if view.requires_grad:
        return view
    return view + view.new_zeros((), requires_grad=True)  # detach() would drop a tangent
