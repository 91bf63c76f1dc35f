"""What a call costs when its length or its numbers change every time."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import prim
from benchmarks.problem import normal
from benchmarks.report import microseconds
from benchmarks.timing import take_turns

_LENGTHS = range(1, 2049)


def _decoding_seconds() -> tuple[float, float]:
    """The mean time of the first call at each length, with all its planning; and of a second."""
    data = normal((12 * _LENGTHS[-1],), "f32")
    prim.clear_caches()
    first = []
    second = []
    for length in _LENGTHS:
        x = data[: 12 * length].reshape(12, 1, length)
        for times in (first, second):
            start = time.perf_counter()
            prim.softmax(x)
            times.append(time.perf_counter() - start)
    return statistics.mean(first), statistics.mean(second)


def _beside(changing: float, fixed: float) -> str:
    return (
        f"{microseconds(changing)} us (repeated: {microseconds(fixed)} us; {changing / fixed:.2f}x)"
    )


def _with_new_numbers(call: Callable[[float], Any]) -> str:
    fresh = itertools.count(0.5, 1e-7)
    same = itertools.repeat(0.5)
    seconds = take_turns({"new": lambda: call(next(fresh)), "same": lambda: call(next(same))})
    return _beside(seconds["new"], seconds["same"])


def lines() -> Iterator[tuple[str, str]]:
    runs = np.array([_decoding_seconds() for _ in range(6)][1:])  # the first one compiles
    yield "`prim.softmax` on 12x1xN, N from 1 to 2048", _beside(*np.median(runs, 0))
    x = normal((1, 1000), "f32")
    yield "a new temperature, 1x1000", _with_new_numbers(lambda t: prim.softmax(x, temperature=t))
    yield "new scales, 2 of 1x1000", _with_new_numbers(lambda s: prim.scaled_sum([x, x], [s, 1.0]))
