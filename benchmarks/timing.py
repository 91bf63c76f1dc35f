"""Times contenders in turns, so that a noisy machine treats them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Key = TypeVar("Key")
Turn = Callable[[int], float]
"""Makes so many calls, and gives the seconds that one took."""

_TURN_SECONDS = 0.004
_CASE_SECONDS = 0.8
_WARM_UP_SECONDS = 0.002


def turn(run: Callable[[], Any], calls: int) -> float:
    warm = time.perf_counter() + _WARM_UP_SECONDS  # wakes the threads and fills the caches
    run()
    while time.perf_counter() < warm:
        run()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def take_turns(
    contenders: Mapping[Key, Callable[[], Any]], guests: Mapping[Key, Turn] | None = None
) -> dict[Key, float]:
    """Each one's median seconds per call. `guests` are contenders in other processes."""
    turns: dict[Key, Turn] = {
        name: functools.partial(turn, run) for name, run in contenders.items()
    }
    turns.update(guests or {})
    first = {name: take(1) for name, take in turns.items()}
    calls = {name: int(_TURN_SECONDS / seconds) + 1 for name, seconds in first.items()}
    times: dict[Key, list[float]] = {name: [] for name in turns}
    deadline = time.perf_counter() + _CASE_SECONDS
    rounds = 0
    while rounds < 7 or time.perf_counter() < deadline:
        for name, take in turns.items():
            if rounds < 3 or first[name] < 20 * min(first.values()):  # the far slower need few
                times[name].append(take(calls[name]))
        rounds += 1
    return {name: statistics.median(samples) for name, samples in times.items()}
