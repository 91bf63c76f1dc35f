"""Runs a function's call: at once if one like it has run before, and else after checking it."""

import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import attrs
import numpy as np
from numpy import empty, may_share_memory  # looking them up in `np` would show in a small call

from prim.desc import checks
from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims
from prim.desc.tensors import check_broadcast
from prim.engine import cache
from prim.engine.binding import overlap
from prim.engine.torch_data import is_torch_tensor, mark_written
from prim.functions import engines, plans
from prim.functions.arguments import can_write_directly, checked_out, new_like
from prim.functions.axes import Axes, Folding, is_single
from prim.functions.plans import Plan
from prim.functions.signature import Arguments, Result, Signature, as_returned, same_shape


@attrs.frozen
class CachedCall:
    """What the cache holds for a call's key: a plan, and how to make the results for it."""

    plan: Plan
    new_results: tuple[tuple[str, Callable[[Arguments], Any]], ...]
    """The name of each result that the caller does not give, with the function that makes it."""
    results_of: Callable[[Arguments], Any]
    """Picks the one result, or a tuple of several."""
    given_results: tuple[str, ...] = ()


def call(
    signature: Signature,
    arguments: Arguments,
    engine: engines.EngineKey | None = None,
    only_if_planned: bool = False,
) -> Any:
    """Execute the op. It gives the one result, or a tuple of them in the signature's order.

    A result that is among the arguments is written there. Without an `engine` it takes the
    functions' own. With `only_if_planned`, a call that would have to be checked just gives None.
    """
    engine = engine or engines.chosen()
    try:
        key = signature.key(arguments, engine)
        cached = cache.get(key)
    except (AttributeError, TypeError, NotImplementedError):  # the last from a CausalBias
        key = cached = None
    if cached is not None and (
        not cached.given_results or _can_write(signature, cached, arguments)
    ):
        tensors = arguments.copy()  # a debugger would undo a change to `locals()`
        for name, allocate in cached.new_results:
            tensors[name] = allocate(arguments)
        if cached.plan.run(tensors, arguments, engine):
            results_of = cached.results_of  # slower called as a method
            return results_of(tensors)
    if only_if_planned:
        return None
    return _check_and_call(signature, arguments, engine, key)


def _check_and_call(
    signature: Signature, arguments: Arguments, engine: engines.EngineKey | None, key: Hashable
) -> Any:
    """Inputs and axes that are not yet of a usable kind are converted, and looked up again."""
    converted: Arguments = {}
    if type(axis := arguments.get("axis")) in (tuple, list):
        converted["axis"] = Axes(checks.integers("axis", axis))
    for name, role in signature.inputs.items():
        given = arguments.get(name)
        if given is None and role.optional:
            continue
        if (array := role.convert(name, given)) is not given:
            converted[name] = array
    if converted:
        return call(signature, arguments | converted, engine)
    generation = cache.generation
    checked = _CheckedCall(signature, arguments)
    plan = checked.run(engine or engines.current())
    if key and plan and (cached := checked.for_calls_like_it(plan)):
        cache.put(key, cached, len(signature.tensors), generation)
    return checked.finish()


def _can_write(signature: Signature, cached: CachedCall, arguments: Arguments) -> bool:
    """A quick test, which may say no where the full one would say yes."""
    for result in cached.given_results:
        out = arguments[result]
        if not out.flags.writeable:
            return False
        for name in signature.tensors:
            other = arguments.get(name)
            if other is not out:
                if other is not None and may_share_memory(other, out):
                    return False
            elif name != result and not _may_replace(signature, result, name):
                return False
    return True


def _may_replace(signature: Signature, result: str, name: str) -> bool:
    role = signature.inputs.get(name)
    if role is None or role.per_row or not role.in_place:
        return False
    return signature.results[result].shape is same_shape


def _new_result(result: Result, like: np.ndarray, shape: Dims, dtype: np.dtype) -> np.ndarray:
    if result.per_row or like.flags.c_contiguous:
        return empty(shape, dtype)
    return new_like(like, dtype, shape)


