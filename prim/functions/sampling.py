"""sample and filter_logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.desc.ops.row_options import UNIFORMS, RowOption
from prim.desc.ops.sampling import FILTER_OPTIONS, SAMPLE_OPTIONS, FilterLogits, Sample
from prim.functions.arguments import as_floats, as_reals, is_per_row, per_row
from prim.functions.calls import call
from prim.functions.signature import PER_ROW, Arguments, Input, Result, Signature

_LARGEST_COUNT = 2**53
_NAMES = [option.name for option in FILTER_OPTIONS]
_INPUTS = {
    "logits": Input("src"),
    "mask": Input(convert=as_reals, in_place=False, optional=True),
    **{f"row_{name}": Input(name, as_reals, per_row=True, optional=True) for name in _NAMES},
}
_SCALARS = dict.fromkeys(_NAMES, lambda value: (float(min(value, _LARGEST_COUNT)),))
_FILTER_LOGITS = Signature(FilterLogits, _INPUTS, {"out": Result("dst")}, scalars=_SCALARS)
_SAMPLE = Signature(
    Sample,
    inputs=_INPUTS | {"uniforms": Input(per_row=True)},
    results={
        "tokens": PER_ROW._replace(data_type=lambda _: DataType.s64),
        "log_probs": PER_ROW._replace(only_if="return_log_probs"),
    },
    options=("return_log_probs",),
    scalars=_SCALARS,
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
    arguments = _with_row_options(SAMPLE_OPTIONS, locals())
    row_dims = arguments["logits"].shape[:-1]
    if uniforms is None:
        arguments["uniforms"] = _generator(rng).random(row_dims)
    elif rng is not None:
        raise InvalidArguments("rng, uniforms: expected at most one of them, got both")
    else:
        arguments["uniforms"] = np.asarray(per_row(UNIFORMS, uniforms, row_dims), order="C")
    return call(_SAMPLE, arguments)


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
    return call(_FILTER_LOGITS, _with_row_options(FILTER_OPTIONS, locals()))


def _with_row_options(options: Sequence[RowOption], given: Arguments) -> Arguments:
    """An option with a value for each row becomes the tensor "row_<name>" instead."""
    logits = as_floats("logits", given["logits"])
    arguments = given | {"logits": logits}
    for option in options:
        value = given[option.name]
        if is_per_row(value):
            arguments[f"row_{option.name}"] = per_row(option, value, logits.shape[:-1])
            value = option.off
        arguments[option.name] = option.checked(value)
    return arguments


def _generator(rng: Any) -> Any:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise InvalidArguments(f"rng: expected a seed or a NumPy generator, got {rng!r}") from error
