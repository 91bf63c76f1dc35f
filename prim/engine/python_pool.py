"""A standard thread pool, for where Numba has only workqueue. Kernels release the GIL."""

import contextlib
import os
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

_executor: ThreadPoolExecutor


def run_shares(work: Callable[[int], int], shares: int, threads: int) -> list[int]:
    """`work(share)` for each share, in any order, on this thread and up to `threads - 1` others."""
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for share in range(shares):
        waiting.put(share)
    results = []

    def take_shares() -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                results.append(work(waiting.get_nowait()))

    helpers = []
    try:
        # Once the main thread has ended, the pool takes no more work. This thread then does it all.
        with contextlib.suppress(RuntimeError):
            for _ in range(threads - 1):
                helpers.append(_executor.submit(take_shares))
        take_shares()
        for helper in helpers:
            if not helper.cancel():  # one that is still queued behind other callers is not needed
                helper.result()
    finally:  # even after Ctrl-C, no helper may go on writing to the caller's memory
        wait([helper for helper in helpers if not helper.cancel()])
    return results


def _make_executor() -> None:
    """It starts a thread only when none of its own is idle."""
    global _executor
    _executor = ThreadPoolExecutor(os.cpu_count(), "prim")


_make_executor()
if hasattr(os, "register_at_fork"):  # the threads stay behind in the parent
    os.register_at_fork(after_in_child=_make_executor)
