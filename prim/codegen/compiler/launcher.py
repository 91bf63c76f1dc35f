"""The native function that runs a program's stages, each on the pool or on the calling thread."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from prim.codegen.compiler.builtin import builtin
from prim.codegen.compiler.frame import KERNEL_TYPE, WORD, first_field, words_at
from prim.codegen.compiler.kernel import load_function
from prim.codegen.compiler.object_layout import FIRST_ITEM, require_known_layout
from prim.codegen.compiler.team import Team, call
from prim.codegen.vector.control import Var, either, loop, when
from prim.codegen.vector.emitter import F64, I64, POINTER, VOID, builder, emitting
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, where
from prim.desc.data_type import DataType

# A program is these words, then its ranges, then its stages.
POOL_STATE, RANGE_COUNT, STAGE_COUNT, PROGRAM_HEADER = range(4)
# A range says what one of the launch's numbers must lie within.
SLOT, LOW, HIGH, RANGE_WORDS = range(4)
# A stage is these words, and then its kernel's values.
KERNEL, TASKS, WORKERS, THREADS, LEAST_WORK, WORDS, STAGE_HEADER = range(7)
# The job that the threads share.
_STAGE, _ITEMS, _STATUS, _TEAM, _TIME_SPENT, _JOB_WORDS = range(6)

_WORK_TYPE = ir.FunctionType(VOID, [POINTER] * 4)


def launcher(program: bytes) -> Callable[[tuple[Any, ...]], int]:
    """A function that runs the program on a tuple of arrays and floats, and gives its status."""
    require_known_layout()
    return builtin(load_function(trace), program)


def trace(symbol: str) -> tuple[str, None]:
    module = ir.Module()
    work = ir.Function(module, _WORK_TYPE, f"{symbol}_work")
    work.linkage = "internal"
    launch = ir.Function(module, ir.FunctionType(I64, [POINTER, POINTER]), symbol)
    for function in (work, launch):
        # Unwind tables have 32-bit relocations, on which LLVM's loader may abort under Windows.
        function.attributes.add("nounwind")
    with emitting(work, "portable"):
        _emit_work(*map(_words, work.args))
    with emitting(launch, "portable"):
        _emit_launch(work, *map(_words, launch.args))
    return str(module), None


def _words(address: Any) -> Pointer:
    return Pointer(address, DataType.s64, WORD)


def _emit_work(start: Pointer, count: Pointer, _steps: Pointer, job: Pointer) -> None:
    """Run some of the workers' shares. The signature is that of a NumPy ufunc's inner loop.

    Numba's pool splits an array between its threads, and tells each the address and the length
    of its part. The launch describes an array of one byte per worker, at address 1, so a part's
    address less 1 is the number of its first worker. The array itself is never read.
    """
    stage = words_at(job[_STAGE])
    team = Team(words_at(job[_TEAM]))
    is_timed = job[_TEAM] != 0
    started = Var(0)
    with when(is_timed):
        started.value = team.now()
    first_worker = start[0] - 1
    for worker in loop(first_worker, first_worker + count[0]):
        first_task = stage[TASKS] * worker // stage[WORKERS]
        last_task = stage[TASKS] * (worker + 1) // stage[WORKERS]
        arguments = (stage + STAGE_HEADER).address, words_at(job[_ITEMS]).address
        status = call(
            stage[KERNEL], KERNEL_TYPE, *arguments, first_task.ir, last_task.ir, worker.ir
        )
        with when(Value(status) != 0):
            builder().atomic_rmw("or", (job + _STATUS).address, status, "monotonic")
    with when(is_timed):
        spent = team.now() - started.value
        builder().atomic_rmw("add", (job + _TIME_SPENT).address, spent.ir, "monotonic")
    builder().ret_void()


def _emit_launch(work: ir.Function, program: Pointer, launch: Pointer) -> None:
    items = launch + FIRST_ITEM
    for number in loop(0, program[RANGE_COUNT]):
        limits = program + (number * RANGE_WORDS + PROGRAM_HEADER)
        value = first_field(items[limits[SLOT]]).view(F64)
        with when(~((value >= limits[LOW].view(F64)) & (value <= limits[HIGH].view(F64)))):
            builder().ret(I64(1))
    job = Pointer.stack(WORD, _JOB_WORDS)
    job[_ITEMS] = items.as_integer()
    position = Var(program[RANGE_COUNT] * RANGE_WORDS + PROGRAM_HEADER)
    reported_work = Var(2**63 - 1)
    for _ in loop(0, program[STAGE_COUNT]):
        stage = program + position.value
        position.value += stage[WORDS]
        threads = where(reported_work.value < stage[LEAST_WORK], 1, stage[THREADS])
        job[_STATUS] = 0
        _emit_stage(work, stage, threads, job, words_at(program[POOL_STATE]))
        with when(job[_STATUS] > 0):
            builder().ret(job[_STATUS].ir)
        reported_work.value = where(job[_STATUS] < 0, -job[_STATUS], reported_work.value)
    builder().ret(I64(0))


def _emit_stage(
    work: ir.Function, stage: Pointer, threads: Value, job: Pointer, pool_state: Pointer
) -> None:
    start, count, steps = (Pointer.stack(WORD, 2) for _ in range(3))
    start[0] = 1
    count[0] = stage[WORKERS]
    steps[0] = 1
    job[_STAGE] = stage.as_integer()
    arguments = [pointer.address for pointer in (start, count, steps, job)]
    team = Team(pool_state)
    with either(team.acquire(threads)) as (then, otherwise):
        with then:
            job[_TEAM] = pool_state.as_integer()
            job[_TIME_SPENT] = 0
            started = team.now()
            team.run(work, arguments, threads)
            team.release(started, time_alone=job[_TIME_SPENT])
        with otherwise:
            job[_TEAM] = 0
            builder().call(work, arguments)
