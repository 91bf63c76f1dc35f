"""Binds compiled kernels to their values and to the thread pool."""

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.impl.jit import pool
from prim.impl.jit.kernel import CompiledKernel
from prim.impl.jit.launcher import HEADER, launcher
from prim.impl.jit.work import WORK_PER_THREAD, count_workers

_BUSY = ctypes.addressof(pool.busy)


def pack_stage(
    kernel: CompiledKernel,
    values: Mapping[str, Any],
    tasks: int,
    workers: int,
    threads: int,
    work: float,
) -> bytes:
    """One stage of a program: `tasks` tasks in `workers` shares."""
    team = 1
    parallel_for = 0
    shared = pool.get_pool() if workers > 1 else None
    if shared and work >= 2 * WORK_PER_THREAD[shared.layer]:
        # OpenMP ends and restarts threads when a team shrinks and grows, so keep it whole.
        team = min(threads if shared.layer == "omp" else workers, shared.size)
        parallel_for = shared.parallel_for
    words = list(map(values.__getitem__, kernel.parameters))
    for place in kernel.tables:  # a table goes to the end, and its word says where
        words += words[place]
        words[place] = len(words) - len(words[place])
    header = kernel.address, tasks, workers, team, parallel_for, _BUSY, HEADER + len(words)
    return struct.pack(f"{HEADER}q{kernel.codes}{len(words) - len(kernel.codes)}q", *header, *words)


def program(stages: Sequence[bytes]) -> Callable[[Any], int]:
    """A function of a tuple of ndarrays that runs the stages in order, until one fails."""
    return functools.partial(launcher(), struct.pack("q", len(stages)) + b"".join(stages))


def parallel(
    kernel: CompiledKernel, tasks: int, *, threads: int, work: float, **values: Any
) -> Callable[..., None]:
    """Prepare `kernel` to run its tasks on up to `threads` threads, with these values.

    `work` is about the number of elements; small work stays on the calling thread. The result
    is called with the kernel's NumPy arrays. `Frame.worker` stays below `threads`.
    """
    if not isinstance(kernel, CompiledKernel):
        raise InvalidArguments(f"kernel: expected a result of Kernel.compile, got {kernel!r}")
    if values.keys() != kernel.parameters.keys():
        raise InvalidArguments(
            f"values: the kernel reads {sorted(kernel.parameters)}, got {sorted(values)}"
        )
    check = {"integer": checks.integer, "real": checks.real, "table": checks.integers}
    values = {name: check[kind](name, values[name]) for name, kind in kernel.parameters.items()}
    tasks = checks.integer("tasks", tasks)
    threads = checks.integer("threads", threads)
    if tasks < 0 or threads < 1:
        raise InvalidArguments(
            f"tasks, threads: expected at least 0 and 1, got {tasks} and {threads}"
        )
    workers = count_workers(threads, tasks, checks.finite("work", work))
    run = program([pack_stage(kernel, values, tasks, workers, threads, work)] if tasks else [])

    def launch(*arrays: np.ndarray) -> None:
        if len(arrays) < kernel.array_count or not all(isinstance(a, np.ndarray) for a in arrays):
            raise InvalidArguments(
                f"arrays: expected {kernel.array_count} NumPy arrays (such as memory.raw()), "
                f"got {[type(array).__name__ for array in arrays]}"
            )
        if run(arrays):
            raise InvalidArguments("the kernel rejected its data")

    return launch
