"""Binds compiled kernels to their values and to the thread pool."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.codegen.compiler.kernel import CompiledKernel
from prim.codegen.compiler.launcher import STAGE_HEADER, launcher
from prim.codegen.compiler.python_launcher import PackedStage, python_launcher
from prim.codegen.planning.work import WORK_PER_THREAD, count_workers
from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.engine import pool


class Range(NamedTuple):
    """The launch fails, before any stage runs, if the number in this slot is outside it."""

    slot: int
    low: float
    high: float


class CompiledStage(NamedTuple):
    kernel: CompiledKernel
    values: dict[str, Any]
    tasks: int
    workers: int
    work: float


def program(
    stages: Sequence[CompiledStage], threads: int, ranges: Sequence[Range] = ()
) -> Callable[[tuple[Any, ...]], int]:
    """A function of a launch that runs the stages until one fails."""
    packed = [_packed(stage, threads) for stage in stages]
    shared = pool.get_pool() if any(stage.threads > 1 for stage in packed) else None
    if shared and shared.layer == "python":
        return python_launcher(_native_program(ranges, []), packed)
    return _native_program(ranges, packed)


def _native_program(
    ranges: Sequence[Range], stages: Sequence[PackedStage]
) -> Callable[[tuple[Any, ...]], int]:
    parts = [struct.pack("3q", ctypes.addressof(pool.state), len(ranges), len(stages))]
    parts += [struct.pack("qdd", *each) for each in ranges]
    for stage in stages:
        words = STAGE_HEADER + len(stage.values) // 8
        parts += struct.pack(f"{STAGE_HEADER}q", *stage[:-1], words), stage.values
    return launcher(b"".join(parts))


def _packed(stage: CompiledStage, threads: int) -> PackedStage:
    kernel = stage.kernel
    words = [stage.values[name] for name in kernel.parameters]
    for place in kernel.tables:  # a table goes to the end, and its word says where
        table = words[place]
        words[place] = len(words)
        words += table
    values = struct.pack(f"{kernel.codes}{len(words) - len(kernel.codes)}q", *words)
    team = _team_size(stage, threads)
    least_work = _least_work(pool.get_pool()) if team > 1 else 0
    return PackedStage(kernel.address, stage.tasks, stage.workers, team, least_work, values)


def _least_work(shared: pool.Pool | None) -> int:
    """The least that is worth a second thread."""
    return 2 * WORK_PER_THREAD[shared.layer] if shared else 0


def _team_size(stage: CompiledStage, threads: int) -> int:
    shared = pool.get_pool() if stage.workers > 1 and stage.work else None
    if shared is None or stage.work < _least_work(shared):
        return 1
    # OpenMP ends and restarts threads when a team shrinks and grows, so keep it whole.
    return min(threads if shared.layer == "omp" else stage.workers, shared.size)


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
    check: dict[str, Any] = {
        "integer": checks.integer,
        "real": checks.real,
        "table": checks.integers,
    }
    values = {name: check[kind](name, values[name]) for name, kind in kernel.parameters.items()}
    tasks = checks.integer("tasks", tasks)
    threads = checks.integer("threads", threads)
    if tasks < 0 or threads < 1:
        raise InvalidArguments(
            f"tasks, threads: expected at least 0 and 1, got {tasks} and {threads}"
        )
    workers = count_workers(threads, tasks, checks.finite("work", work))
    stage = CompiledStage(kernel, values, tasks, workers, work)
    run = program([stage] if tasks else [], threads)

    def launch(*arrays: np.ndarray) -> None:
        if len(arrays) < kernel.array_count or not all(isinstance(a, np.ndarray) for a in arrays):
            raise InvalidArguments(
                f"arrays: expected {kernel.array_count} NumPy arrays (such as memory.raw()), "
                f"got {[type(array).__name__ for array in arrays]}"
            )
        if run(arrays):
            raise InvalidArguments("the kernel rejected its data")

    return launch
