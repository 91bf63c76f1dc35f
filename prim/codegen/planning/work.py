"""How much work is worth how many threads. Work is counted in elements of a softmax."""

from prim.engine.openmp import usable_cores

# The least work that repays a thread, given how long each layer takes to start one.
WORK_PER_THREAD = {"omp": 7_000, "tbb": 40_000, "python": 1_000_000}
REPORTED = 1e18
"""The work of a stage for which an earlier one calls `report_work`."""
_LEAST = min(WORK_PER_THREAD.values())
_MOST_WORKERS = max(4 * usable_cores(), 16)


def is_small(work: float) -> bool:
    """Whether it stays on one thread, however many there are."""
    return work < 2 * _LEAST


def count_workers(threads: int, tasks: int, work: float) -> int:
    """Into how many shares to cut the tasks."""
    return max(1, min(threads, tasks, int(work // _LEAST), _MOST_WORKERS))
