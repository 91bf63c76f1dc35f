"""A pytest plugin: prim sees the tier $BOCHS_TIER, and its machine code runs in Bochs."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from machine import Machine, exit_without_teardown

from prim.codegen.compiler import parallel, python_launcher, target
from prim.codegen.compiler.launcher import launcher
from prim.codegen.elements import sites
from prim.codegen.vector import x86
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value
from prim.engine import isa
from prim.engine.tiers import TIERS

_TIER = os.environ["BOCHS_TIER"]
_MODEL = "skylake-avx512" if _TIER == "avx512_core" else "sapphirerapids"
_machine = Machine(_MODEL)
_interpreter = target.interpreter()
_load_natively = target.load
_to_bfloat16 = x86.to_bfloat16


def _load(code: bytes, symbol: str) -> int:
    address = _load_natively(code, symbol)
    _machine.share(address)
    return address


def _sharing_launcher(program: np.ndarray, *, runs_stages: bool) -> Callable[[list[Any]], Any]:
    """The launcher binds the arguments natively, and then each kernel runs in the machine."""
    bind = launcher(program, runs_stages=runs_stages)

    def bind_and_share(launch: list[Any]) -> Any:
        bound = bind(launch)
        for array in launch:
            if isinstance(array, np.ndarray):
                start, stop = np.lib.array_utils.byte_bounds(array)
                _machine.share(start, stop - start)
        return bound

    return bind_and_share


def _run_kernel(kernel: int, values: int, items: int, *numbers: int) -> int:
    _machine.share(values)
    _machine.share(items)
    return _machine.call(kernel, values, items, *numbers)


def _to_bfloat16_singly(x: Value) -> Value:
    """Bochs fills both halves of vcvtne2ps2bf16's result from one operand."""
    return Value.join(map(_to_bfloat16, x.split()))


def _gather_singly(first: Pointer, byte_offsets: Value) -> Value:
    """Bochs takes a gather whose indices are in zmm16 or above for an undefined instruction."""
    lanes = byte_offsets.lanes
    found = Pointer.stack(first.vector, lanes, first.data_type)
    for lane in range(lanes):
        element = (first.cast("u8") + byte_offsets.lane(lane)).cast(first.data_type)
        found.write(lane, element.read(0, 0))
    return found.read(0, lanes)


target.interpreter = lambda: (*_interpreter, "in Bochs")  # keeps its kernels apart in the cache
x86.to_bfloat16 = _to_bfloat16_singly
sites.gather = _gather_singly
# With AMD's mark, the bf16 tier multiplies pairs. Without it, its attention is avx512_core's.
isa.host = lambda: (_MODEL, frozenset({*TIERS[_TIER].features, "sse4a"}))
isa.request_tiles = lambda: None
target.load = _load
parallel.launcher = python_launcher.python_launcher
python_launcher.launcher = _sharing_launcher
python_launcher._Kernel = lambda kernel: functools.partial(_run_kernel, kernel)
parallel._team_size = lambda stage, threads: 1  # one CPU takes the threads' shares in turn


def pytest_sessionfinish(exitstatus: int) -> None:
    atexit.register(exit_without_teardown, int(exitstatus))
