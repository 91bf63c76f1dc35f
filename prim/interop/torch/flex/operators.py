"""The two ops that serve every score and mask function.

Their "tables" are the tensors that the score function reads, and then those of the mask function.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from prim.functions.attention import ATTENTION, ATTENTION_BACKWARD, with_functions
from prim.functions.signature import Arguments, Signature
from prim.interop.torch import derived
from prim.interop.torch.attention_operators import run_attention, saved_results, start_backward
from prim.interop.torch.bridge import Run
from prim.interop.torch.flex import formula, programs
from prim.interop.torch.operator import operator
from prim.interop.torch.places import Place

_FIXED_OPTIONS = {
    **dict.fromkeys(("left", "right", "query_offset", "softcap")),
    **dict.fromkeys(("causal", "return_diff_mask", "return_diff_sinks"), False),
    "return_logsumexp": True,
}


@operator(
    "Tensor query, Tensor key, Tensor value, Tensor[] tables, Tensor? mask, Tensor? seed, "
    "str programs, float? scale, float? dropout",
    returns="Tensor[]",
    formula=formula.attention,
    for_schema=programs.with_text,
    seed="seed_tensor",
)
def flex_attention(run: Run, arguments: Arguments) -> list[Tensor]:
    """The result and the logsumexp. The mask gets no gradient."""
    return list(_run(run, ATTENTION, arguments))


def _run(
    run: Run, signature: Signature, arguments: Arguments, diff_tables: tuple[int, ...] = ()
) -> Any:
    tables = {f"tables[{place}]": table for place, table in enumerate(arguments["tables"])}
    given = arguments | _FIXED_OPTIONS | tables
    modifiers = programs.modifiers_of(arguments)
    return run_attention(run, *with_functions(signature, given, modifiers, diff_tables))


def _with_gradients(arguments: Arguments) -> list[Place]:
    return ["query", "key", "value", *[("tables", place) for place in arguments["diff_tables"]]]


def _backward_formula(arguments: Arguments) -> list[Tensor]:
    grads = [arguments["diff_dst"], arguments["diff_logsumexp"]]
    return derived.gradients(formula.attention, arguments, _with_gradients(arguments), grads)


@operator(
    "Tensor dst, Tensor logsumexp, Tensor diff_dst, Tensor? diff_logsumexp, int[] diff_tables, "
    + flex_attention.parameters,
    returns="Tensor[]",
    formula=_backward_formula,
    for_schema=programs.with_text,
    **flex_attention.renames,
)
def _flex_attention_backward(run: Run, arguments: Arguments) -> list[Tensor]:
    places = tuple(arguments["diff_tables"])
    has_column = arguments["diff_logsumexp"] is not None
    given = _with_logsumexp_column(arguments) if has_column else arguments
    of_query, of_key, of_value, *of_tables = _run(run, ATTENTION_BACKWARD, given, places)
    if has_column:
        of_value = of_value[..., :-1].clone()
    types = [arguments["tables"][place].dtype for place in places]
    return [of_query, of_key, of_value, *map(Tensor.to, of_tables, types)]


def _with_logsumexp_column(arguments: Arguments) -> Arguments:
    """Brings the logsumexp's gradient g into the kernels, which take none.

    A score's gradient is p * (diff_dst . value - diff_dst . dst + g). One more column, which is 1
    in diff_dst, 0 in value and -g in dst, makes the second product supply the last term.
    """
    dst = arguments["dst"]
    column = -arguments["diff_logsumexp"].unsqueeze(-1).to(dst.dtype)
    return arguments | {
        "diff_dst": pad(arguments["diff_dst"], (0, 1), value=1.0),
        "value": pad(arguments["value"], (0, 1)),
        "dst": torch.cat([dst, column], -1),
    }


def _gradients(saved: Arguments, needed: Collection[Place], grads: list[Any]) -> dict[Any, Tensor]:
    grad, saved["diff_logsumexp"] = grads
    start_backward(saved, torch.zeros_like(saved["dst"]) if grad is None else grad)
    saved["diff_tables"] = [place[1] for place in needed if isinstance(place, tuple)]
    return dict(zip(_with_gradients(saved), _flex_attention_backward.apply(saved), strict=True))


flex_attention.differentiate(_gradients, saved_results)