def _allocator(
    signature: Signature, name: str, checked: Arguments
) -> Callable[[Arguments], np.ndarray]:
    """Makes that result in the other calls that have the checked one's key."""
    like, dtype = signature.like(name), checked[name].dtype

    def of_same_shape(arguments: Arguments) -> np.ndarray:
        array = arguments[like]
        return empty(array.shape, dtype) if array.flags.c_contiguous else new_like(array, dtype)

    result = signature.results[name]
    if result.shape is same_shape:
        return of_same_shape
    shape_of = signature.shape_getter(name, checked)
    if result.per_row:
        return lambda arguments: empty(shape_of(arguments), dtype)
    return lambda arguments: _new_result(result, arguments[like], shape_of(arguments), dtype)


class _CheckedCall:
    """A call's arguments in their canonical forms, with room for its results."""

    def __init__(self, signature: Signature, given: Arguments) -> None:
        self._signature = signature
        self._given = given
        self._arguments = {name: given[name] for name in signature.scalars}
        for name, check in signature.checks.items():
            self._arguments[name] = given[name] if check is None else check(given[name])
        self._arguments |= {n: given[n] for n in signature.inputs if given.get(n) is not None}
        for name, as_floats in signature.scalars.items():
            as_floats(given[name])  # first, as with a plan, so the error is the same
        signature.prepare(self._arguments)
        self._outs: Arguments = {}
        """The arrays behind the results that the caller gave."""
        wanted = signature.wanted_results(self._arguments)
        self._results = {name: self._room_for(name, result) for name, result in wanted.items()}
        self._arguments |= self._results
        for first, second in itertools.combinations(self._outs.values(), 2):
            if overlap(first, second):
                raise InvalidArguments("out: two of the results overlap in memory")

    def _room_for(self, name: str, result: Result) -> np.ndarray:
        """The caller's array if a kernel can write to it, and else a new one."""
        signature = self._signature
        like = self._arguments[signature.like(name)]
        shape = result.shape(like.shape, self._arguments)
        data_type = self._arguments.get("dtype")
        if self._given.get(name) is not None:
            out = self._outs[name] = checked_out(self._given[name], shape, data_type)
            inputs = signature.present(self._arguments).items()
            others = [(array, _may_replace(signature, name, own)) for own, array in inputs]
            if not signature.may_fail_midway and can_write_directly(out, others):
                return out
            data_type = data_type_of(out.dtype.newbyteorder("="))
        dtype = (data_type or result.data_type(data_type_of(like.dtype))).numpy
        return _new_result(result, like, shape, dtype)

    def run(self, engine: engines.EngineKey) -> Plan | None:
        signature = self._signature
        arguments = self._arguments
        first = arguments[signature.first_input]
        if "axis" not in arguments:
            return plans.run(signature, arguments, engine)
        if is_single(arguments["axis"], first.ndim):
            arguments["axis"] = checks.axis(arguments["axis"], first.ndim)
            return plans.run(signature, arguments, engine)
        return self._run_folded(first, engine)

    def _run_folded(self, first: np.ndarray, engine: engines.EngineKey) -> Plan | None:
        signature = self._signature
        arguments = self._arguments
        folding = Folding(first.shape, first.strides, arguments["axis"])
        folded = {}
        for name, array in signature.present(arguments).items():
            if not signature.tensors[name].per_row:
                if name in signature.inputs and array.shape != first.shape:
                    check_broadcast(name, MemoryDesc.of(array), first.shape)
                folded[name] = folding.fold(array)
        along_last = arguments | folded | {"axis": -1}
        copied = {name for name in folded if not may_share_memory(arguments[name], folded[name])}
        if not copied:
            return plans.run(signature, arguments, engine, along_last)
        plans.run(signature, along_last, engine)
        for name in self._results.keys() & copied:
            folding.unfold_into(arguments[name], folded[name])
        return None

    def for_calls_like_it(self, plan: Plan) -> CachedCall | None:
        """None unless the plan ran on the caller's very arrays."""
        signature = self._signature
        for name, array in signature.present(self._given).items():
            if array is not self._arguments[name]:
                return None
        new_results = [
            (name, _allocator(signature, name, self._arguments))
            for name in self._results
            if name not in self._outs
        ]
        results_of = operator.itemgetter(*self._results)
        return CachedCall(plan, tuple(new_results), results_of, tuple(self._outs))

    def finish(self) -> Any:
        """The results, as `call` gives them. The caller's own get their values."""
        results = self._results
        for name, out in self._outs.items():
            if out is not results[name]:
                out[...] = results[name]
            if is_torch_tensor(self._given[name]):
                mark_written(self._given[name])
            results[name] = self._given[name]
        return as_returned(results)
