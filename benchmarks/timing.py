"""Times contenders in turns, so that a noisy machine treats them alike."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

Key = TypeVar("Key")
Turn = Callable[[int, bool], float]
"""Makes so many calls, after a warm-up if asked, and gives the seconds that one took."""

_TURN_SECONDS = 0.004
_WARM_UP_SECONDS = 0.002
_LONG_CALL_SECONDS = 0.1  # beside a call this long, sleeping threads and cold caches do not show


class _Enough(NamedTuple):
    """A measurement may end once it has had both."""

    rounds: int
    seconds: float


_ENOUGH = _Enough(rounds=7, seconds=0.5), _Enough(rounds=3, seconds=5.0)


def turn(run: Callable[[], Any], calls: int, warms_up: bool) -> float:
    if warms_up:  # wakes the threads and fills the caches
        warm = time.perf_counter() + _WARM_UP_SECONDS
        run()
        while time.perf_counter() < warm:
            run()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _is_enough(rounds: int, seconds: float) -> bool:
    return any(rounds >= each.rounds and seconds >= each.seconds for each in _ENOUGH)


def take_turns(
    contenders: Mapping[Key, Callable[[], Any]], guests: Mapping[Key, Turn] | None = None
) -> dict[Key, float]:
    """Each one's median seconds per call. `guests` are contenders in other processes."""
    turns: dict[Key, Turn] = {
        name: functools.partial(turn, run) for name, run in contenders.items()
    }
    turns.update(guests or {})
    first = {name: take(1, True) for name, take in turns.items()}
    calls = {name: int(_TURN_SECONDS / seconds) + 1 for name, seconds in first.items()}
    times: dict[Key, list[float]] = {name: [] for name in turns}
    started = time.perf_counter()
    rounds = 0
    while not _is_enough(rounds, time.perf_counter() - started):
        for name, take in turns.items():
            if rounds < 3 or first[name] < 20 * min(first.values()):  # the far slower need few
                times[name].append(take(calls[name], first[name] < _LONG_CALL_SECONDS))
        rounds += 1
    return {name: statistics.median(samples) for name, samples in times.items()}
