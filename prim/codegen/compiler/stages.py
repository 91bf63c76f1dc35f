"""Emits the launcher's second half, which runs the stages on the pool or on the calling thread."""

from llvmlite import ir

from prim.codegen.compiler.frame import KERNEL_TYPE
from prim.codegen.compiler.native import WORD, call, read_record, words_at
from prim.codegen.compiler.program import StageHeader
from prim.codegen.compiler.team import Team
from prim.codegen.vector.control import Var, either, loop, loop_while, when
from prim.codegen.vector.emitter import POINTER, VOID, builder, emitting
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, maximum, where
from prim.desc.data_type import DataType

# The job that the threads share.
_STAGE, _ITEMS, _STATUS, _TEAM, _TIME_SPENT, _JOB_WORDS = range(6)


def emit_worker(module: ir.Module, name: str) -> ir.Function:
    """It runs some of the workers' shares. Its signature is that of a NumPy ufunc's inner loop.

    Numba's pool splits an array between its threads, and tells each the address and the length
    of its part. The launch describes an array of one byte per worker, at address 1, so a part's
    address less 1 is the number of its first worker. The array itself is never read.
    """
    function = ir.Function(module, ir.FunctionType(VOID, [POINTER] * 4), name)
    function.linkage = "internal"
    function.attributes.add("nounwind")
    with emitting(function, "portable"):
        start, count, _steps, job = (Pointer(each, DataType.s64, WORD) for each in function.args)
        _emit_shares(job, start[0] - 1, count[0])
        builder().ret_void()
    return function


def _emit_shares(job: Pointer, first_worker: Value, workers: Value) -> None:
    stage = read_record(StageHeader, words_at(job[_STAGE]))
    values = words_at(job[_STAGE]) + len(stage)
    team = Team(words_at(job[_TEAM]))
    is_timed = job[_TEAM] != 0
    started = Var(0)
    with when(is_timed):
        started.value = team.now()
    for worker in loop(first_worker, first_worker + workers):
        first_task = stage.tasks * worker // stage.workers
        last_task = stage.tasks * (worker + 1) // stage.workers
        arguments = values.address, words_at(job[_ITEMS]).address
        status = call(stage.kernel, KERNEL_TYPE, *arguments, first_task.ir, last_task.ir, worker.ir)
        with when(Value(status) != 0):
            builder().atomic_rmw("or", (job + _STATUS).address, status, "monotonic")
    with when(is_timed):
        spent = team.now() - started.value
        builder().atomic_rmw("add", (job + _TIME_SPENT).address, spent.ir, "monotonic")


def emit_stages(
    worker: ir.Function, record: Pointer, start: Value, end: Value, pool_state: Pointer
) -> Value:
    """Run the record's stages until one fails, and give the status. The items follow its end."""
    job = Pointer.stack(WORD, _JOB_WORDS)
    job[_ITEMS] = (record + end).as_integer()
    position = Var(start)
    reported_work = Var(2**63 - 1)
    for _ in loop_while(lambda: (position.value < end) & (job[_STATUS] <= 0)):
        stage = read_record(StageHeader, record + position.value)
        job[_STAGE] = (record + position.value).as_integer()
        job[_STATUS] = 0
        threads = where(reported_work.value < stage.least_work, 1, stage.threads)
        _emit_stage(worker, stage.workers, threads, job, pool_state)
        reported_work.value = where(job[_STATUS] < 0, -job[_STATUS], reported_work.value)
        position.value += stage.words
    return maximum(job[_STATUS], 0)


def _emit_stage(
    worker: ir.Function, workers: Value, threads: Value, job: Pointer, pool_state: Pointer
) -> None:
    start, count, steps = (Pointer.stack(WORD, 2) for _ in range(3))
    start[0] = 1
    count[0] = workers
    steps[0] = 1
    arguments = [pointer.address for pointer in (start, count, steps, job)]
    team = Team(pool_state)
    with either(team.acquire(threads)) as (then, otherwise):
        with then:
            job[_TEAM] = pool_state.as_integer()
            job[_TIME_SPENT] = 0
            started = team.now()
            team.run(worker, arguments, threads)
            team.release(started, time_alone=job[_TIME_SPENT])
        with otherwise:
            job[_TEAM] = 0
            builder().call(worker, arguments)
