"""Emits the launcher's code that takes the thread pool, or does without it while it is slow.

When other processes have the cores, a launch can wait whole time slices for a thread that is not
running. So each launch compares its duration with the sum of its threads' working times, which is
what one thread would have needed. If the launch took longer than that, the pool is left alone for
thirty times the difference, so waiting costs at most a thirtieth of the time. `quiet_until` is the
moment at which the pool is tried again. A launch that saves time moves it earlier.
"""

import time
from typing import Any

from llvmlite import ir

from prim.codegen.compiler.native import WORD, call
from prim.codegen.vector.control import Var, when
from prim.codegen.vector.emitter import I32, I64, POINTER, VOID, builder
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, maximum, minimum
from prim.engine.pool import SharedState

_QUIET_PER_LOSS = 30
_MOST_CREDIT = 100_000_000  # nanoseconds: enough that waking or starting the threads is forgiven
_LONGEST_QUIET = 300_000_000

_PARALLEL_FOR = ir.FunctionType(VOID, [POINTER] * 5 + [I64, I64, I32])
_GET_COUNT = ir.FunctionType(I32, [])
_SET_COUNT = ir.FunctionType(VOID, [I32])
_CLOCK = ir.FunctionType(I32, [I32, POINTER])


class Team:
    """Emits code that works on the pool's `SharedState`."""

    def __init__(self, state: Pointer) -> None:
        self._state = state

    def _field(self, name: str) -> Pointer:
        return self._state + getattr(SharedState, name).offset // 8

    def now(self) -> Value:
        """Nanoseconds; always 0 on a platform without `clock_gettime`."""
        timespec = Pointer.stack(WORD, 2)
        if hasattr(time, "clock_gettime"):
            call(self._field("clock")[0], _CLOCK, I32(time.CLOCK_MONOTONIC), timespec.address)
        return timespec[0] * 10**9 + timespec[1]

    def acquire(self, threads: Value) -> Value:
        """Whether this launch now has the pool. It does not wait for it."""
        was_busy = Var(1)
        with when(threads > 1), when(self.now() >= self._field("quiet_until")[0]):
            busy = self._field("busy").address
            was_busy.value = Value(builder().atomic_rmw("xchg", busy, I64(1), "acquire"))
        return was_busy.value == 0

    def run(self, work: ir.Function, arguments: list[Any], threads: Value) -> None:
        # The pool overwrites what numba.set_num_threads has set. It is 0 while unset.
        numbas_count = Value(call(self._field("get_num_threads")[0], _GET_COUNT))
        function = builder().bitcast(work, POINTER)
        inner_dimensions = I64(0)
        arrays = I64(1)
        call(
            self._field("parallel_for")[0],
            _PARALLEL_FOR,
            *(function, *arguments, inner_dimensions, arrays, threads.to(I32).ir),
        )
        call(self._field("set_num_threads")[0], _SET_COUNT, maximum(numbas_count, 0).ir)

    def release(self, started: Value, time_alone: Value) -> None:
        now = self.now()
        loss = (now - started) - time_alone
        before = maximum(self._field("quiet_until")[0], now - _MOST_CREDIT)
        self._field("quiet_until")[0] = minimum(
            before + loss * _QUIET_PER_LOSS, now + _LONGEST_QUIET
        )
        builder().atomic_rmw("xchg", self._field("busy").address, I64(0), "release")
