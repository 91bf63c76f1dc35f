"""Attention's custom ops: both passes, for a dense batch and for a ragged one."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from prim.desc import checks
from prim.desc.ops.attention import options
from prim.desc.ops.labels import checked_softcap
from prim.functions.attention import ATTENTION, ATTENTION_BACKWARD
from prim.functions.signature import Signature
from prim.interop.torch import attention_formula, bridge, derived, seeds
from prim.interop.torch.batching import Batch
from prim.interop.torch.bridge import Run
from prim.interop.torch.operator import Arguments, operator

_LONGEST_SIDE = 2**62
_OPTIONS = (
    "Tensor? key_lengths, Tensor? sinks, Tensor? seed, bool causal, SymInt? left, SymInt? right, "
    "SymInt? query_offset, float? scale, float? softcap, float? dropout"
)
_OF_FORWARD_PASS = "Tensor dst, Tensor logsumexp, Tensor diff_dst"


class Starts(NamedTuple):
    """Where the sequences of a ragged batch begin, and then where the last one ends."""

    query: Tensor
    key: Tensor


def attend(arguments: Arguments, *, needs_logsumexp: bool = False) -> tuple[Tensor, Any]:
    """The result of a call that `arguments_of` has described, and its logsumexp if needed."""
    op = _attention if arguments["query_starts"] is None else _ragged_attention
    arguments["return_logsumexp"] = needs_logsumexp
    result, logsumexp = op(arguments.copy() if needs_logsumexp else arguments)
    if needs_logsumexp and logsumexp is None:  # the op's formula ran, which gives only the result
        logsumexp = derived.evaluate(attention_formula.logsumexp, arguments).detach()
    return result * 0 if arguments["drops_all"] else result, logsumexp


def ragged_gradients(
    arguments: Arguments, dst: Tensor, logsumexp: Tensor, grad: Tensor
) -> Arguments:
    """Those of query, key and value, for a caller that has recorded the forward pass itself."""
    return _gradients(arguments | {"dst": dst, "logsumexp": logsumexp}, (), grad)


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
    """Checks the options, which are `prim.attention`'s, and draws the dropout's seed."""
    drops_all = checks.real("dropout_p", dropout_p) == 1
    dropout = 0.0 if drops_all else options.checked_dropout(dropout_p)
    left, right = options.checked_window(window) or (None, None)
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
        "seed_tensor": seeds.new_seed(query.device) if dropout else None,
        "causal": causal,
        "left": left and min(left, _LONGEST_SIDE),
        "right": right and min(right, _LONGEST_SIDE),
        "query_offset": options.checked_query_offset(query_offset),
        "scale": options.checked_scale(scale),
        "softcap": checked_softcap(softcap),
        "dropout": dropout or None,
        "drops_all": drops_all,
    }


def _vmap(batch: Batch, arguments: Arguments) -> Arguments | None:
    """Each sample has a seed, and may have sinks or their gradient, where a call has only one."""
    rank = batch.rank("query")
    if rank < 3 or "seed_tensor" in batch.tensors or "sinks" in batch.tensors:
        return None
    return batch.whole(arguments, {"mask": rank, "key_lengths": rank - 3})


@operator(
    f"Tensor query, Tensor key, Tensor value, Tensor? mask, {_OPTIONS}",
    returns="(Tensor, Tensor)",
    formula=attention_formula.attention,
    vmap=_vmap,
    if_recorded={"return_logsumexp": True},
    seed="seed_tensor",
)
def _attention(run: Run, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
    return _forward(run, arguments)


# An op of its own, since exported graphs rely on the place of each of the other's parameters.
@operator(
    f"Tensor query, Tensor key, Tensor value, Tensor query_starts, Tensor key_starts, {_OPTIONS}",
    returns="(Tensor, Tensor)",
    formula=attention_formula.attention,
    if_recorded={"return_logsumexp": True},
    **_attention.renames,
)
def _ragged_attention(run: Run, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
    return _forward(run, arguments)


def _forward(run: Run, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
    results = _run(run, ATTENTION, arguments)
    return results if arguments["return_logsumexp"] else (results, None)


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
    return list(_run(run, ATTENTION_BACKWARD, arguments))


@operator(
    f"{_OF_FORWARD_PASS}, bool of_sinks, {_ragged_attention.parameters}",
    returns="Tensor[]",
    formula=_backward_formula,
    of_sinks="return_diff_sinks",
    **_attention.renames,
)
def _ragged_attention_backward(run: Run, arguments: Arguments) -> list[Tensor]:
    arguments["return_diff_mask"] = False
    return list(_run(run, ATTENTION_BACKWARD, arguments))


def _run(run: Run, signature: Signature, arguments: Arguments) -> Any:
    if run is bridge.allocate:
        ATTENTION.prepare(arguments)  # it checks the shapes, which a real call does for itself
    else:
        window = arguments["left"], arguments["right"]
        arguments["window"] = None if window == (None, None) else window
        read_dropout(arguments)
    return run(signature, arguments, keeps_order=True)


def read_dropout(arguments: Arguments) -> None:
    """Turns the schema's seed and dropout into those of `prim.attention`."""
    seed = arguments["seed_tensor"]
    arguments["seed"] = None if seed is None else seed.item()
    arguments["dropout"] = arguments["dropout"] or 0.0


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
    return dict(zip(_with_gradients(saved), op(saved), strict=True))


def saved_results(_arguments: Arguments, dst: Tensor, logsumexp: Tensor) -> Arguments:
    return {"dst": dst, "logsumexp": logsumexp}


_attention.differentiate(_gradients, saved_results)
_ragged_attention.differentiate(_gradients, saved_results)
