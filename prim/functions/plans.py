"""Finds the primitive for a call, and runs it on arrays that the function has vetted."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.engine import cache, log
from prim.engine.engine import Engine
from prim.engine.implementation import ArrayRunner
from prim.engine.primitive import Primitive

Describe = Callable[..., OpDesc[Any]]

_chosen: ContextVar[Engine | None] = ContextVar("engine", default=None)
default_engine = functools.cache(Engine)


@contextlib.contextmanager
def using(engine: Engine) -> Iterator[Engine]:
    """Run the functions on `engine`, in this thread or task."""
    if not isinstance(engine, Engine):
        raise InvalidArguments(f"engine: expected an Engine, got {engine!r}")
    token = _chosen.set(engine)
    try:
        yield engine
    finally:
        _chosen.reset(token)


chosen_engine = _chosen.get
_BYTES = np.dtype(np.uint8)
_new_array: Callable[..., np.ndarray] = np.ndarray


class Plan:
    """A primitive, ready to run on arrays of one signature."""

    __slots__ = ("_native", "_primitive", "_scratch_bytes", "new_result")

    def __init__(self, desc: OpDesc[Any], result: np.ndarray) -> None:
        pd = (_chosen.get() or default_engine()).primitive_desc(desc)
        self._primitive = Primitive(pd)
        self._scratch_bytes = pd.scratch_bytes
        layout = result.shape, result.dtype, None, 0, result.strides
        self.new_result = functools.partial(_new_array, *layout)
        """Makes an empty array like the last argument, which must be a dense one."""
        runner = self._primitive._runner
        self._native = runner.run if isinstance(runner, ArrayRunner) and not log.events else None

    def run(self, *arrays: np.ndarray) -> None:
        """The arrays come in the pd's order.

        The outputs must be writable, and apart from the inputs or exactly one of them.
        """
        # Native code only reports that values are bad; the checked path says which.
        if self._native is None or self._native((*arrays, np.empty(self._scratch_bytes, _BYTES))):
            remaining = iter(arrays)
            arguments = {
                name: [next(remaining) for _ in md] if isinstance(md, tuple) else next(remaining)
                for name, md in self._primitive.pd._arguments.items()
            }
            self._primitive.execute(**arguments)


def find_plan(key: Hashable) -> Plan | None:
    try:
        plan = cache.plans.get(key)
    except TypeError:  # an unhashable option, such as a 0-d array
        return None
    if plan is not None:
        cache.counts["hits"] += 1
    return plan


def make_plan(
    key: Hashable, describe: Describe, options: tuple[Any, ...], arrays: Sequence[np.ndarray]
) -> Plan:
    generation = cache.generation
    mds = [MemoryDesc.of(arrays[0])]
    for before, array in itertools.pairwise(arrays):
        same = (before.shape, before.strides, before.dtype) == (
            array.shape,
            array.strides,
            array.dtype,
        )
        mds.append(mds[-1] if same else MemoryDesc.of(array))
    plan = Plan(describe(mds, *options), arrays[-1])
    if not log.events:  # each call logs its creation, a cache hit included
        try:
            cache.remember_plan(key, plan, generation)
        except TypeError:
            return plan
    return plan


def run(describe: Describe, options: tuple[Any, ...], *arrays: np.ndarray) -> None:
    """Execute `describe(mds, *options)` on the arrays."""
    # The types are in the key because True, 1 and 1.0 are equal but not equally valid.
    key: tuple[Any, ...] = (describe, _chosen.get(), options, *map(type, options))
    for array in arrays:
        key += array.shape, array.strides, array.dtype
    (find_plan(key) or make_plan(key, describe, options, arrays)).run(*arrays)
