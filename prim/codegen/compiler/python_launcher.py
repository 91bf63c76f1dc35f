"""Runs a program's stages from Python, on `python_pool`. `launcher` does it in native code."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from prim.codegen.compiler.object_layout import FIRST_ITEM
from prim.engine.python_pool import run_shares

Launch = tuple[Any, ...]

# As `frame.KERNEL_TYPE`. ctypes releases the GIL for the call.
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3)


class PackedStage(NamedTuple):
    """The words of `launcher`'s stage header, in its order, and then the kernel's values."""

    kernel: int
    tasks: int
    workers: int
    threads: int
    least_work: int
    values: bytes


def python_launcher(
    check_ranges: Callable[[Launch], int], stages: Sequence[PackedStage]
) -> Callable[[Launch], int]:
    """A function that runs the stages on a tuple of arrays and floats, and gives their status."""

    def run(launch: Launch) -> int:
        if status := check_ranges(launch):
            return status
        reported_work = math.inf
        for stage in stages:
            share = functools.partial(_run_share, stage, launch)
            if stage.threads > 1 and reported_work >= stage.least_work:
                statuses = run_shares(share, stage.workers, stage.threads)
            else:
                statuses = list(map(share, range(stage.workers)))
            status = functools.reduce(operator.or_, statuses)
            if status > 0:
                return status
            if status < 0:
                reported_work = -status
        return 0

    return run


def _run_share(stage: PackedStage, launch: Launch, worker: int) -> int:
    first_task = stage.tasks * worker // stage.workers
    last_task = stage.tasks * (worker + 1) // stage.workers
    items = id(launch) + 8 * FIRST_ITEM
    return _Kernel(stage.kernel)(stage.values, items, first_task, last_task, worker)
