"""sample and filter_logits."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.desc.ops.row_options import UNIFORMS, RowOption
from prim.desc.ops.sampling import FILTER_OPTIONS, SAMPLE_OPTIONS, FilterLogits, Sample
from prim.functions.arguments import as_floats, as_reals, is_per_row, per_row
from prim.functions.calls import call
from prim.functions.signature import PER_ROW, Fields, Input, Result, Signature, Tensors

_LARGEST_COUNT = 2**53
_OFF = {option.name: option.off for option in FILTER_OPTIONS}
_INPUTS = {
    "src": Input("logits"),
    "mask": Input("mask", as_reals, in_place=False, optional=True),
    **{name: Input(name, as_reals, per_row=True, optional=True) for name in _OFF},
}
_NUMBERS = dict.fromkeys(_OFF, lambda value: (float(min(value, _LARGEST_COUNT)),))
_FILTER_LOGITS = Signature(FilterLogits, _INPUTS, {"dst": Result()}, numbers=_NUMBERS)
_SAMPLE = Signature(
    Sample,
    inputs=_INPUTS | {"uniforms": Input("uniforms", per_row=True)},
    results={
        "tokens": PER_ROW._replace(data_type=lambda _: DataType.s64),
        "log_probs": PER_ROW._replace(only_if="return_log_probs"),
    },
    options={"return_log_probs": functools.partial(checks.flag, "return_log_probs")},
    numbers=_NUMBERS,
)


def sample(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    mask: Any = None,
    rng: Any = None,
    uniforms: Any = None,
    return_log_probs: bool = False,
) -> Any:
    """Draw one token from each row of what `filter_logits` keeps: int64, in the rows' dims.

    A row's token is the first index at which the running sum of its kept probabilities exceeds a
    number in [0, 1): its entry in `uniforms`, or else one from `np.random.default_rng(rng)`. A
    temperature of 0 takes the first maximum. With `return_log_probs` the result is
    `(tokens, log_probs)`, under the filtered distribution. A row with NaN, +inf or nothing left
    raises InvalidArguments, which names it.

    `logits`, `temperature`, `top_k`, `top_p`, `min_p` and `mask` are as in `filter_logits`.
    """
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    tensors = {"src": as_floats("logits", logits), "mask": mask}
    fields = _sort_options(SAMPLE_OPTIONS, given, tensors) | {"return_log_probs": return_log_probs}
    row_dims = tensors["src"].shape[:-1]
    if uniforms is None:
        tensors["uniforms"] = _generator(rng).random(row_dims)
    elif rng is not None:
        raise InvalidArguments("rng, uniforms: expected at most one of them, got both")
    else:
        tensors["uniforms"] = np.asarray(per_row(UNIFORMS, uniforms, row_dims), order="C")
    results = call(_SAMPLE, tensors, fields)
    return (results["tokens"], results["log_probs"]) if return_log_probs else results["tokens"]


def filter_logits(
    logits: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    min_p: Any = 0.0,
    mask: Any = None,
    out: Any = None,
) -> np.ndarray:
    """z = logits / temperature + mask along the last axis, with -inf where a filter drops it.

    The filters apply in this order, and each keeps the ties of its last entry. `top_k` keeps the k
    largest (0: all). `top_p` keeps the fewest that hold this share of what is left (1: all).
    `min_p` keeps those at least this share as probable as the maximum. Each of the four options is
    a number, or an array with the rows' dims. `mask` is softmax's. None turns an option off, and
    so does a `top_k` of -1. A row with NaN, +inf or nothing left becomes NaN.
    An option out of range raises InvalidArguments, which names it and its row.
    """
    given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    tensors = {"src": as_floats("logits", logits), "mask": mask, "dst": out}
    return call(_FILTER_LOGITS, tensors, _sort_options(FILTER_OPTIONS, given, tensors))["dst"]


def _sort_options(options: Sequence[RowOption], given: Fields, tensors: Tensors) -> Fields:
    """The options that are one number. Those with a value for each row are added to `tensors`."""
    numbers = _OFF.copy()
    for option in options:
        value = given[option.name]
        if is_per_row(value):
            tensors[option.name] = per_row(option, value, tensors["src"].shape[:-1])
        else:
            numbers[option.name] = option.checked(value)
    return numbers


def _generator(rng: Any) -> Any:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise InvalidArguments(f"rng: expected a seed or a NumPy generator, got {rng!r}") from error
