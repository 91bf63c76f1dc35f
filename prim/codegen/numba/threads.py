"""Running `prange` loops on an engine's threads."""

import contextlib
from collections.abc import Iterator

import numba

from prim.engine import pool


@contextlib.contextmanager
def prange_threads(count: int) -> Iterator[int]:
    """Within it, `prange` loops called from this thread use up to `count` threads.

    It gives the number that they get. If that is 1, call a function without `parallel=True`:
    threads may be unsafe, as in some forked children, or on the workqueue layer, which aborts when
    two calls meet. Unlike `numba.set_num_threads`, it leaves PyTorch's thread count and
    multiprocessing's start method alone.
    """
    if count <= 1 or pool.is_lost() or pool.start_numba() == "workqueue":
        yield 1
        return
    before = numba.get_num_threads()
    count = min(count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(count)
    try:
        yield count
    finally:
        numba.set_num_threads(before)
