"""Finds the primitive for a call, and runs it on arrays that the function has vetted."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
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


def chosen_engine() -> Engine | None:
    return _chosen.get()


class _Plan:
    __slots__ = ("native", "primitive", "scratch_bytes")

    def __init__(self, desc: OpDesc[Any]) -> None:
        pd = (_chosen.get() or default_engine()).primitive_desc(desc)
        self.primitive, self.scratch_bytes = Primitive(pd), pd.scratch_bytes
        runner = self.primitive._runner
        self.native = runner.run if isinstance(runner, ArrayRunner) and not log.events else None

    def run_checked(self, arrays: tuple[np.ndarray, ...]) -> None:
        remaining = iter(arrays)
        self.primitive.execute(
            **{
                name: [next(remaining) for _ in md] if isinstance(md, tuple) else next(remaining)
                for name, md in self.primitive.pd._arguments.items()
            }
        )


def run(
    describe: Callable[..., OpDesc[Any]], options: tuple[Any, ...], *arrays: np.ndarray
) -> None:
    """Execute `describe(mds, *options)` on the arrays, which come in the pd's order.

    The outputs must be writable, and apart from the inputs or exactly one of them.
    """
    # The types are in the key because True, 1 and 1.0 are equal but not equally valid.
    key: Hashable = (describe, _chosen.get(), options, *map(type, options))
    for array in arrays:
        key += array.shape, array.strides, array.dtype  # type: ignore[operator]
    try:
        plan = cache.plans.get(key)
    except TypeError:  # an unhashable option, such as a 0-d array
        plan = key = None
    if plan is None:
        generation = cache.generation
        plan = _Plan(describe([MemoryDesc.of(array) for array in arrays], *options))
        if key is not None and not log.events:
            cache.remember_plan(key, plan, generation)
    else:
        cache.counts["hits"] += 1
    # Native code only reports that values are bad; the checked path says which.
    if plan.native is None or plan.native((*arrays, np.empty(plan.scratch_bytes, np.uint8))):
        plan.run_checked(arrays)
