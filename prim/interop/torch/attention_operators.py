"""Attention's custom ops: both passes, for a dense batch and for a ragged one."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prim.desc import checks
from prim.desc.ops.attention import options
from prim.desc.ops.labels import checked_softcap
from prim.functions.attention import ATTENTION, ATTENTION_BACKWARD
from prim.functions.signature import Signature, tuple_getter
from prim.interop.torch import attention_formula, bridge, derived, eager, seeds
from prim.interop.torch.batching import Batch
from prim.interop.torch.bridge import Run
from prim.interop.torch.operator import Arguments, Operator, operator

_LONGEST_SIDE = 2**62
_OPTIONS = (
    "Tensor? key_lengths, Tensor? sinks, Tensor? seed, bool causal, SymInt? left, SymInt? right, "
    "SymInt? query_offset, float? scale, float? softcap, float? dropout"
)
_OF_FORWARD_PASS = "Tensor dst, Tensor logsumexp, Tensor diff_dst"
_tensors_of = tuple_getter(ATTENTION.inputs)


class Starts(NamedTuple):
    """Where the sequences of a ragged batch begin, and then where the last one ends."""

    query: Tensor
    key: Tensor


def attend(arguments: Arguments, needs_logsumexp: bool = False) -> tuple[Tensor, Any]:
    """The result of a call that `arguments_of` has described, and its logsumexp if needed."""
    arguments["return_logsumexp"] = needs_logsumexp
    if not (arguments["dropout"] or torch.compiler.is_compiling()):
        tensors = _tensors_of(arguments)
        if eager.is_eager(tensors) and not eager.is_recorded(tensors):
            # The op would only turn these into its schema's arguments, and back.
            results = bridge.run(ATTENTION, arguments, keeps_order=True)
            return results if needs_logsumexp else (results, None)
    for_op = _for_op(arguments)
    op = _attention if arguments["query_starts"] is None else _ragged_attention
    result, logsumexp = op.apply(for_op.copy() if needs_logsumexp else for_op)
    if needs_logsumexp and logsumexp is None:  # the op's formula ran, which gives only the result
        logsumexp = derived.evaluate(attention_formula.logsumexp, for_op).detach()
    return result * 0 if arguments["dropout"] == 1 else result, logsumexp


def ragged_gradients(
    arguments: Arguments, dst: Tensor, logsumexp: Tensor, grad: Tensor
) -> Arguments:
    """Those of query, key and value, for a caller that has recorded the forward pass itself."""
    return _gradients(_for_op(arguments) | {"dst": dst, "logsumexp": logsumexp}, (), grad)


def arguments_of(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = None,
    starts: Starts | None = None,
    key_lengths: Tensor | None = None,
    sinks: Tensor | None = None,
    causal: bool = False,
    window: options.Window | None = None,
    query_offset: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
) -> Arguments:
    """As `prim.attention` takes them. The options are checked when they are used."""
    return {
        "query": query,
        "key": key,
        "value": value,
        "mask": mask,
        # Each type of starts would compile a kernel of its own.
        "query_starts": None if starts is None else starts.query.long(),
        "key_starts": None if starts is None else starts.key.long(),
        "key_lengths": key_lengths,
        "sinks": sinks,
        "causal": causal,
        "window": window,
        "query_offset": query_offset,
        "scale": scale,
        "softcap": softcap,
        "dropout": checks.real("dropout_p", dropout_p),
        "seed": None,
    }


def _for_op(arguments: Arguments) -> Arguments:
    """With the options as the schemas have them. It draws the dropout's seed."""
    chance = arguments["dropout"]
    dropout = None if chance == 0 or chance == 1 else options.checked_dropout(chance)
    left, right = options.checked_window(arguments["window"]) or (None, None)
    return {
        **arguments,
        "left": left and min(left, _LONGEST_SIDE),
        "right": right and min(right, _LONGEST_SIDE),
        "query_offset": options.checked_query_offset(arguments["query_offset"]),
        "scale": options.checked_scale(arguments["scale"]),
        "softcap": checked_softcap(arguments["softcap"]),
        "dropout": dropout,
        "seed_tensor": seeds.new_seed(arguments["query"].device) if dropout else None,
    }


