"""The softmaxes and losses in plain PyTorch, with the kernels' types and special values.

Where a formula hides a value, it replaces the input too. Otherwise a NaN or an infinity in it would
reach the derivatives.
"""

import math

import torch
from torch import Tensor

from prim.functions.signature import Arguments


def arithmetic_type(*tensors: Tensor | None) -> torch.dtype:
    is_double = any([each is not None and each.dtype == torch.float64 for each in tensors])
    return torch.float64 if is_double else torch.float32


def hidden_by(mask: Tensor, real: torch.dtype) -> Tensor:
    return mask.to(real) == -math.inf if mask.is_floating_point() else ~mask


def is_empty_row(z: Tensor, dims: list[int]) -> Tensor:
    """Whether a row has only -inf. The dims stay."""
    return (z != -math.inf).sum(dims, keepdim=True) == 0


def _dropped(like: Tensor, arguments: Arguments) -> Tensor | None:
    """The entries that a softmax's mask and `causal` drop."""
    mask = arguments["mask"]
    dropped = None if mask is None else hidden_by(mask, like.dtype)
    if not arguments["causal"]:
        return dropped
    rows, columns = like.shape[-2], like.shape[-1]
    last = torch.arange(rows, device=like.device).unsqueeze(1) + (columns - rows)
    later = torch.arange(columns, device=like.device) > last
    return later if dropped is None else dropped | later


def softmax(arguments: Arguments) -> Tensor:
    x, mask, dim = arguments["x"], arguments["mask"], arguments["axis"]
    is_log, dtype = arguments["is_log"], arguments["dtype"]
    real = torch.float64 if dtype == torch.float64 else arithmetic_type(x, mask)
    z = x.to(real) / arguments["temperature"]
    if mask is not None and mask.is_floating_point():
        z = z + mask.to(real)
    dropped = _dropped(z, arguments)
    if dropped is not None:
        z = z.masked_fill(dropped, -math.inf)
    normalise = torch.log_softmax if is_log else torch.softmax
    if arguments["masked_rows"] == "zero":
        is_empty = is_empty_row(z, [dim])
        y = normalise(z.masked_fill(is_empty, 0), dim)
        y = y.masked_fill(is_empty, -math.inf if is_log else 0)
    else:
        y = normalise(z, dim)
    if dropped is not None:
        y = torch.where(dropped, y.detach(), y)
    return y.to(dtype)


def softmax_backward(arguments: Arguments) -> Tensor:
    """It cannot be derived from `softmax`, whose input is not saved."""
    dst, grad, dim = arguments["dst"], arguments["diff_dst"], arguments["axis"]
    real = arithmetic_type(dst, grad)
    dst, grad = dst.to(real), grad.to(real)
    dropped = _dropped(dst, arguments)
    if dropped is not None:
        grad = grad.masked_fill(dropped, 0)
    if arguments["is_log"]:
        of_z = grad - dst.exp() * grad.sum(dim, keepdim=True)
    else:
        of_z = dst * (grad - (dst * grad).sum(dim, keepdim=True))
    if dropped is not None:
        of_z = of_z.masked_fill(dropped, 0)
    return (of_z / arguments["temperature"]).to(arguments["dtype"])


def logsumexp(arguments: Arguments) -> Tensor:
    x, mask, dims = arguments["x"], arguments["mask"], list(arguments["dims"])
    x = x.to(arithmetic_type(x))
    if mask is not None:
        x = x + mask.to(x.dtype) if mask.is_floating_point() else x
        x = x.masked_fill(hidden_by(mask, x.dtype), -math.inf)
    if not dims:
        return x.clone()
    is_empty = is_empty_row(x, dims)
    result = x.masked_fill(is_empty, 0).logsumexp(dims, keepdim=True)
    result = result.masked_fill(is_empty, -math.inf)
    return result if arguments["keepdim"] else result.sum(dims)


def _expectation(log_p: Tensor, values: Tensor, dim: int) -> Tensor:
    """A class of probability 0 adds 0, whatever its value."""
    return (log_p.exp() * values.masked_fill(log_p == -math.inf, 0)).sum(dim)


def entropy(arguments: Arguments) -> Tensor:
    logits, dim = arguments["logits"], arguments["axis"]
    log_p = (logits.to(arithmetic_type(logits)) / arguments["temperature"]).log_softmax(dim)
    return -_expectation(log_p, log_p, dim)


