"""Runs a program's stages from Python, on `python_pool`. `stages` does it in native code."""

import ctypes
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from prim.codegen.compiler.launcher import launcher
from prim.codegen.compiler.program import Header, StageHeader
from prim.engine.python_pool import run_shares

# As `frame.KERNEL_TYPE`. ctypes releases the GIL for the call.
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3)


def python_launcher(program: np.ndarray) -> Callable[[list[Any]], int]:
    """As `launcher`."""
    bind = launcher(program, runs_stages=False)
    header = _read(Header, program)
    end = header.end - header.record

    def run(launch: list[Any]) -> int:
        bound = bind(launch)
        if isinstance(bound, int):
            return bound
        record = np.frombuffer(bound, np.int64)
        position = header.first_stage
        reported_work = math.inf
        while position < end:
            stage = _read(StageHeader, record[position:])
            share = functools.partial(_share, stage, record[position + len(stage) :], record[end:])
            threads = stage.threads if reported_work >= stage.least_work else 1
            status = functools.reduce(operator.or_, run_shares(share, stage.workers, threads))
            if status > 0:
                return status
            if status < 0:
                reported_work = -status
            position += stage.words
        return 0

    return run


def _read(record_type: Any, words: np.ndarray) -> Any:
    return record_type(*words[: len(record_type._fields)].tolist())


def _share(stage: StageHeader, values: np.ndarray, items: np.ndarray, worker: int) -> int:
    first_task = stage.tasks * worker // stage.workers
    last_task = stage.tasks * (worker + 1) // stage.workers
    kernel = _Kernel(stage.kernel)
    return kernel(values.ctypes.data, items.ctypes.data, first_task, last_task, worker)
