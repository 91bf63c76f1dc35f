"""Runs a function's call: at once if one like it has run before, and else after checking it."""

import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy import may_share_memory  # looking it up in `np` would show in a small call

from prim.desc import checks
from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.tensors import check_broadcast
from prim.engine import cache
from prim.engine.arrays import shared_array
from prim.engine.binding import overlap
from prim.engine.torch_data import is_torch_tensor, mark_written
from prim.functions import engines, plans
from prim.functions.arguments import can_write_directly, checked_out
from prim.functions.axes import Axes, Folding, is_single
from prim.functions.engines import EngineKey
from prim.functions.libraries import NUMPY, Library
from prim.functions.plans import Plan
from prim.functions.signature import Arguments, Signature, as_returned, same_shape


def call(
    signature: Signature,
    arguments: Arguments,
    engine: EngineKey | None = None,
    library: Library = NUMPY,
    only_if_planned: bool = False,
) -> Any:
    """Execute the op. It gives the one result, or a tuple of them in the signature's order.

    A result that is among the arguments is written there, and the `library` makes the others.
    Without an `engine` it takes the functions' own. With `only_if_planned`, a call that would have
    to be checked just gives None.
    """
    engine = engine or engines.chosen()
    try:
        key = signature.key(arguments, engine, library)
        plan = cache.get(key)
    except (AttributeError, TypeError, NotImplementedError):  # the last from a CausalBias
        key = plan = None
    if plan is not None and (not plan.given_results or _can_write(signature, plan, arguments)):
        results = plan.run(arguments | plan.allocators, engine)
        if results is not None:
            return results
    if only_if_planned:
        return None
    return _check_and_call(signature, arguments, engine, library, key)


def _check_and_call(
    signature: Signature,
    arguments: Arguments,
    engine: EngineKey | None,
    library: Library,
    key: Hashable,
) -> Any:
    """Arguments that are not yet of a usable kind are converted, and looked up again."""
    for name in signature.results:
        out = arguments.get(name)
        if out is not None and type(out) is not np.ndarray:
            return _call_on_view(out, signature, arguments, engine, library)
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
        return call(signature, arguments | converted, engine, library)
    generation = cache.generation
    checked = _CheckedCall(signature, arguments, library)
    plan = checked.run(engine or engines.current())
    if key and plan and checked.has_callers_arrays():
        cache.put(key, plan, len(signature.tensors), generation)
    return checked.finish()


def _call_on_view(
    out: Any, signature: Signature, arguments: Arguments, engine: EngineKey | None, library: Library
) -> Any:
    """With a plain array in place of `out`, also where that is an input."""
    view = shared_array("out", out)
    viewed = {name: view for name in signature.tensors if arguments.get(name) is out}
    results = call(signature, arguments | viewed, engine, library)
    if is_torch_tensor(out):
        mark_written(out)
    if type(results) is tuple:
        return tuple([out if each is view else each for each in results])
    return out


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


class _CheckedCall:
    """A call's arguments in their canonical forms, with room for its results."""

    def __init__(self, signature: Signature, given: Arguments, library: Library) -> None:
        self._signature = signature
        self._library = library
        self._given = given
        self._arguments = {name: given[name] for name in signature.scalars}
        for name, check in signature.checks.items():
            self._arguments[name] = given[name] if check is None else check(given[name])
        self._arguments |= {n: given[n] for n in signature.inputs if given.get(n) is not None}
        for name, as_floats in signature.scalars.items():
            as_floats(given[name])  # first, as with a plan, so the error is the same
        signature.prepare(self._arguments)
        self._outs: Arguments = {}
        """The results that the caller gave."""
        self._results: Arguments = {}
        for name in signature.wanted_results(self._arguments):
            self._results[name] = self._room_for(name)
        for name, result in self._results.items():
            self._arguments[name] = library.as_array(name, result)
        for first, second in itertools.combinations(self._outs.values(), 2):
            if overlap(first, second):
                raise InvalidArguments("out: two of the results overlap in memory")

    def _room_for(self, name: str) -> Any:
        """The caller's array if a kernel can write to it, and else a new tensor."""
        signature, library = self._signature, self._library
        shape, order = library.layout(signature, name, self._arguments)
        if self._given.get(name) is None:
            data_type = signature.result_type(name, self._arguments)
        else:
            asked = self._arguments.get("dtype")
            out = self._outs[name] = checked_out(self._given[name], shape, asked)
            inputs = signature.present(self._arguments).items()
            others = [(array, _may_replace(signature, name, own)) for own, array in inputs]
            if not signature.may_fail_midway and can_write_directly(out, others):
                return out
            data_type = data_type_of(out.dtype.newbyteorder("="))
        strides = library.strides(shape, order, data_type.itemsize)
        return library.allocator(data_type)(shape, strides)

    def run(self, engine: EngineKey) -> Plan | None:
        arguments = self._arguments
        new_results = tuple([name for name in self._results if name not in self._outs])
        checked = plans.Call(self._signature, arguments, engine, self._library, new_results)
        first = arguments[self._signature.first_input]
        if "axis" in arguments:
            if not is_single(arguments["axis"], first.ndim):
                return self._run_folded(checked, first)
            arguments["axis"] = checks.axis(arguments["axis"], first.ndim)
        return plans.run(checked)

    def _run_folded(self, checked: plans.Call, first: np.ndarray) -> Plan | None:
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
            return plans.run(checked._replace(folded=along_last))
        plans.run(plans.Call(signature, along_last, checked.engine, checked.library))
        for name in self._results.keys() & copied:
            folding.unfold_into(arguments[name], folded[name])
        return None

    def has_callers_arrays(self) -> bool:
        """Whether none was converted, or replaced by a temporary one."""
        for name in self._signature.tensors:
            if (array := self._given.get(name)) is not None and array is not self._arguments[name]:
                return False
        return True

    def finish(self) -> Any:
        """The results, as `call` gives them. The caller's own get their values."""
        for name, out in self._outs.items():
            if out is not self._results[name]:
                out[...] = self._results[name]
        return as_returned(self._results | self._outs)
