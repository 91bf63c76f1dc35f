"""logsumexp, entropy and the divergences."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.divergence import checked_beta
from prim.desc.ops.labels import checked_reduction, class_axis
from prim.desc.ops.softmax import checked_temperature
from prim.functions.axes import axes_of
from prim.functions.distributions import (
    DIVERGENCE,
    DIVERGENCE_WITH_GRADIENT,
    ENTROPY,
    ENTROPY_WITH_GRADIENT,
    checked_kind,
)
from prim.functions.logsumexp import LOGSUMEXP, LOGSUMEXP_GRADIENT
from prim.interop.torch.bridge import Run, check_tensor
from prim.interop.torch.operator import Operator


def logsumexp(input: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """As torch.logsumexp, but f32 for 16-bit input. A row of only -inf has the gradient 0.

    Bad arguments raise InvalidArguments.
    """
    check_tensor("input", input, floating=False)
    if not input.is_floating_point():
        input = input.to(torch.get_default_dtype())
    dims = sorted(axes_of(dim, input.dim()))
    if input.dim() and not dims:
        raise InvalidArguments(f"dim: expected at least one, got {dim!r}")
    return _logsumexp(input=input, dims=dims, keepdim=checks.flag("keepdim", keepdim))


@Operator
def _logsumexp(run: Run, input: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    result = run(
        LOGSUMEXP, {"x": input, "axis": _axis(dims), "temperature": 1.0, "return_sign": False}
    )
    return result if keepdim else result.squeeze_(dims)


@_logsumexp.backward
def _logsumexp_backward(run: Run, grad: Tensor, **arguments: Any) -> Tensor:
    input = arguments["input"]
    dims = arguments["dims"]
    grad = grad.contiguous().view([1 if dim in dims else n for dim, n in enumerate(input.shape)])
    softmax = {"x": input, "axis": _axis(dims), "masked_rows": "zero", "temperature": 1.0}
    return run(LOGSUMEXP_GRADIENT, softmax | {"grad": grad})


def _axis(dims: list[int]) -> Any:
    """One axis alone needs no folding."""
    return dims[0] if len(dims) == 1 else tuple(dims)


def entropy(input: Tensor, dim: int = -1, *, temperature: float = 1.0) -> Tensor:
    """`prim.entropy` along `dim`, with autograd. Bad arguments raise InvalidArguments."""
    check_tensor("input", input)
    dim = checks.axis(dim, input.dim(), "dim")
    return _entropy(input=input, dim=dim, temperature=checked_temperature(temperature))


@Operator
def _entropy(run: Run, input: Tensor, dim: int, temperature: float) -> Tensor:
    return run(ENTROPY, {"logits": input, "axis": dim, "temperature": temperature})


@_entropy.backward
def _entropy_backward(run: Run, grad: Tensor, **arguments: Any) -> Tensor:
    arguments.update(logits=arguments["input"], axis=arguments["dim"], grad=grad.contiguous())
    _, gradient = run(ENTROPY_WITH_GRADIENT, arguments)
    return gradient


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
    check_tensor("logits", logits)
    check_tensor("target_logits", target_logits)
    if row_mask is not None:
        check_tensor("row_mask", row_mask, floating=False)
    return _divergence(
        logits=logits,
        target=target_logits.detach(),
        row_mask=row_mask,
        kind=checked_kind(kind),
        beta=checked_beta(beta),
        dim=class_axis(axis, logits.dim()),
        reduction=checked_reduction(reduction),
        temperature=checked_temperature(temperature),
    )


@Operator
def _divergence(
    run: Run,
    logits: Tensor,
    target: Tensor,
    row_mask: Tensor | None,
    kind: str,
    beta: float,
    dim: int,
    reduction: str,
    temperature: float,
) -> Tensor:
    return run(DIVERGENCE, locals() | {"target_logits": target, "axis": dim})


@_divergence.backward
def _divergence_backward(run: Run, grad: Tensor, **arguments: Any) -> Tensor:
    arguments.update(target_logits=arguments["target"], axis=arguments["dim"])
    _, gradient = run(DIVERGENCE_WITH_GRADIENT, arguments | {"grad": grad.contiguous()})
    return gradient
