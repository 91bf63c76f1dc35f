"""How much work is worth how many threads. Work is counted in elements of a softmax."""

from fractions import Fraction
from typing import Any

from prim.desc.sizes import maximum, minimum
from prim.engine.openmp import usable_cores

# The least work that repays a thread, given how long each layer takes to start one.
WORK_PER_THREAD = {"omp": 7_000, "tbb": 40_000, "python": 1_000_000}
_LEAST = min(WORK_PER_THREAD.values())
_MOST_WORKERS = max(4 * usable_cores(), 16)


def work_of(elements: Any, cost: float) -> Any:
    """Of so many elements, each `cost` times a softmax's. In integers, so that it can be traced."""
    numerator, denominator = Fraction(cost).limit_denominator(16).as_integer_ratio()
    return elements * numerator // denominator


def is_small(work: float) -> bool:
    """Whether it stays on one thread, however many there are."""
    return work < 2 * _LEAST


def count_workers(threads: int, tasks: int, work: int) -> int:
    """Into how many shares to cut the tasks."""
    if is_small(work):
        return 1
    return maximum(minimum(threads, _MOST_WORKERS, tasks, work // _LEAST), 1)
