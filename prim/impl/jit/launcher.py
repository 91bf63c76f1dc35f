"""The native function that runs a list of stages, each on the pool or on the calling thread."""

import ctypes
import functools
from typing import Any

from llvmlite import ir

from prim.desc.data_type import DataType
from prim.desc.locks import setup_lock
from prim.impl.jit import sources
from prim.impl.jit.frame import KERNEL_TYPE, WORD
from prim.impl.jit.kernel import load_or_compile
from prim.impl.vector.control import Var, either, loop, when
from prim.impl.vector.emitter import I32, I64, POINTER, VOID, builder, emitting
from prim.impl.vector.pointer import Pointer
from prim.impl.vector.value import Value, as_value

# A program is a count and then the stages. A stage is these words, then its kernel's values.
KERNEL, TASKS, WORKERS, THREADS, PARALLEL_FOR, BUSY, WORDS, HEADER = range(8)

_STAGE, _ARRAYS, _STATUS = range(3)  # the job that the threads share
_FIRST_ITEM = tuple.__basicsize__ // 8
_WORK_TYPE = ir.FunctionType(VOID, [POINTER] * 4)
_PARALLEL_FOR_TYPE = ir.FunctionType(VOID, [POINTER] * 5 + [I64, I64, I32])


@functools.cache
def launcher() -> Any:
    """status = launcher()(program, tuple of ndarrays). It runs without the GIL."""
    with setup_lock:
        address, _ = load_or_compile(sources.fingerprint(_trace), "portable", _trace)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.py_object)(address)


def _words(address: Any) -> Pointer:
    return Pointer(address, DataType.s64, WORD)


def _call(address: Value, function_type: ir.FunctionType, *arguments: Any) -> Any:
    return builder().call(builder().inttoptr(address.ir, function_type.as_pointer()), arguments)


def _trace(symbol: str) -> tuple[str, None]:
    module = ir.Module()
    work = ir.Function(module, _WORK_TYPE, f"{symbol}_work")
    work.linkage = "internal"
    with emitting(work, "portable"):
        _emit_work(*map(_words, work.args))
    launch = ir.Function(module, ir.FunctionType(I64, [POINTER, POINTER]), symbol)
    with emitting(launch, "portable"):
        _emit_launch(work, *map(_words, launch.args))
    return str(module), None


def _emit_work(cursor: Pointer, count: Pointer, _steps: Pointer, job: Pointer) -> None:
    """Numba hands each thread a range of a pretended byte array at address 1: the workers."""
    stage = Pointer.at(job[_STAGE], DataType.s64, WORD)
    arrays = Pointer.at(job[_ARRAYS], DataType.s64, WORD)
    for worker in loop(cursor[0] - 1, cursor[0] - 1 + count[0]):
        first, last = (stage[TASKS] * (worker + step) // stage[WORKERS] for step in (0, 1))
        values = (stage + HEADER).address
        status = _call(
            stage[KERNEL], KERNEL_TYPE, values, arrays.address, first.ir, last.ir, worker.ir
        )
        with when(Value(status) != 0):
            builder().atomic_rmw("or", (job + _STATUS).address, status, "monotonic")
    builder().ret_void()


def _emit_launch(work: ir.Function, program: Pointer, arrays: Pointer) -> None:
    b = builder()
    job, cursor, count, steps = (Pointer.stack(WORD, 4) for _ in range(4))
    job[_ARRAYS] = (arrays + _FIRST_ITEM).as_integer()
    cursor[0] = 1
    steps[0] = 1
    position = Var(1)
    for _ in loop(0, program[0]):
        stage = program + position.value
        position.value += stage[WORDS]
        job[_STAGE] = stage.as_integer()
        count[0] = stage[WORKERS]
        busy = b.inttoptr(stage[BUSY].ir, I64.as_pointer())
        has_pool = Var(as_value(0) != 0)
        with when(stage[THREADS] > 1):
            has_pool.value = Value(b.atomic_rmw("xchg", busy, I64(1), "acquire")) == 0
        shared = [pointer.address for pointer in (cursor, count, steps, job)]
        with either(has_pool.value) as (then, otherwise):
            with then:
                function = b.bitcast(work, POINTER)
                threads = stage[THREADS].to(I32).ir
                arguments = function, *shared, I64(0), I64(1), threads
                _call(stage[PARALLEL_FOR], _PARALLEL_FOR_TYPE, *arguments)
                b.atomic_rmw("xchg", busy, I64(0), "release")
            with otherwise:
                b.call(work, shared)
        with when(job[_STATUS] != 0):
            b.ret(job[_STATUS].ir)
    b.ret(I64(0))
