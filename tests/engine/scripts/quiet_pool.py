"""A launch whose threads come late makes the next ones do without them."""

import ctypes
import time

from common import check

from prim.engine import pool

check()
ParallelFor = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 7, ctypes.c_int)
real = ParallelFor(pool.state.parallel_for)
launches = []


@ParallelFor
def late(*arguments):
    time.sleep(1)
    real(*arguments)
    launches.append(time.monotonic_ns())


pool.state.parallel_for = ctypes.cast(late, ctypes.c_void_p).value
pool.state.quiet_until = 0
check()
assert len(launches) == 1
assert pool.state.quiet_until > launches[0]

pool.state.quiet_until = time.monotonic_ns() + 10**11
check()
assert len(launches) == 1
pool.state.quiet_until = time.monotonic_ns()
check()
assert len(launches) == 2
