"""Runs a function's call: at once if one like it has run before, and else after checking it."""

import itertools
from collections.abc import Callable

import attrs
import numpy as np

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
from prim.functions.axes import Folding, is_single
from prim.functions.plans import NewResult, Plan
from prim.functions.signature import Fields, Input, Result, Signature, Tensors, same_shape

_IMMUTABLE = (str, int, float, type(None), np.generic)


def call(
    signature: Signature,
    tensors: Tensors,
    fields: Fields,
    choice: engines.Choice | None = None,
    results_are_new: bool = False,
) -> Tensors:
    """Execute the op, and give `tensors` with the results added.

    A result that is among the tensors already is written there. With `results_are_new`, the caller
    vouches that those are apart from everything else. Without a `choice` it takes the functions'.
    """
    key, length = signature.key(tensors, fields, choice or engines.chosen())
    try:
        plan = cache.plans.get(key)
    except TypeError:  # an option cannot be hashed
        key = plan = None
    if (
        plan is not None
        and (plan.is_small or choice or plan.choice == engines.current())
        and (results_are_new or not plan.given_results or _can_write(signature, plan, tensors))
    ):
        for name, allocate in plan.new_results:
            tensors[name] = allocate(tensors, fields)
        if plan.run(tensors, fields, length):
            return tensors
        tensors.update((result.name, None) for result in plan.new_results)
    generation = cache.generation
    checked = _CheckedCall(signature, tensors, fields)
    plan = checked.run(choice or engines.current())
    # An option that can change in place, such as a 0-d tensor, must not be part of a key.
    options = [fields[name] for name in signature.options if name != "dtype"]
    is_immutable = all(isinstance(option, _IMMUTABLE) for option in options)
    if key and plan and is_immutable and (reusable := checked.for_calls_like_it(plan)):
        cache.remember_plan(key, reusable, generation, len(tensors))
    return tensors | checked.finish()


def _can_write(signature: Signature, plan: Plan, tensors: Tensors) -> bool:
    """A quick test, which may say no where the full one would say yes."""
    for result in plan.given_results:
        out = tensors[result]
        if not out.flags.writeable:
            return False
        for name, other in tensors.items():
            if other is not out:
                if other is not None and np.may_share_memory(other, out):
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
        return np.empty(shape, dtype)
    return new_like(like, dtype, shape)


def _allocator(
    signature: Signature, name: str, example: np.ndarray
) -> Callable[[Tensors, Fields], np.ndarray]:
    """Makes that result for the other calls of the plan that made the `example`."""
    result = signature.results[name]
    like = result.like or signature.leader
    shape, dtype, strides = example.shape, example.dtype, example.strides

    def by_rule(tensors: Tensors, fields: Fields) -> np.ndarray:
        own_shape = result.shape(tensors[like].shape, tensors, fields)
        return _new_result(result, tensors[like], own_shape, dtype)

    if signature.varying == "lengths":
        return by_rule
    if result.shape is same_shape and example.flags.c_contiguous:
        return lambda tensors, _: np.empty(tensors[like].shape, dtype)
    if example.flags.c_contiguous:
        return lambda tensors, _: np.empty(shape, dtype)
    return lambda tensors, _: np.ndarray(shape, dtype, strides=strides)


class _CheckedCall:
    """A call's arguments as arrays that descriptors can describe, and room for its results."""

    def __init__(self, signature: Signature, tensors: Tensors, fields: Fields) -> None:
        self._signature = signature
        self._given = tensors
        self._fields = signature.checked(fields)
        self._inputs = {
            name: role.convert(role.label, tensors[name])
            for name, role in signature.inputs.items()
            if tensors.get(name) is not None or not role.optional
        }
        signature.prepare(self._inputs, self._fields)
        self._outs: Tensors = {}
        """The arrays behind the results that the caller gave."""
        self._results = {
            name: self._room_for(name, result)
            for name, result in signature.wanted_results(self._fields).items()
        }
        if any(itertools.starmap(overlap, itertools.combinations(self._outs.values(), 2))):
            raise InvalidArguments("out: two of the results overlap in memory")

    def _room_for(self, name: str, result: Result) -> np.ndarray:
        """The caller's array if a kernel can write to it, and else a new one."""
        like = self._inputs[result.like or self._signature.leader]
        shape = result.shape(like.shape, self._inputs, self._fields)
        data_type = self._fields.get("dtype")
        if self._given.get(name) is not None:
            out = self._outs[name] = checked_out(self._given[name], shape, data_type)
            inputs = self._inputs.items()
            if can_write_directly(
                out, [(a, _may_replace(self._signature, name, n)) for n, a in inputs]
            ):
                return out
            data_type = data_type_of(out.dtype.newbyteorder("="))
        dtype = (data_type or result.data_type(data_type_of(like.dtype))).numpy
        return _new_result(result, like, shape, dtype)

    def run(self, choice: engines.Choice) -> Plan | None:
        signature = self._signature
        fields = self._fields
        arrays = self._inputs | self._results
        leader = arrays[signature.leader]
        if "axis" not in fields:
            return plans.run(signature, arrays, fields, choice)
        if is_single(fields["axis"], leader.ndim):
            fields["axis"] = checks.axis(fields["axis"], leader.ndim)
            return plans.run(signature, arrays, fields, choice)
        folding = Folding(leader, fields["axis"])
        roles: dict[str, Input | Result] = {**signature.inputs, **signature.results}
        folded = {}
        for name, array in arrays.items():
            if not roles[name].per_row:
                check_broadcast(name, MemoryDesc.of(array), leader.shape)
                folded[name] = folding.fold(array)
        plans.run(signature, arrays | folded, fields | {"axis": -1}, choice)
        for name in self._results.keys() & folded:
            folding.unfold_into(arrays[name], folded[name])
        return None

    def for_calls_like_it(self, plan: Plan) -> Plan | None:
        """None unless the plan ran on the caller's very arrays."""
        arrays = self._inputs | self._results
        if any(given is not None and given is not arrays[n] for n, given in self._given.items()):
            return None
        new_results = tuple(
            NewResult(name, _allocator(self._signature, name, array))
            for name, array in self._results.items()
            if name not in self._outs
        )
        return attrs.evolve(plan, new_results=new_results, given_results=tuple(self._outs))

    def finish(self) -> Tensors:
        """The new results. The caller's own get their values."""
        for name, out in self._outs.items():
            if out is not self._results[name]:
                out[...] = self._results[name]
            if is_torch_tensor(self._given[name]):
                mark_written(self._given[name])
        return {name: array for name, array in self._results.items() if name not in self._outs}
