"""Finds the primitive for a call, and runs it on arrays that the function has vetted.

A call is a record of validated options, arrays, and *numbers* such as a temperature. When the
first implementation in the list is a native built-in, one `SharedPlan` serves any numbers and a
range of row lengths. Otherwise each problem has an `ExactPlan`, so that plugins and the verbose
log see every one.
"""

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np

from prim.desc.errors import PrimError
from prim.desc.identity import identity
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.tags import MAX_NDIMS
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Problem, state_of
from prim.engine import cache, log, registry
from prim.engine.dispatch import Dispatch
from prim.engine.engine import Engine
from prim.engine.implementation import NativeImplementation
from prim.engine.primitive import Primitive, runner_of
from prim.engine.runner import NativeRunner, capacity
from prim.functions import engines

Numbers = tuple[float, ...]
_SPARE_BYTES = 64 << 10
_BYTES = np.dtype(np.uint8)
_new_array: Any = np.ndarray  # as np.empty, without its dispatch


class _Spare(threading.local):
    """Each thread keeps some scratch, because allocating it would show in a small call."""

    def __init__(self) -> None:
        self.scratch = np.empty(_SPARE_BYTES, _BYTES)


_spare = _Spare()


class Call(Protocol):
    """A record of options that are validated, so that equal ones mean the same."""

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> OpDesc[Any] | Problem:
        """The problem, from the layouts of the arrays."""


def _problem(call: Call, mds: Sequence[MemoryDesc], numbers: Numbers) -> Problem:
    described = call.describe(mds, numbers)
    return described if isinstance(described, Problem) else Problem(described)


class Rows(NamedTuple):
    """Which arrays of a call have the rows' full length along their last axis."""

    places: Sequence[int]
    is_flat: bool = False
    """Whether the op has no axis, so that each of them counts as one row."""


@attrs.define(eq=False)
class SharedPlan:
    _native: Callable[[tuple[Any, ...]], int]
    _scratch_bytes: int
    choice: engines.Choice
    is_small: bool
    """Whether it is the same for any number of threads."""
    length: int
    """The row length that it was planned for; 0 if it serves only the arrays' own."""
    stretched: frozenset[int]
    """The places of the arrays whose rows may be shorter than that."""

    def run(self, arrays: Sequence[Any], length: int, numbers: Numbers) -> bool:
        """False, with nothing written, if a value or a number needs a closer look."""
        if self._scratch_bytes <= _SPARE_BYTES:
            scratch = _spare.scratch
        else:
            scratch = _new_array(self._scratch_bytes, _BYTES)
        shortfall = self.length - float(length) if self.length else 0.0
        if self._native((*arrays, scratch, shortfall, *numbers)):
            return False
        cache.counts["hits"] += 1
        return True


class Ran(NamedTuple):
    """A plan that serves other calls too, and the arrays that it has just run on."""

    plan: SharedPlan
    arrays: tuple[np.ndarray, ...]
    length: int


class ExactPlan:
    def __init__(self, primitive: Primitive) -> None:
        self._primitive = primitive

    def run(self, arrays: tuple[np.ndarray, ...]) -> None:
        pd = self._primitive.pd
        runner = runner_of(self._primitive)
        if isinstance(runner, NativeRunner) and not log.events:
            scratch = _new_array(pd.scratch_bytes, _BYTES)
            if not runner.run((*arrays, scratch, *runner.numbers)):
                return
        # Native code only reports that values are bad; the checked path says which.
        remaining = iter(arrays)
        arguments = {
            name: [next(remaining) for _ in md] if isinstance(md, tuple) else next(remaining)
            for name, md in state_of(pd).arguments.items()
        }
        self._primitive.execute(**arguments)


def run(
    call: Call, arrays: tuple[np.ndarray, ...], numbers: Numbers = (), rows: Rows | None = None
) -> Ran | None:
    """Execute the call.

    The arrays come in the pd's order. The outputs must be writable, and apart from the inputs or
    exactly one of them. The numbers are Python floats, in the order of the descriptor's fields.
    """
    choice = engines.current()
    forms: list[Any] = [(array.shape, array.strides, array.dtype) for array in arrays]
    shared_forms = forms
    length = 0
    if rows and all([arrays[place].flags.c_contiguous for place in rows.places]):
        leader = arrays[rows.places[0]]
        if leader.ndim <= MAX_NDIMS:  # else the descriptor is to refuse it
            length = leader.size if rows.is_flat else leader.shape[-1]
    if rows and length:
        shared_forms = forms.copy()
        for place in rows.places:
            array = arrays[place]
            shared_forms[place] = _RowForm(() if rows.is_flat else array.shape[:-1], array.dtype)

    shared_key = type(call), call, choice, capacity(length), *shared_forms
    shared = cache.plans.get(shared_key)
    if shared is not None and shared.run(arrays, length, numbers):
        return Ran(shared, arrays, length)

    exact_key = type(call), call, choice, identity(numbers), *forms
    exact = cache.plans.get(exact_key)
    generation = cache.generation
    if exact is None and shared is None and not log.events:
        shared = _plan_shared(call, arrays, shared_forms, capacity(length), numbers, choice)
        if shared is not None and shared.run(arrays, length, numbers):
            cache.counts["hits"] -= 1  # making its primitive has been counted
            cache.remember_plan(shared_key, shared, generation, len(arrays))
            return Ran(shared, arrays, length)
    if exact is None:
        problem = _problem(call, [MemoryDesc.of(array) for array in arrays], numbers)
        exact = ExactPlan(Primitive(choice.engine.primitive_desc(*problem)))
        if not log.events:  # else each call logs its creation, a cache hit included
            cache.remember_plan(exact_key, exact, generation, len(arrays))
    else:
        cache.counts["hits"] += 1
    exact.run(arrays)
    return None


class _RowForm(NamedTuple):
    """A dense array but for its last extent."""

    leading_dims: tuple[int, ...]
    dtype: np.dtype


def _plan_shared(
    call: Call,
    arrays: Sequence[np.ndarray],
    forms: Sequence[Any],
    length: int,
    numbers: Numbers,
    choice: engines.Choice,
) -> SharedPlan | None:
    stretched = {place for place, form in enumerate(forms) if isinstance(form, _RowForm)}
    try:
        mds = [
            MemoryDesc((*form.leading_dims, length), form.dtype)
            if place in stretched
            else MemoryDesc.of(arrays[place])
            for place, form in enumerate(forms)
        ]
        pd = _native_pd(choice.engine, _problem(call, mds, numbers))
    except PrimError:  # the exact problem raises it again, with the caller's own dims
        return None
    if pd is None:
        return None
    runner = runner_of(Primitive(pd))
    assert isinstance(runner, NativeRunner)
    assert _are_equal(runner.numbers[1:], numbers), "the planner orders the numbers otherwise"
    if not stretched <= runner.shrinks:
        return None
    return SharedPlan(
        runner.run, pd.scratch_bytes, choice, runner.is_small, length, frozenset(stretched)
    )


def _native_pd(engine: Engine, problem: Problem) -> Any:
    """The first implementation's pd, if that is a native built-in and accepts."""
    entries = registry.entries(type(problem.desc))
    if entries and issubclass(entries[0].cls, NativeImplementation):
        return Dispatch(engine, *problem).first(entries[:1])
    return None


def _are_equal(planned: Numbers, given: Numbers) -> bool:
    return all(a == b or math.isnan(b) for a, b in zip(planned, given, strict=True))
