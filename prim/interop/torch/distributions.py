"""logsumexp, entropy and the divergences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import prim
from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.labels import class_axis
from prim.desc.softmax import checked_temperature
from prim.desc.strides import without_axis
from prim.functions import plans
from prim.functions.arguments import floats, real_type
from prim.functions.axes import axes_of
from prim.functions.distributions import DivergenceCall, EntropyCall, LogitPair
from prim.functions.logsumexp import write_gradient
from prim.interop.torch import bridge
from prim.interop.torch.recomputed import differentiable


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """As torch.logsumexp, but f32 for 16-bit input. A row of only -inf has the gradient 0.

    Bad arguments raise InvalidArguments.
    """
    bridge.check_tensor("input", input, floating=False)
    if not input.is_floating_point():
        input = input.to(torch.get_default_dtype())
    dims = sorted(axes_of(dim, input.dim()))
    if input.dim() and not dims:
        raise InvalidArguments(f"dim: expected at least one, got {dim!r}")
    kept = _logsumexp(input, dims)
    return kept if checks.flag("keepdim", keepdim) else kept.squeeze(dims)


def entropy(input: Tensor, dim: int = -1, *, temperature: float = 1.0) -> Tensor:
    """`prim.entropy` along `dim`, with autograd. Bad arguments raise InvalidArguments."""
    bridge.check_tensor("input", input)
    return _entropy(input, checks.axis(dim, input.dim(), "dim"), checked_temperature(temperature))


def divergence(
    logits: Tensor,
    target_logits: Tensor,
    *,
    kind: str = "kl",
    beta: float = 0.5,
    axis: int | None = None,
    temperature: float = 1.0,
    row_mask: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`prim.divergence`, with autograd for `logits`. The target gets no gradient.

    Bad arguments raise InvalidArguments.
    """
    bridge.check_tensor("logits", logits)
    bridge.check_tensor("target_logits", target_logits)
    if row_mask is not None:
        bridge.check_tensor("row_mask", row_mask, floating=False)
    dim = class_axis(axis, logits.dim())
    call = DivergenceCall.checked(kind, beta, dim, reduction)
    options = call.algorithm, call.beta, dim, call.reduction, checked_temperature(temperature)
    return _divergence(logits, target_logits.detach(), row_mask, *options)


def _view(name: str, tensor: Tensor) -> np.ndarray:
    return floats(name, bridge.array(name, tensor))


def _new_result(input: Tensor, shape: Sequence[int]) -> Tensor:
    return input.new_empty(shape, dtype=bridge.loss_type(input))


def _new_logsumexp(input: Tensor, dims: list[int]) -> Tensor:
    return _new_result(input, [1 if dim in dims else n for dim, n in enumerate(input.shape)])


def _logsumexp_value(input: Tensor, dims: list[int]) -> Tensor:
    result = _new_logsumexp(input, dims)
    with bridge.torch_threads():
        out = bridge.array("out", result)
        prim.logsumexp(_view("input", input), _axis(dims), keepdims=True, out=out)
    return result


def _logsumexp_gradient(grad: Tensor, input: Tensor, dims: list[int]) -> Tensor:
    gradient = bridge.new_output(input, input.dtype)
    with bridge.torch_threads():
        out = bridge.array("out", gradient)
        write_gradient(_view("input", input), _view("grad", grad), _axis(dims), out)
    return gradient


def _axis(dims: list[int]) -> Any:
    """One axis alone needs no folding."""
    return dims[0] if len(dims) == 1 else dims


def _new_rows(input: Tensor, dim: int, *_others: Any) -> Tensor:
    return _new_result(input, without_axis(tuple(input.shape), dim))


def _entropy_value(input: Tensor, dim: int, temperature: float) -> Tensor:
    result = _new_rows(input, dim)
    with bridge.torch_threads():
        arrays = _view("input", input), bridge.array("out", result)
        plans.run(EntropyCall(dim), arrays, (temperature,))
    return result


def _entropy_gradient(grad: Tensor, input: Tensor, dim: int, temperature: float) -> Tensor:
    gradient = bridge.new_output(input, input.dtype)
    logits = _view("input", input)
    unused = np.empty(grad.shape, real_type(logits))
    with bridge.torch_threads():
        arrays = logits, _view("grad", grad), unused, bridge.array("out", gradient)
        plans.run(EntropyCall(dim), arrays, (temperature,))
    return gradient


def _new_divergence(
    logits: Tensor,
    target: Tensor,
    row_mask: Tensor | None,
    kind: str,
    beta: float,
    dim: int,
    reduction: str,
    temperature: float,
) -> Tensor:
    return _new_rows(logits, dim) if reduction == "none" else _new_result(logits, ())


def _pair(call: DivergenceCall, *tensors: Tensor | None) -> LogitPair:
    return LogitPair(call, *map(bridge.array, ("logits", "target_logits", "row_mask"), tensors))


def _divergence_value(
    logits: Tensor,
    target: Tensor,
    row_mask: Tensor | None,
    kind: str,
    beta: float,
    dim: int,
    reduction: str,
    temperature: float,
) -> Tensor:
    pair = _pair(DivergenceCall(kind, beta, dim, reduction), logits, target, row_mask)
    loss = _new_result(logits, pair.result_shape)
    with bridge.torch_threads():
        pair.run(temperature, bridge.array("out", loss))
    return loss


def _divergence_gradient(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    row_mask: Tensor | None,
    kind: str,
    beta: float,
    dim: int,
    reduction: str,
    temperature: float,
) -> Tensor:
    pair = _pair(DivergenceCall(kind, beta, dim, reduction), logits, target, row_mask)
    gradient = bridge.new_output(logits, logits.dtype)
    with bridge.torch_threads():
        pair.run(temperature, pair.new_result(), bridge.array("out", gradient), _view("grad", grad))
    return gradient


_logsumexp = differentiable("logsumexp", _logsumexp_value, _logsumexp_gradient, _new_logsumexp)
_entropy = differentiable("entropy", _entropy_value, _entropy_gradient, _new_rows)
_divergence = differentiable("divergence", _divergence_value, _divergence_gradient, _new_divergence)
