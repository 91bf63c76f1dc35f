"""Arithmetic on blocked dimensions: where an index lies, and runs that strides can describe."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prim.desc.layout.strides import Dims
from prim.desc.layout.tags import Blocks
from prim.desc.sizes import minimum


def block_cuts(blocks: Blocks, dim: int) -> list[int]:
    """The lengths of the nested blocks along `dim`, from 1 up."""
    cuts = [1]
    for blocked, size in reversed(blocks):
        if blocked == dim and size > 1:
            cuts.append(cuts[-1] * size)
    return cuts


def index_offset(strides: Dims, blocks: Blocks, dim: int, index: int) -> int:
    """What `index` along `dim` adds to an element's position."""
    offset = 0
    step = 1
    for blocked, size in reversed(blocks):
        if blocked == dim:
            index, digit = divmod(index, size)
            offset += digit * step
        step *= size
    return offset + index * strides[dim]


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
            room = minimum(room, cuts[level + 1] - start % cuts[level + 1])
        count = room // cuts[level]
        lower = [cuts[i + 1] // cuts[i] for i in reversed(range(level))]
        yield Run(start, (count, *lower), tuple(reversed(cuts[: level + 1])))
        start += count * cuts[level]
