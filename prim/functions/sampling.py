"""sample and filter_logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.row_options import UNIFORMS, RowOption
from prim.desc.ops.sampling import FILTER_OPTIONS, SAMPLE_OPTIONS, FilterLogits, Sample
from prim.functions import shortcuts
from prim.functions.arguments import Destination, floats, is_per_row, numbers, per_row, real_type
from prim.functions.plans import Numbers, run
from prim.functions.shortcuts import Vetted

_LARGEST_COUNT = 2**53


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
    wants_log_probs = checks.flag("return_log_probs", return_log_probs)
    filters = _Filters(SAMPLE_OPTIONS, logits, mask, (temperature, top_k, top_p, min_p))
    row_dims = filters.logits.shape[:-1]
    if uniforms is None:
        uniforms = _generator(rng).random(row_dims)
    elif rng is not None:
        raise InvalidArguments("rng, uniforms: expected at most one of them, got both")
    else:
        uniforms = np.asarray(per_row(UNIFORMS, uniforms, row_dims), order="C")
    inputs = (*filters.inputs, uniforms)
    call = _SampleCall(filters.names, wants_log_probs)

    def vet_and_run() -> Vetted:
        results = [np.empty(row_dims, np.int64)]
        if wants_log_probs:
            results.append(np.empty(row_dims, real_type(filters.logits)))
        return Vetted(results, run(call, (*inputs, *results), filters.numbers))

    results = shortcuts.run((_SampleCall, call), inputs, None, filters.numbers, None, vet_and_run)
    return tuple(results) if wants_log_probs else results[0]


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
    a number, or an array with the rows' dims. `mask` is softmax's. A row with NaN, +inf or nothing
    left becomes NaN. An option out of range raises InvalidArguments, which names it and its row.
    """
    filters = _Filters(FILTER_OPTIONS, logits, mask, (temperature, top_k, top_p, min_p))
    call = _FilterCall(filters.names)

    def vet_and_run() -> Vetted:
        logits, *others = filters.inputs
        destination = Destination(out, None, [logits], never_in_place=others)
        ran = run(call, (*filters.inputs, destination.array), filters.numbers)
        return Vetted([destination.finish()], ran)

    options = _FilterCall, call
    return shortcuts.run(options, filters.inputs, out, filters.numbers, None, vet_and_run)[0]


class _Filters:
    """The arguments that the two functions share, as a launch takes them."""

    def __init__(
        self, options: Sequence[RowOption], logits: Any, mask: Any, values: Sequence[Any]
    ) -> None:
        self.logits = floats("logits", logits)
        arrays = {"src": self.logits}
        if mask is not None:
            arrays["mask"] = numbers("mask", mask)
        given = []
        for option, value in zip(options, values, strict=True):
            if is_per_row(value):
                arrays[option.name] = per_row(option, value, self.logits.shape[:-1])
                given.append(0.0)
            elif option.is_count:
                given.append(float(min(option.checked(value), _LARGEST_COUNT)))
            else:
                given.append(option.checked(value))
        self.names = tuple(arrays)
        self.inputs = tuple(arrays.values())
        self.numbers = tuple(given)


def _fields(names: Sequence[str], mds: Sequence[MemoryDesc], given: Numbers) -> dict[str, Any]:
    pairs = zip(FILTER_OPTIONS, given, strict=True)
    fields = {option.name: int(number) if option.is_count else number for option, number in pairs}
    return fields | dict(zip(names, mds, strict=False))


class _SampleCall(NamedTuple):
    names: tuple[str, ...]
    """The fields that the first arrays stand for."""
    return_log_probs: bool

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> Sample:
        return Sample(**_fields(self.names, mds, numbers), return_log_probs=self.return_log_probs)


class _FilterCall(NamedTuple):
    names: tuple[str, ...]

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> FilterLogits:
        return FilterLogits(**_fields(self.names, mds, numbers), dst=mds[-1])


def _generator(rng: Any) -> Any:
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise InvalidArguments(f"rng: expected a seed or a NumPy generator, got {rng!r}") from error
