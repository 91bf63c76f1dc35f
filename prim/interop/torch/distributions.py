"""logsumexp, entropy and the divergences."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.divergence import checked_beta
from prim.desc.ops.labels import checked_reduction, class_axis
from prim.desc.ops.softmax import checked_temperature
from prim.functions.axes import Axes, axes_of
from prim.functions.distributions import (
    DIVERGENCE,
    DIVERGENCE_WITH_GRADIENT,
    ENTROPY,
    ENTROPY_WITH_GRADIENT,
    checked_kind,
)
from prim.functions.logsumexp import LOGSUMEXP, LOGSUMEXP_GRADIENT, kept_shape
from prim.interop.torch import batching, formulas
from prim.interop.torch.bridge import Run, check_tensor
from prim.interop.torch.operator import Arguments, operator


def logsumexp(
    input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, mask: Tensor | None = None
) -> Tensor:
    """As torch.logsumexp, but f32 for 16-bit input. A row of only -inf has the gradient 0.

    `mask` is `prim.logsumexp`'s, and a float one gets its gradient. Bad arguments raise
    InvalidArguments.
    """
    check_tensor("input", input, floating=False)
    if mask is not None:
        check_tensor("mask", mask, floating=False)
    if not input.is_floating_point():
        input = input.to(torch.get_default_dtype())
    dims = sorted(axes_of(dim, input.dim()))
    if input.dim() and not dims:
        raise InvalidArguments(f"dim: expected at least one, got {dim!r}")
    keepdim = checks.flag("keepdim", keepdim)
    return _logsumexp.apply({"x": input, "dims": dims, "keepdim": keepdim, "mask": mask})


def _vmap_dims(batch: batching.Batch, arguments: Arguments) -> Arguments | None:
    dims = [dim + 1 for dim in arguments["dims"]]
    return batch.whole(arguments | {"dims": dims}, {"mask": batch.rank("x")}) if dims else None


@operator(
    "Tensor input, SymInt[] dims, bool keepdim, Tensor? mask=None",
    formula=formulas.logsumexp,
    vmap=_vmap_dims,
    input="x",
)
def _logsumexp(run: Run, arguments: Arguments) -> Tensor:
    dims = arguments["dims"]
    arguments.update(axis=_axis(dims), temperature=1.0, return_sign=False)
    result = run(LOGSUMEXP, arguments)
    return result if arguments["keepdim"] else result.squeeze_(dims)


@operator(
    f"Tensor grad, {_logsumexp.parameters}",
    formula=_logsumexp.gradient_formula("x"),
    vmap=_vmap_dims,
    input="x",
)
def _logsumexp_backward(run: Run, arguments: Arguments) -> Tensor:
    arguments.update(axis=_axis(arguments["dims"]), masked_rows="zero", temperature=1.0)
    grad = arguments["grad"].reshape(kept_shape(arguments["x"].shape, arguments))
    return run(LOGSUMEXP_GRADIENT, arguments | {"grad": grad})


def _logsumexp_gradients(saved: Arguments, needed: Collection[str], grad: Tensor) -> Arguments:
    saved["grad"] = grad.contiguous()  # a broadcast one would need a kernel of its own
    if "mask" not in needed:
        return {"x": _logsumexp_backward.apply(saved)}
    x, mask = saved["x"], saved["mask"]
    of_sum = _logsumexp_backward.apply(saved | {"x": x.to(grad.dtype)})
    return {"x": of_sum.to(x.dtype), "mask": of_sum.sum_to_size(mask.shape).to(mask.dtype)}


_logsumexp.differentiate(_logsumexp_gradients)


def _axis(dims: list[int]) -> Any:
    """One axis alone needs no folding."""
    return dims[0] if len(dims) == 1 else Axes(dims)


def entropy(input: Tensor, dim: int = -1, *, temperature: float = 1.0) -> Tensor:
    """`prim.entropy` along `dim`, with autograd. Bad arguments raise InvalidArguments."""
    check_tensor("input", input)
    axis = checks.axis(dim, input.dim(), "dim")
    return _entropy.apply(
        {"logits": input, "axis": axis, "temperature": checked_temperature(temperature)}
    )


@operator(
    "Tensor input, SymInt dim, float temperature",
    formula=formulas.entropy,
    vmap=batching.along_axis("logits"),
    input="logits",
    dim="axis",
)
def _entropy(run: Run, arguments: Arguments) -> Tensor:
    return run(ENTROPY, arguments)


@_entropy.backward
def _entropy_backward(run: Run, arguments: Arguments) -> Tensor:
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
    arguments = {
        "logits": logits,
        "target_logits": target_logits.detach(),
        "row_mask": row_mask,
        "kind": checked_kind(kind),
        "beta": checked_beta(beta),
        "axis": class_axis(axis, logits.dim()),
        "reduction": checked_reduction(reduction),
        "temperature": checked_temperature(temperature),
    }
    return _divergence.apply(arguments)


@operator(
    "Tensor logits, Tensor target, Tensor? row_mask, str kind, float beta, SymInt dim, "
    "str reduction, float temperature",
    formula=formulas.divergence,
    target="target_logits",
    dim="axis",
)
def _divergence(run: Run, arguments: Arguments) -> Tensor:
    return run(DIVERGENCE, arguments)


@_divergence.backward
def _divergence_backward(run: Run, arguments: Arguments) -> Tensor:
    _, gradient = run(DIVERGENCE_WITH_GRADIENT, arguments)
    return gradient