def _vmap(batch: Batch, arguments: Arguments) -> Arguments | None:
    """Each sample has a seed, and may have sinks or their gradient, where a call has only one."""
    rank = batch.rank("query")
    if rank < 3 or "seed_tensor" in batch.tensors or "sinks" in batch.tensors:
        return None
    return batch.whole(arguments, {"mask": rank, "key_lengths": rank - 3})


def _forward(run: Run, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
    results = run_attention(run, ATTENTION, arguments)
    return results if arguments["return_logsumexp"] else (results, None)


_forward_operator = functools.partial(
    Operator,
    _forward,
    returns="(Tensor, Tensor)",
    formula=attention_formula.attention,
    if_recorded={"return_logsumexp": True},
    seed="seed_tensor",
)
_attention = _forward_operator(
    f"Tensor query, Tensor key, Tensor value, Tensor? mask, {_OPTIONS}",
    name="attention",
    vmap=_vmap,
)
# An op of its own, since exported graphs rely on the place of each of the other's parameters.
_ragged_attention = _forward_operator(
    f"Tensor query, Tensor key, Tensor value, Tensor query_starts, Tensor key_starts, {_OPTIONS}",
    name="ragged_attention",
)


def _with_gradients(arguments: Arguments) -> list[str]:
    optional = [name for name in ("mask", "sinks") if arguments.get(f"return_diff_{name}")]
    return ["query", "key", "value", *optional]


def _backward_formula(arguments: Arguments) -> list[Tensor]:
    names, grads = _with_gradients(arguments), [arguments["diff_dst"]]
    return derived.gradients(attention_formula.attention, arguments, names, grads)


@operator(
    f"{_OF_FORWARD_PASS}, bool of_mask, bool of_sinks, {_attention.parameters}",
    returns="Tensor[]",
    formula=_backward_formula,
    vmap=_vmap,
    of_mask="return_diff_mask",
    of_sinks="return_diff_sinks",
    **_attention.renames,
)
def _attention_backward(run: Run, arguments: Arguments) -> list[Tensor]:
    return list(run_attention(run, ATTENTION_BACKWARD, arguments))


@operator(
    f"{_OF_FORWARD_PASS}, bool of_sinks, {_ragged_attention.parameters}",
    returns="Tensor[]",
    formula=_backward_formula,
    of_sinks="return_diff_sinks",
    **_attention.renames,
)
def _ragged_attention_backward(run: Run, arguments: Arguments) -> list[Tensor]:
    arguments["return_diff_mask"] = False
    return list(run_attention(run, ATTENTION_BACKWARD, arguments))


def run_attention(run: Run, signature: Signature, arguments: Arguments) -> Any:
    """It turns the schema's window, seed and dropout into those of `prim.attention`."""
    if run is bridge.allocate:
        ATTENTION.prepare(arguments)  # it checks the shapes, which a real call does for itself
    else:
        left, right, seed = arguments["left"], arguments["right"], arguments["seed_tensor"]
        arguments["window"] = None if left is right is None else (left, right)
        arguments["seed"] = None if seed is None else seed.item()
        arguments["dropout"] = arguments["dropout"] or 0.0
    return run(signature, arguments, keeps_order=True)


def start_backward(saved: Arguments, grad: Tensor) -> None:
    """Adds the result's gradient to what the forward pass saved."""
    if saved["seed_tensor"] is not None:
        seeds.make_draws_repeatable()
    # The gradient of a sum is broadcast, and would need a kernel of its own.
    saved["diff_dst"] = grad if grad.stride(-1) == 1 else grad.contiguous()


def _gradients(saved: Arguments, needed: Collection[str], grad: Tensor) -> Arguments:
    start_backward(saved, grad)
    saved.update(return_diff_mask="mask" in needed, return_diff_sinks="sinks" in needed)
    op = _attention_backward if saved.get("query_starts") is None else _ragged_attention_backward
    return dict(zip(_with_gradients(saved), op.apply(saved), strict=True))


def saved_results(_arguments: Arguments, dst: Tensor, logsumexp: Tensor) -> Arguments:
    return {"dst": dst, "logsumexp": logsumexp}


_attention.differentiate(_gradients, saved_results)
_ragged_attention.differentiate(_gradients, saved_results)
