"""Binds compiled kernels to their values and to the thread pool."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.codegen.compiler.kernel import CompiledKernel
from prim.codegen.compiler.launcher import launcher
from prim.codegen.compiler.program import StageHeader, bits_of, write_program
from prim.codegen.compiler.python_launcher import python_launcher
from prim.codegen.compiler.work import WORK_PER_THREAD, count_workers
from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.sizes import Trace, minimum
from prim.engine import pool
from prim.engine.runner import Range


class CompiledStage(NamedTuple):
    kernel: CompiledKernel
    values: dict[str, Any]
    tasks: int
    workers: int
    work: int


def link(
    stages: Sequence[CompiledStage],
    threads: int,
    ranges: Sequence[Range] = (),
    trace: Trace | None = None,
    scratch_bytes: int = 0,
) -> Callable[[list[Any]], int]:
    """A function of a launch that runs the stages until one fails."""
    words: list[Any] = []
    shared = None
    for stage in stages:
        values = _value_words(stage)
        team = _team_size(stage, threads)
        least_work = 0
        if team > 1:
            shared = pool.get_pool()
            least_work = _least_work(shared)
        size = len(StageHeader._fields) + len(values)
        words += StageHeader(
            stage.kernel.address, stage.tasks, stage.workers, team, least_work, size
        )
        words += values
    program = write_program(words, ranges, trace, scratch_bytes)
    return python_launcher(program) if shared and shared.layer == "python" else launcher(program)


def _value_words(stage: CompiledStage) -> list[Any]:
    """The tables go to the end, and a table's own word says where."""
    parameters = stage.kernel.parameters
    words: list[Any] = []
    tables: list[Any] = []
    for name, kind in parameters.items():
        value = stage.values[name]
        if kind == "table":
            words.append(len(parameters) + len(tables))
            tables += value
        else:
            words.append(bits_of(value) if kind == "real" else value)
    return words + tables


def _least_work(shared: pool.Pool | None) -> int:
    """The least that is worth a second thread."""
    return 2 * WORK_PER_THREAD[shared.layer] if shared else 0


def _team_size(stage: CompiledStage, threads: int) -> int:
    shared = pool.get_pool() if stage.workers > 1 and stage.work else None
    if shared is None or stage.work < _least_work(shared):
        return 1
    # OpenMP ends and restarts threads when a team shrinks and grows, so keep it whole.
    return minimum(threads if shared.layer == "omp" else stage.workers, shared.size)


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
    elements = int(checks.finite("work", work))
    stage = CompiledStage(kernel, values, tasks, count_workers(threads, tasks, elements), elements)
    run = link([stage] if tasks else [], threads)

    def launch(*arrays: np.ndarray) -> None:
        if len(arrays) < kernel.array_count or not all(isinstance(a, np.ndarray) for a in arrays):
            raise InvalidArguments(
                f"arrays: expected {kernel.array_count} NumPy arrays (such as memory.raw()), "
                f"got {[type(array).__name__ for array in arrays]}"
            )
        if run(list(arrays)):
            raise InvalidArguments("the kernel rejected its data")

    return launch
