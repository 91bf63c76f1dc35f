"""Runs a function's call: at once if one like it has run before, and else after checking it."""

import itertools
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


def call(
    signature: Signature,
    arguments: Arguments,
    choice: engines.Choice | None = None,
    only_if_planned: bool = False,
) -> Any:
    """Execute the op. It gives the one result, or a tuple of them in the signature's order.

    A result that is among the arguments is written there. Without a `choice` of engine it takes the
    functions' own. With `only_if_planned`, a call that would have to be checked just gives None.
    """
    try:
        key, length = signature.key(arguments, choice or engines.chosen())
    except TypeError:
        key = None
    plan = cache.plans.get(key)
    if (
        plan is not None
        and (plan.is_small or choice or plan.choice == engines.current())
        and (not plan.given_results or _can_write(signature, plan, arguments))
    ):
        with_results = arguments.copy()  # a debugger would undo a change to `locals()`
        results_of = plan.results
        for name, allocate in plan.new_results:
            with_results[name] = allocate(arguments)
        if plan.run(with_results, length):
            return results_of(with_results)
    if only_if_planned:
        return None
    return _check_and_call(signature, arguments, choice, key)


def _check_and_call(
    signature: Signature, arguments: Arguments, choice: engines.Choice | None, key: Hashable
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
        return call(signature, arguments | converted, choice)
    generation = cache.generation
    checked = _CheckedCall(signature, arguments)
    plan = checked.run(choice or engines.current())
    if key and plan and (reusable := checked.for_calls_like_it(plan)):
        cache.remember_plan(key, reusable, generation, len(signature.tensors))
    return checked.finish()


def _can_write(signature: Signature, plan: Plan, arguments: Arguments) -> bool:
    """A quick test, which may say no where the full one would say yes."""
    for result in plan.given_results:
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
    signature: Signature, name: str, example: np.ndarray
) -> Callable[[Arguments], np.ndarray]:
    """Makes that result for the other calls of the plan that made the `example`."""
    result = signature.results[name]
    like = result.like or signature.leader
    shape, dtype, strides = example.shape, example.dtype, example.strides

    def by_rule(arguments: Arguments) -> np.ndarray:
        own_shape = result.shape(arguments[like].shape, arguments)
        return _new_result(result, arguments[like], own_shape, dtype)

    if signature.varying == "lengths":
        return by_rule
    if result.shape is same_shape and example.flags.c_contiguous:
        return lambda arguments: empty(arguments[like].shape, dtype)
    if example.flags.c_contiguous:
        return lambda _: empty(shape, dtype)
    return lambda _: np.ndarray(shape, dtype, strides=strides)


class _CheckedCall:
    """A call's arguments in their canonical forms, with room for its results."""

    def __init__(self, signature: Signature, given: Arguments) -> None:
        self._signature = signature
        self._given = given
        self._arguments = {name: given[name] for name in signature.numbers}
        for name, check in signature.checks.items():
            self._arguments[name] = given[name] if check is None else check(given[name])
        self._arguments |= {n: given[n] for n in signature.inputs if given.get(n) is not None}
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
        like = self._arguments[result.like or signature.leader]
        shape = result.shape(like.shape, self._arguments)
        data_type = self._arguments.get("dtype")
        if self._given.get(name) is not None:
            out = self._outs[name] = checked_out(self._given[name], shape, data_type)
            inputs = signature.present(self._arguments).items()
            if can_write_directly(out, [(a, _may_replace(signature, name, n)) for n, a in inputs]):
                return out
            data_type = data_type_of(out.dtype.newbyteorder("="))
        dtype = (data_type or result.data_type(data_type_of(like.dtype))).numpy
        return _new_result(result, like, shape, dtype)

    def run(self, choice: engines.Choice) -> Plan | None:
        signature = self._signature
        arguments = self._arguments
        leader = arguments[signature.leader]
        if "axis" not in arguments:
            return plans.run(signature, arguments, choice)
        if is_single(arguments["axis"], leader.ndim):
            arguments["axis"] = checks.axis(arguments["axis"], leader.ndim)
            return plans.run(signature, arguments, choice)
        return self._run_folded(leader, choice)

    def _run_folded(self, leader: np.ndarray, choice: engines.Choice) -> Plan | None:
        signature = self._signature
        arguments = self._arguments
        folding = Folding(leader, arguments["axis"])
        folded = {}
        for name, array in signature.present(arguments).items():
            if not signature.tensors[name].per_row:
                if name in signature.inputs and array.shape != leader.shape:
                    check_broadcast(name, MemoryDesc.of(array), leader.shape)
                folded[name] = folding.fold(array)
        along_last = arguments | folded | {"axis": -1}
        plan = plans.run(signature, along_last, choice)
        copied = {name for name in folded if not may_share_memory(arguments[name], folded[name])}
        for name in self._results.keys() & copied:
            folding.unfold_into(arguments[name], folded[name])
        if plan is None or plan.rivals or copied:
            return None
        # A view starts where its array does, and the kernel reads nothing else of either.
        _, length = signature.key(along_last, choice)
        return attrs.evolve(plan, length=plan.length - length)

    def for_calls_like_it(self, plan: Plan) -> Plan | None:
        """None unless the plan ran on the caller's very arrays."""
        signature = self._signature
        for name, array in signature.present(self._given).items():
            if array is not self._arguments[name]:
                return None
        new_results = tuple(
            (name, _allocator(signature, name, array))
            for name, array in self._results.items()
            if name not in self._outs
        )
        return attrs.evolve(plan, new_results=new_results, given_results=tuple(self._outs))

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
