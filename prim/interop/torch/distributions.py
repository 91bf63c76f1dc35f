"""logsumexp, entropy and the divergences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import without_axes, without_axis
from prim.desc.ops.labels import class_axis
from prim.desc.ops.softmax import checked_temperature
from prim.functions import plans
from prim.functions.arguments import floats
from prim.functions.axes import axes_of
from prim.functions.distributions import DivergenceCall, EntropyCall, LogitPair
from prim.functions.logsumexp import LogSumExpCall, reduce_rows, write_gradient
from prim.functions.plans import Ran
from prim.interop.torch import bridge
from prim.interop.torch.recomputed import differentiable, tensors_among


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
    return _logsumexp(input, dims, checks.flag("keepdim", keepdim))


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


def _new_logsumexp(input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    if keepdim:
        return _new_result(input, _kept_shape(input, dims))
    return _new_result(input, without_axes(tuple(input.shape), dims))


def _kept_shape(input: Tensor, dims: list[int]) -> list[int]:
    return [1 if dim in dims else n for dim, n in enumerate(input.shape)]


def _logsumexp_value(input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    result = _new_logsumexp(input, dims, keepdim)

    def run() -> Ran | None:
        inputs = [_view("input", input)]
        out = bridge.array("out", result)
        return reduce_rows(LogSumExpCall(), inputs, _axis(dims), keepdim, out=out).ran

    launch = bridge.Launch((_logsumexp_value, *dims), [input], _axis(dims))
    if not launch.run_as_before((1.0,), result):
        launch.vet_and_run(run)
    return result


def _logsumexp_gradient(grad: Tensor, input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    grad = grad.contiguous().view(_kept_shape(input, dims))
    gradient = bridge.new_output(input, input.dtype)

    def run() -> Ran | None:
        out = bridge.array("out", gradient)
        return write_gradient(_view("input", input), _view("grad", grad), _axis(dims), out)

    launch = bridge.Launch((_logsumexp_gradient, *dims), [input, grad], _axis(dims))
    if not launch.run_as_before((1.0,), gradient):
        launch.vet_and_run(run)
    return gradient


def _axis(dims: list[int]) -> Any:
    """One axis alone needs no folding."""
    return dims[0] if len(dims) == 1 else dims


def _new_rows(input: Tensor, dim: int, *_others: Any) -> Tensor:
    return _new_result(input, without_axis(tuple(input.shape), dim))


def _run_entropy(inputs: list[Tensor], outputs: list[Tensor], dim: int, temperature: float) -> None:
    def run() -> Ran | None:
        arrays = [*map(_view, ("input", "grad"), inputs)]
        arrays += [bridge.array("out", tensor) for tensor in outputs]
        return plans.run(EntropyCall(dim), tuple(arrays), (temperature,))

    launch = bridge.Launch((EntropyCall, dim), inputs)
    if not launch.run_as_before((temperature,), *outputs):
        launch.vet_and_run(run)


def _entropy_value(input: Tensor, dim: int, temperature: float) -> Tensor:
    result = _new_rows(input, dim)
    _run_entropy([input], [result], dim, temperature)
    return result


def _entropy_gradient(grad: Tensor, input: Tensor, dim: int, temperature: float) -> Tensor:
    gradient = bridge.new_output(input, input.dtype)
    _run_entropy([input, grad.contiguous()], [_new_rows(input, dim), gradient], dim, temperature)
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
    return _new_loss(logits, dim, reduction)


def _new_loss(logits: Tensor, dim: int, reduction: str) -> Tensor:
    return _new_rows(logits, dim) if reduction == "none" else _new_result(logits, ())


def _pair(call: DivergenceCall, inputs: Sequence[Tensor | None]) -> LogitPair:
    return LogitPair(call, *map(bridge.array, ("logits", "target_logits", "row_mask"), inputs))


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
    call = DivergenceCall(kind, beta, dim, reduction)
    inputs = logits, target, row_mask
    loss = _new_loss(logits, dim, reduction)

    def run() -> Ran | None:
        return _pair(call, inputs).run(temperature, bridge.array("out", loss))

    launch = bridge.Launch((_divergence_value, call), tensors_among(inputs))
    if not launch.run_as_before((temperature,), loss):
        launch.vet_and_run(run)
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
    call = DivergenceCall(kind, beta, dim, reduction)
    inputs = logits, target, row_mask
    grad = grad.contiguous()
    gradient = bridge.new_output(logits, logits.dtype)
    loss = _new_loss(logits, dim, reduction)  # the kernel gives it too

    def run() -> Ran | None:
        pair = _pair(call, inputs)
        outputs = bridge.array("loss", loss), bridge.array("gradient", gradient)
        return pair.run(temperature, *outputs, _view("grad", grad))

    launch = bridge.Launch((_divergence_gradient, call), [*tensors_among(inputs), grad])
    if not launch.run_as_before((temperature,), loss, gradient):
        launch.vet_and_run(run)
    return gradient


_logsumexp = differentiable("logsumexp", _logsumexp_value, _logsumexp_gradient, _new_logsumexp)
_entropy = differentiable("entropy", _entropy_value, _entropy_gradient, _new_rows)
_divergence = differentiable("divergence", _divergence_value, _divergence_gradient, _new_divergence)
