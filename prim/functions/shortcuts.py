"""Lets a call skip its vetting when one just like it ran on its arguments as they came.

That holds for C-contiguous NumPy arrays whose shapes differ at most in a row length that the plan
covers. The numbers are not a part of the likeness: native code refuses those out of its range.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.engine import cache
from prim.engine.runner import capacity
from prim.functions import engines
from prim.functions.plans import Numbers, Ran, SharedPlan

_ndarray: Any = np.ndarray  # calling it is np.empty without the dispatch
_may_share_memory = np.may_share_memory


class Vetted(NamedTuple):
    """What a call gives when it has gone the long way."""

    results: Sequence[Any]
    ran: Ran | None


class _Result(NamedTuple):
    shape: tuple[int, ...] | None
    """None for that of the first input."""
    dtype: np.dtype


class _Shortcut(NamedTuple):
    plan: SharedPlan
    results: tuple[_Result, ...]
    length: int
    """The length of the plan's rows, if the shortcut is for exact shapes."""


def run(
    options: Hashable,
    inputs: tuple[Any, ...],
    out: Any,
    numbers: Numbers,
    axis: Any,
    vet_and_run: Callable[[], Vetted],
) -> Sequence[Any]:
    """The call's results.

    `options` holds every other argument that the vetting looks at, as values that are equal only
    if they mean the same. `out` is for the last result, or None. `axis` is None if the op has
    none, or if its plan depends on the rows' exact length.
    """
    arrays = inputs if out is None else (*inputs, out)
    for array in arrays:
        if type(array) is not _ndarray or not array.flags.c_contiguous:
            return vet_and_run().results
    shape = inputs[0].shape
    length = shape[-1] if shape and (axis == -1 or axis == len(shape) - 1) else 0
    key = [options, out is None, engines.chosen(), capacity(length)]
    for array in arrays:
        own = array.shape
        spans = length > 0 and own[-1:] == shape[-1:]
        key += own[:-1] if spans else own, spans, array.dtype
    shortcut = cache.plans.get(found_by := tuple(key))
    if shortcut is not None and (out is None or _can_write(out, inputs)):
        plan = shortcut.plan
        if plan.is_small or plan.choice == engines.current():
            results = [_ndarray(shape if dims is None else dims, t) for dims, t in shortcut.results]
            if out is not None:
                results.append(out)
            if plan.run((*inputs, *results), length or shortcut.length, numbers):
                return results

    generation = cache.generation
    vetted = vet_and_run()
    if shortcut := _shortcut(vetted, inputs, out, length):
        cache.remember_plan(found_by, shortcut, generation, len(arrays))
    return vetted.results


def run_on_rows(options: Hashable, x: np.ndarray, numbers: Numbers) -> np.ndarray | None:
    """`run` spelt out for the commonest call: along the last axis of x, into a new array like it.

    None if it has found no shortcut, and done nothing.
    """
    shape = x.shape
    if not (shape and x.flags.c_contiguous):
        return None
    length = shape[-1]
    dtype = x.dtype
    key = options, True, engines.chosen(), capacity(length), shape[:-1], True, dtype
    shortcut = cache.plans.get(key)
    if shortcut is not None:
        plan = shortcut.plan
        if plan.is_small or plan.choice == engines.current():
            result = _ndarray(shape, dtype)
            if plan.run((x, result), length, numbers):
                return result
    return None


def _can_write(out: np.ndarray, inputs: Sequence[np.ndarray]) -> bool:
    """Only the first input may be replaced here, which every op allows."""
    for array in inputs[1:] if out is inputs[0] else inputs:
        if _may_share_memory(array, out):
            return False
    return out.flags.writeable


def _shortcut(vetted: Vetted, inputs: Sequence[Any], out: Any, length: int) -> _Shortcut | None:
    """None unless the plan ran on the very inputs, and wrote straight into the results."""
    if vetted.ran is None or len(vetted.ran.arrays) != len(inputs) + len(vetted.results):
        return None
    plan = vetted.ran.plan
    used = vetted.ran.arrays
    if not all(given is ran_on for given, ran_on in zip(inputs, used, strict=False)):
        return None
    for result, ran_on in zip(vetted.results, used[len(inputs) :], strict=True):
        if not result.flags.c_contiguous or result.ctypes.data != ran_on.ctypes.data:
            return None
    given = dict(enumerate(inputs))
    if out is not None:
        given[len(used) - 1] = out
    for place, array in given.items():
        is_keyed_as_rows = length > 0 and array.shape[-1:] == (length,)
        if is_keyed_as_rows != (length > 0 and place in plan.stretched):
            return None
    new_results = [
        _Result(None if length and place in plan.stretched else result.shape, result.dtype)
        for place, result in enumerate(vetted.results, len(inputs))
        if place not in given
    ]
    return _Shortcut(plan, tuple(new_results), vetted.ran.length)
