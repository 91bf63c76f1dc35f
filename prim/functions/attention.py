"""attention and its gradients."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.data_type import arithmetic_type, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import Dims
from prim.desc.ops.attention.descriptors import AttentionBackward, AttentionForward, check_dims
from prim.desc.ops.attention.modifiers import MODIFIERS, Modifier, trace_on_arrays
from prim.desc.ops.attention.options import SCALARS, Window
from prim.desc.ops.rowwise.indexing import IndexGraph
from prim.functions.arguments import as_floats, as_reals
from prim.functions.calls import call
from prim.functions.signature import PER_ROW, Arguments, Input, Result, Signature


def _as_lengths(name: str, value: Any) -> np.ndarray:
    lengths = as_reals(name, value)
    if lengths.dtype.kind not in "iu" and lengths.size:
        raise InvalidArguments(f"{name}: expected integers, got {lengths.dtype}")
    return lengths if lengths.dtype in (np.int32, np.int64) else lengths.astype(np.int64)


def _prepare(arguments: Arguments) -> None:
    check_dims(*(arguments[name].shape for name in ("query", "key", "value")))


def _prepare_backward(arguments: Arguments) -> None:
    _prepare(arguments)
    for name in ("mask", "sinks"):
        flag = f"return_diff_{name}"
        if checks.flag(flag, arguments[flag]) and name not in arguments:
            raise InvalidArguments(f"{flag}: expected the argument {name}, got None")


def _result_shape(shape: Dims, arguments: Arguments) -> Dims:
    return shape[:-1] + arguments["value"].shape[-1:]


_REQUIRED = Input(in_place=False)
_OPTIONAL = _REQUIRED._replace(optional=True)
_INPUTS = dict.fromkeys(("query", "key", "value"), _REQUIRED) | {
    "mask": _OPTIONAL._replace(convert=as_reals),
    "key_lengths": _OPTIONAL._replace(convert=_as_lengths),
    "sinks": _OPTIONAL,
    "query_starts": _OPTIONAL._replace(convert=_as_lengths),
    "key_starts": _OPTIONAL._replace(convert=_as_lengths),
}
ATTENTION = Signature(
    AttentionForward,
    inputs=_INPUTS,
    results={
        "out": Result("dst", _result_shape),
        "logsumexp": PER_ROW._replace(
            shape=lambda shape, _: shape[:-1], only_if="return_logsumexp"
        ),
    },
    options=("return_logsumexp",),
    scalars=SCALARS,
    prepare=_prepare,
)
ATTENTION_BACKWARD = Signature(
    AttentionBackward,
    inputs=_INPUTS | dict.fromkeys(("dst", "logsumexp", "diff_dst"), _REQUIRED),
    results={
        **{f"diff_{name}": Result(like=name) for name in ("query", "key", "value")},
        "diff_mask": Result(like="mask", only_if="return_diff_mask"),
        "diff_sinks": Result(like="sinks", only_if="return_diff_sinks"),
    },
    options=("return_diff_mask", "return_diff_sinks"),
    scalars=SCALARS,
    prepare=_prepare_backward,
)


def attention(
    query: Any,
    key: Any,
    value: Any,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    window: Window | None = None,
    query_offset: int | None = None,
    key_lengths: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: int | None = None,
    query_starts: Any = None,
    key_starts: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    return_logsumexp: bool = False,
    out: Any = None,
) -> Any:
    """softmax(scale * query @ key.T + mask) @ value for each head, without making the scores.

    `query` is [..., H, L, D], `key` [..., G, S, D] and `value` [..., G, S, Dv], where G divides H.
    The result is [..., H, L, Dv]: a new array of the query's type and order, or else `out`.

    `scale` defaults to 1 / sqrt(D). `softcap` squashes a score to softcap * tanh(score / softcap).
    `mask` broadcasts to [..., H, L, S]: a float one is then added, and a bool one keeps its True
    entries. `sinks` has one logit for each head, which joins only the denominator.

    `key_lengths` says how many keys, n, each sequence has. Query i stands at p = i + n - L, or at
    i + `query_offset`. `causal` keeps the keys j <= p, and `window=(left, right)` those from
    p - left to p + right, with None for an open side. A row with no key left gives 0.

    With `query_starts`, sequences lie end to end in [H, T, D] and [G, U, D]. Sequence n has the
    queries from query_starts[n] up to query_starts[n + 1], and its keys likewise by `key_starts`,
    which defaults to the same.

    `score_mod(score, batch, head, i, j)` gives a new score, before the mask is added, and
    `mask_mod(batch, head, i, j)` tells whether a key is visible. Both are NumPy code for one score
    of rank-4 tensors, and may index arrays from outside themselves.

    `dropout` is the chance that a probability is dropped, and needs an integer `seed`. With
    `return_logsumexp`, the result comes in a tuple with each row's logsumexp. Bad arguments raise
    InvalidArguments before anything is written.
    """
    if type(key_lengths) is int:
        key_lengths = np.array(key_lengths)
    if score_mod is None and mask_mod is None:
        return call(ATTENTION, locals())
    return _call_with_functions(ATTENTION, locals())


def attention_backward(
    query: Any,
    key: Any,
    value: Any,
    dst: Any,
    logsumexp: Any,
    diff_dst: Any,
    *,
    scale: float | None = None,
    mask: Any = None,
    causal: bool = False,
    window: Window | None = None,
    query_offset: int | None = None,
    key_lengths: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: int | None = None,
    query_starts: Any = None,
    key_starts: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    return_diff_mask: bool = False,
    return_diff_sinks: bool = False,
    return_diff_of: Sequence[np.ndarray] = (),
) -> tuple[np.ndarray, ...]:
    """(diff_query, diff_key, diff_value), from `attention`'s two results and dst's gradient.

    `query`, `key`, `value`, `scale`, `mask`, `causal`, `window`, `query_offset`, `key_lengths`,
    `softcap`, `sinks`, `dropout`, `seed`, `query_starts`, `key_starts`, `score_mod` and `mask_mod`
    are the forward pass's, and `dst` and `logsumexp` its results. `diff_dst` is like dst. Each
    gradient has its tensor's shape, type and order.

    `return_diff_mask` adds a float mask's gradient to the tuple, and then `return_diff_sinks` that
    of the sinks. Last come those of the arrays in `return_diff_of`, which `score_mod` indexes, in
    f32 (f64 for f64 data). Bad arguments raise InvalidArguments.
    """
    if score_mod is None and mask_mod is None and not len(return_diff_of):
        return call(ATTENTION_BACKWARD, locals())
    return _call_with_functions(ATTENTION_BACKWARD, locals())


def _call_with_functions(signature: Signature, given: Arguments) -> Any:
    real = arithmetic_type(data_type_of(as_floats("query", given["query"]).dtype))
    modifiers = {
        name: trace_on_arrays(name, given[name], real.numpy)
        for name in MODIFIERS
        if given[name] is not None
    }
    read = modifiers["score_mod"].tables if "score_mod" in modifiers else ()
    wanted = checks.sequence("return_diff_of", given.get("return_diff_of", ()), "arrays")
    diff_tables = tuple([_place_among(read, array) for array in wanted])
    return call(*with_functions(signature, given, modifiers, diff_tables))


def _place_among(tables: Sequence[np.ndarray], array: Any) -> int:
    for place, table in enumerate(tables):
        if isinstance(array, np.ndarray) and IndexGraph.identity_of(
            array
        ) == IndexGraph.identity_of(table):
            return place
    raise InvalidArguments("return_diff_of: expected arrays that score_mod itself indexes")


def with_functions(
    signature: Signature,
    arguments: Arguments,
    modifiers: Mapping[str, Modifier],
    diff_tables: tuple[int, ...] = (),
) -> tuple[Signature, Arguments]:
    """A pass's call with traced functions, in the order of MODIFIERS. Tables become inputs."""
    tables = [table for each in modifiers.values() for table in each.tables]
    arguments = arguments | {f"tables[{place}]": table for place, table in enumerate(tables)}
    bare = tuple([(name, each.bare()) for name, each in modifiers.items()])
    real = arithmetic_type(data_type_of(arguments["query"].dtype)) if diff_tables else None
    # A bad index shows only midway, which matters if the result is the caller's own array.
    protects_out = bool(tables) and arguments.get("out") is not None
    return _signature_with(signature, bare, diff_tables, real, protects_out), arguments


@functools.lru_cache(256)
def _signature_with(
    signature: Signature,
    modifiers: tuple[tuple[str, Modifier], ...],
    diff_tables: tuple[int, ...],
    real: Any,
    protects_out: bool,
) -> Signature:
    names = [f"tables[{place}]" for place in range(sum(each.table_count for _, each in modifiers))]
    gradient = Result(data_type=lambda _: real, per_row=True)  # which makes it row-major
    gradients = {
        f"diff_tables[{output}]": gradient._replace(like=names[place])
        for output, place in enumerate(diff_tables)
    }
    fields: Arguments = dict(modifiers) | ({"diff_tables": diff_tables} if diff_tables else {})
    return attrs.evolve(
        signature,
        inputs={**signature.inputs, **dict.fromkeys(names, _REQUIRED._replace(convert=as_reals))},
        results={**signature.results, **gradients},
        fields=fields,
        may_fail_midway=protects_out,
    )
