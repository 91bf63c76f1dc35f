"""flex_attention: checks a call's arguments, and traces its functions."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.attention import options
from prim.desc.ops.attention.descriptors import check_dims
from prim.functions.signature import Arguments
from prim.interop.torch import derived, eager, seeds
from prim.interop.torch.attention import autocast, check_heads
from prim.interop.torch.bridge import check_tensor
from prim.interop.torch.flex import formula, operators, tracing
from prim.interop.torch.flex.block_mask import mask_function
from prim.interop.torch.formulas import arithmetic_type


class Attended(NamedTuple):
    result: Tensor
    logsumexp: Tensor
    max_scores: Tensor | None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """As torch.nn.attention.flex_attention.flex_attention, for CPU tensors, with a backward pass.

    It needs no torch.compile, and ignores `kernel_options`. Query, key, value and the float tensors
    that `score_mod` reads get their gradients, from the result and from the logsumexp. Bad
    arguments raise InvalidArguments.
    """
    if checks.flag("return_lse", return_lse) and return_aux is not None:
        raise InvalidArguments("return_lse, return_aux: expected only one of them")
    if not (return_aux is None or hasattr(return_aux, "max_scores")):
        raise InvalidArguments(f"return_aux: expected an AuxRequest, got {return_aux!r}")
    result, logsumexp, max_scores = attend(
        query,
        key,
        value,
        score_mod,
        block_mask=block_mask,
        scale=scale,
        enable_gqa=enable_gqa,
        finds_max_scores=return_aux is not None and return_aux.max_scores,
    )
    if return_aux is None:
        return (result, logsumexp) if return_lse else result
    from torch.nn.attention.flex_attention import AuxOutput  # PyTorch 2.7 has none

    return result, AuxOutput(logsumexp if return_aux.lse else None, max_scores)


def attend(*arguments: Any, **named: Any) -> Attended:
    """`_attend`, outside any compiled graph: the compiler cannot follow the tracer."""
    run = torch.compiler.disable(_attend) if torch.compiler.is_dynamo_compiling() else _attend
    return run(*arguments, **named)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None,
    *,
    block_mask: Any = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    enable_gqa: bool = False,
    finds_max_scores: bool = False,
) -> Attended:
    """`mask` and `dropout` are `prim.attention`'s."""
    _check_tensors(query, key, value, enable_gqa)
    query, key, value = autocast(query, key, value)
    mask_mod = None if block_mask is None else mask_function(block_mask, query, key)
    arguments = {
        "query": query,
        "key": key,
        "value": value,
        "mask": mask,
        "scale": options.checked_scale(scale),
        "dropout": options.checked_dropout(dropout) or None,
        "seed_tensor": seeds.new_seed(query.device) if dropout else None,
        **_traced(query, score_mod=score_mod, mask_mod=mask_mod),
    }
    max_scores = None
    if finds_max_scores:  # the kernels do not keep them
        max_scores = derived.evaluate(formula.scores, arguments).detach().amax(-1)
    result, logsumexp = operators.flex_attention.apply(arguments)
    return Attended(result, logsumexp, max_scores)


# A compiler that has given up on `attend` would still try each function that it calls.
with contextlib.suppress(AttributeError):
    eager.hide_from_compiler(_attend)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: Any) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.dim() != 4:
            raise InvalidArguments(
                f"{name}: expected [batch, heads, length, size], got dims {tuple(tensor.shape)}"
            )
    check_heads(query, key, enable_gqa)
    check_dims(tuple(query.shape), tuple(key.shape), tuple(value.shape))


def _traced(query: Tensor, **functions: Any) -> Arguments:
    """The op's "modifiers" and "tables"."""
    modifiers, tables = {}, []
    for name, function in functions.items():
        if function is None:
            continue
        traced = tracing.trace(name, function, arithmetic_type(query))
        modifiers[name] = traced.bare()
        for table in traced.tables:
            if table.device != query.device:
                raise InvalidArguments(
                    f"{name}: expected it to read tensors on {query.device}, got {table.device}"
                )
            if table.dtype == torch.int16:  # prim has no such type
                table = table.int()
            tables.append(table.detach() if name == "mask_mod" else table)
    return {"modifiers": modifiers, "tables": tables}
