"""attention and its gradients."""

from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.strides import Dims
from prim.desc.ops.attention.descriptors import AttentionBackward, AttentionForward, check_dims
from prim.desc.ops.attention.options import SCALARS, Window
from prim.functions.arguments import as_reals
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

    `dropout` is the chance that a probability is dropped, and needs an integer `seed`. With
    `return_logsumexp`, the result comes in a tuple with each row's logsumexp. Bad arguments raise
    InvalidArguments before anything is written.
    """
    if type(key_lengths) is int:
        key_lengths = np.array(key_lengths)
    return call(ATTENTION, locals())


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
    return_diff_mask: bool = False,
    return_diff_sinks: bool = False,
) -> tuple[np.ndarray, ...]:
    """(diff_query, diff_key, diff_value), from `attention`'s two results and dst's gradient.

    `query`, `key`, `value`, `scale`, `mask`, `causal`, `window`, `query_offset`, `key_lengths`,
    `softcap`, `sinks`, `dropout`, `seed`, `query_starts` and `key_starts` are the forward pass's,
    and `dst` and `logsumexp` its results. `diff_dst` is like dst. Each gradient has its tensor's
    shape, type and order.

    `return_diff_mask` adds a float mask's gradient to the tuple, and then `return_diff_sinks` that
    of the sinks. Bad arguments raise InvalidArguments.
    """
    return call(ATTENTION_BACKWARD, locals())
