"""Cuts a range of a blocked dimension into runs that plain strides can describe."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Run(NamedTuple):
    """The indices `start + sum(digit * weight)`, where each digit counts up to its size."""

    start: int
    sizes: tuple[int, ...]
    weights: tuple[int, ...]


def runs(cuts: Sequence[int], start: int, stop: int) -> Iterator[Run]:
    """Cover `range(start, stop)`. `cuts` are block lengths from 1 up; each divides the next."""
    while start < stop:
        level = max(i for i, cut in enumerate(cuts) if start % cut == 0 and cut <= stop - start)
        room = stop - start
        if level + 1 < len(cuts):
            room = min(room, cuts[level + 1] - start % cuts[level + 1])
        count = room // cuts[level]
        lower = [cuts[i + 1] // cuts[i] for i in reversed(range(level))]
        yield Run(start, (count, *lower), tuple(reversed(cuts[: level + 1])))
        start += count * cuts[level]
