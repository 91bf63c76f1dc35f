"""Makes the plan for a call whose arguments have been checked.

If the first implementation that could serve it is a native built-in, one `Plan` serves any numbers
and a range of lengths. Otherwise each problem is dispatched by itself, so that plugins and the
verbose log see every one.
"""

import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import attrs
import numpy as np

from prim.desc.identity import identity
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.pd_state import flatten
from prim.desc.primitive_desc import state_of
from prim.engine import cache, log, registry
from prim.engine.binding import check_match
from prim.engine.dispatch import Dispatch
from prim.engine.implementation import NativeImplementation
from prim.engine.primitive import Primitive, runner_of
from prim.engine.runner import NativeRunner, capacity
from prim.functions.engines import Choice
from prim.functions.signature import Arguments, Signature, grouped

_KEPT_SCRATCH_BYTES = 2 << 20


class _PerThread(threading.local):
    """Each thread keeps some scratch, because allocating it would show in a small call."""

    def __init__(self) -> None:
        self.scratch = np.empty(_KEPT_SCRATCH_BYTES, np.uint8)


_per_thread = _PerThread()


class Rival(NamedTuple):
    """A plugin that comes first, and can serve those of a plan's calls that it has support for."""

    defaults: dict[str, Any]
    """The numbers that it cannot vary."""
    dense: list[str]
    """The tensors that it cannot take with strides."""


def _any_can_serve(rivals: list[Rival], arguments: Arguments) -> bool:
    return any(
        all(arguments[name] == default for name, default in rival.defaults.items())
        and all(arguments[name].flags.c_contiguous for name in rival.dense)
        for rival in rivals
    )


@attrs.define(eq=False)
class Plan:
    """A built-in's machine code, with all that it takes to launch it."""

    native: Callable[[tuple[Any, ...]], int]
    in_launch_order: Callable[[Arguments], tuple[Any, ...]]
    numbers: list[tuple[str, Callable[[Any], tuple[float, ...]]]]
    scratch_bytes: int
    length: float
    """The varying length that it was planned for."""
    choice: Choice
    is_small: bool
    """Whether it is the same for any number of threads."""
    rivals: list[Rival]
    results: Callable[[Arguments], Any]
    """Picks the one result, or a tuple of several."""
    given_results: tuple[str, ...]
    new_results: tuple[tuple[str, Callable[[Arguments], np.ndarray]], ...] = ()
    """The name of each result that the caller does not give, with the function that makes it."""

    def run(self, arguments: Arguments, length: int) -> bool:
        """False, with nothing written, if the call needs a closer look."""
        if self.rivals and _any_can_serve(self.rivals, arguments):
            return False
        native, in_launch_order = self.native, self.in_launch_order  # slower called as methods
        is_kept = self.scratch_bytes <= _KEPT_SCRATCH_BYTES
        scratch = _per_thread.scratch if is_kept else np.empty(self.scratch_bytes, np.uint8)
        launch = in_launch_order(arguments)
        launch += scratch, self.length - length
        for name, as_floats in self.numbers:
            launch += as_floats(arguments[name])
        if native(launch):
            return False
        cache.counts.hits += 1
        return True


def run(signature: Signature, arguments: Arguments, choice: Choice) -> Plan | None:
    """Execute the call, and give the plan if other calls can share it.

    The arguments include the results. Those are writable, and apart from the inputs or one of them.
    """
    generation = cache.generation
    key, length = signature.key(arguments, choice)
    plan = cache.plans.get(key)
    if plan is not None and plan.run(arguments, length):
        return plan
    arrays = signature.present(arguments)
    numbers = [as_floats(arguments[name]) for name, as_floats in signature.numbers.items()]
    layouts = [(array.shape, array.strides) for array in arrays.values()]
    exact_key: Hashable = key, identity(numbers), *layouts
    primitive = cache.plans.get(exact_key)
    if primitive is None:
        mds = {name: MemoryDesc.of(array) for name, array in arrays.items()}
        if plan is None and not log.events:
            plan = _shared_plan(signature, arguments, mds, length, choice)
            if plan is not None and plan.run(arguments, length):
                cache.counts.hits -= 1  # making its primitive has been counted
                cache.remember_plan(key, plan, generation, len(arrays))
                return plan
        primitive = Primitive(choice.engine.primitive_desc(*signature.problem(arguments, mds)))
        if not log.events:  # else each call logs its creation, a cache hit included
            cache.remember_plan(exact_key, primitive, generation, len(arrays))
    else:
        cache.counts.hits += 1
    primitive.execute(**grouped(signature.by_field(arrays)))
    return None


def _shared_plan(
    signature: Signature,
    arguments: Arguments,
    mds: dict[str, MemoryDesc],
    length: int,
    choice: Choice,
) -> Plan | None:
    problem = signature.problem(arguments, mds)  # this also checks the arrays' own shapes
    if stretched := signature.at_capacity(signature.present(arguments), length):
        mds = mds | stretched
        problem = signature.problem(arguments, mds)
    dispatch = Dispatch(choice.engine, *problem)
    rivals = []
    for entry in registry.entries(signature.op):
        lacking = dispatch.lacking(entry)
        if not lacking:
            break
        # The key leaves out the numbers and some strides. All else that it lacks, it always lacks.
        if lacking <= {*signature.numbers, "strided"}:
            fields = attrs.fields_dict(signature.op)
            defaults = {n: fields[n].default for n in signature.numbers.keys() - entry.supports}
            rivals.append(Rival(defaults, [] if "strided" in entry.supports else list(mds)))
    else:
        return None
    if not (issubclass(entry.cls, NativeImplementation) and (pd := dispatch.first([entry]))):
        return None
    names = signature.by_field({name: name for name in mds})
    order = []
    for field, md in flatten(state_of(pd).arguments):
        order.append(names[field])
        if md is not mds[names[field]]:  # the pd derives some mds itself, such as a workspace's
            check_match(field, md, mds[names[field]])
    runner = runner_of(Primitive(pd))
    assert isinstance(runner, NativeRunner)
    if not {slot for slot, name in enumerate(order) if name in stretched} <= runner.shrinks:
        return None
    results = tuple(signature.wanted_results(arguments))
    return Plan(
        native=runner.run,
        in_launch_order=operator.itemgetter(*order),
        numbers=[(name, signature.numbers[name]) for name in runner.number_names],
        scratch_bytes=pd.scratch_bytes,
        length=float(capacity(length) if stretched else length),
        choice=choice,
        is_small=runner.is_small,
        rivals=rivals,
        results=operator.itemgetter(*results),
        given_results=results,
    )