def _reduced(losses: Tensor, reduction: str, count: Tensor) -> Tensor:
    """A mean divides by `count`, and is 0 over nothing."""
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / count.masked_fill(count == 0, 1)


def divergence(arguments: Arguments) -> Tensor:
    logits, target = arguments["logits"], arguments["target_logits"]
    dim, beta, row_mask = arguments["axis"], arguments["beta"], arguments["row_mask"]
    real = arithmetic_type(logits, target)

    def log_probabilities(x: Tensor) -> Tensor:
        if row_mask is not None:
            x = x.masked_fill(~row_mask.unsqueeze(dim), 0)
        return (x.to(real) / arguments["temperature"]).log_softmax(dim)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return _expectation(log_a, log_a - log_b, dim)

    log_q, log_p = log_probabilities(logits), log_probabilities(target)
    if arguments["kind"] == "kl":
        losses = kl(log_p, log_q)
    elif arguments["kind"] == "reverse_kl":
        losses = kl(log_q, log_p)
    else:
        share = log_p.new_ones(()) * beta
        parts = torch.stack([log_p + share.log(), log_q + (1 - share).log()])
        log_m = parts.masked_fill(is_empty_row(parts, [0]), 0).logsumexp(0)
        losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    counted = torch.ones_like(losses) if row_mask is None else row_mask.to(real)
    loss = _reduced(losses * counted, arguments["reduction"], counted.sum())
    return loss.to(arithmetic_type(logits))


def cross_entropy(arguments: Arguments) -> Tensor:
    logits, labels, weight = arguments["logits"], arguments["labels"], arguments["weight"]
    real = arithmetic_type(logits, labels, weight)
    z = logits.to(real).movedim(arguments["axis"], -1)
    weight = z.new_ones(z.shape[-1]) if weight is None else weight.to(real)
    smoothing, reduction = arguments["label_smoothing"], arguments["reduction"]
    if labels.is_floating_point():
        z = _capped(z, arguments)
        targets = labels.to(real).movedim(arguments["axis"], -1)
        losses = _weighted_losses(z, (targets * (1 - smoothing) + smoothing / z.shape[-1]) * weight)
        counted = row_weights = torch.ones_like(losses)
    else:
        is_ignored = labels.long() == arguments["ignore_index"]
        z = _capped(z.masked_fill(is_ignored.unsqueeze(-1), 0), arguments)
        classes = labels.long().masked_fill(is_ignored, 0).unsqueeze(-1)
        counted = (~is_ignored).to(real)
        row_weights = weight.expand_as(z).gather(-1, classes).squeeze(-1) * counted
        losses = -z.log_softmax(-1).gather(-1, classes).squeeze(-1) * row_weights
        if _may_be_set(smoothing):
            uniform = _weighted_losses(z, weight * smoothing / z.shape[-1]) * counted
            losses = losses * (1 - smoothing) + uniform
    loss = _reduced(losses, reduction, row_weights.sum())
    if _may_be_set(arguments["z_loss"]):
        squares = z.logsumexp(-1).square() * counted
        loss = loss + arguments["z_loss"] * _reduced(squares, reduction, counted.sum())
    return loss.to(arithmetic_type(logits))


def _may_be_set(number: float | Tensor) -> bool:
    """A graph from the compiler has its numbers in tensors."""
    return isinstance(number, Tensor) or number != 0


def _capped(logits: Tensor, arguments: Arguments) -> Tensor:
    if (softcap := arguments["softcap"]) is not None:
        capped = torch.tanh(logits / softcap) * softcap
        logits = capped.masked_fill(logits == -math.inf, -math.inf)
    return logits / arguments["temperature"]


def _weighted_losses(z: Tensor, shares: Tensor) -> Tensor:
    log_p = z.log_softmax(-1)
    return -(shares * log_p.masked_fill((shares == 0) & (log_p == -math.inf), 0)).sum(-1)


def linear_cross_entropy(arguments: Arguments) -> Tensor:
    labels = arguments["target"]
    is_ignored = labels.long() == arguments["ignore_index"]
    rows = arguments["input"].masked_fill(is_ignored.unsqueeze(-1), 0)
    logits = torch.nn.functional.linear(rows, arguments["weight"], arguments["bias"])
    of_loss = {"logits": logits, "labels": labels, "weight": arguments["class_weight"], "axis": 1}
    return cross_entropy({**arguments, **of_loss})  # PyTorch 2.7 cannot trace `|`
