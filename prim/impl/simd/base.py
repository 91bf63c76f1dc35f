"""What the SIMD implementations share: a plan is a list of kernel stages."""

import functools
import importlib
from typing import Any, NamedTuple

from prim.desc.errors import Unimplemented
from prim.desc.primitive_desc import EngineLike
from prim.engine import environment
from prim.engine.implementation import ArrayRunner, Implementation

LAYOUTS = frozenset({"strided", "blocked", "scratchpad"})


class Stage(NamedTuple):
    kernel: str
    """The module under `kernels` and the kernel in it, as "module.name"."""
    options: tuple[Any, ...]
    values: dict[str, Any]
    tasks: int = 1
    workers: int = 1
    work: float = 0


class Simd(Implementation):
    name = "simd"
    priority = 100

    def __init__(self, pd: Any) -> None:
        super().__init__(pd)
        if environment.jit_disabled():
            raise Unimplemented("NUMBA_DISABLE_JIT is set")
        self.tier = pd.engine.isa
        self.threads = pd.engine.threads
        self.slots: dict[str, int] = {}
        """The place of each argument's first array in a launch."""
        self.scratch_slot = 0
        for name, argument in pd._arguments.items():
            self.slots[name] = self.scratch_slot
            for md in argument if isinstance(argument, tuple) else (argument,):
                self.scratch_slot += 1
                if not md.nbytes:
                    raise Unimplemented(f"{name} has no elements")
        self.stages = self.plan()

    @classmethod
    def name_on(cls, engine: EngineLike) -> str:
        return f"simd:{engine.isa}"

    def plan(self) -> list[Stage]:
        raise NotImplementedError

    def reserve(self, nbytes: int) -> int:
        """Kernels address the scratchpad by offset, so their pieces have no names."""
        return self.pd._reserve(nbytes)

    def build(self) -> ArrayRunner:
        parallel = _module("prim.impl.jit.parallel")
        packed = []
        for name, options, values, tasks, workers, work in self.stages:
            compiled = find_kernel(name).compile(self.tier, *options)
            packed.append(parallel.pack_stage(compiled, values, tasks, workers, self.threads, work))
        return ArrayRunner(parallel.program(packed))


_module = functools.cache(importlib.import_module)


@functools.cache
def find_kernel(name: str) -> Any:
    module, _, kernel = name.partition(".")
    return getattr(_module(f"prim.impl.simd.kernels.{module}"), kernel)


def require_s32(what: str, count: int) -> None:
    if count >= 2**31 - 64:
        raise Unimplemented(f"{what}, {count}, does not fit the 32-bit lanes that index it")
