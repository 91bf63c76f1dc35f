"""Reads and writes a problem a bounded chunk at a time, so that temporaries stay small."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import with_extent, with_rank
from prim.engine.memory import Memory, storage_of

CHUNK_ELEMENTS = 1 << 16

Window = tuple[range, ...]


def cut(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


def windows(md: MemoryDesc, dims: Sequence[int], most: int) -> Iterator[Window]:
    """Cover `dims` with windows of up to `most` elements, as contiguous in `md` as can be."""
    cuts: list[list[range]] = [[] for _ in dims]
    for dim in sorted(range(len(dims)), key=lambda dim: md.strides[dim]):
        size = max(min(dims[dim], most), 1)
        cuts[dim] = cut(range(dims[dim]), size)
        most //= size
    return itertools.product(*cuts)


class Chunk:
    """A window of the problem's dims."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.shape = tuple(map(len, window))

    def stored(self, memory: Memory) -> np.ndarray:
        """The values here of a tensor that broadcasts to the problem, in their own type."""
        dims = memory.md.dims
        own = zip(dims, self.window[len(self.window) - len(dims) :], strict=True)
        window = [indices if extent != 1 else range(1) for extent, indices in own]
        return storage_of(memory).read(window)

    def read(self, memory: Memory) -> np.ndarray:
        return self.stored(memory).astype(np.float64, order="C")

    def write(self, memory: Memory, values: np.ndarray) -> None:
        storage_of(memory).write(np.asarray(values), self.window)

    def add_to(self, total: np.ndarray, terms: np.ndarray) -> None:
        """Add a term for each element here to an array that broadcasts to the problem."""
        dims = with_rank(total.shape, len(self.window))
        broadcast = tuple(dim for dim, extent in enumerate(dims) if extent == 1)
        place = [
            slice(None) if dim in broadcast else slice(indices.start, indices.stop)
            for dim, indices in enumerate(self.window)
        ]
        total.reshape(dims)[tuple(place)] += terms.reshape(self.shape).sum(broadcast, keepdims=True)

    def indices(self, dim: int) -> np.ndarray:
        """Each element's index along `dim`, in a shape that broadcasts to the chunk's."""
        indices = self.window[dim]
        shape = with_extent((1,) * len(self.window), dim % len(self.window), len(indices))
        return np.arange(indices.start, indices.stop).reshape(shape)


Term = Callable[[Chunk], np.ndarray]


def remembers_last_chunk(
    method: Callable[[Any, Chunk], np.ndarray],
) -> Callable[[Any, Chunk], np.ndarray]:
    """Cache a method's last result, with no reference cycle to keep the arrays alive."""
    name = f"_last_{method.__name__}"

    @functools.wraps(method)
    def remembering(self: Any, chunk: Chunk) -> np.ndarray:
        if chunk not in getattr(self, name, ()):
            setattr(self, name, {chunk: method(self, chunk)})
        return getattr(self, name)[chunk]

    return remembering


class RowGroup:
    """Some whole rows: one chunk of short rows, or a long row in several.

    A per-row value keeps the axis, with size 1.
    """

    def __init__(self, window: Window, axis: int, length: int) -> None:
        self._axis = axis
        self._rows = window[:axis] + window[axis + 1 :]
        self.reduced = Chunk(window)
        """For a tensor that keeps the axis, with size 1."""
        self.all_of_it = Chunk((*window[:axis], range(length), *window[axis + 1 :]))
        """For an op that needs a whole row at once, however long."""
        parts = cut(range(length), CHUNK_ELEMENTS)
        self.chunks = [Chunk((*window[:axis], part, *window[axis + 1 :])) for part in parts]

    def cached(self, term: Term) -> Term:
        """`term`, remembering its last chunk."""
        return functools.lru_cache(1)(term)

    def whole(self, term: Term) -> np.ndarray:
        return np.broadcast_to(term(self.all_of_it), self.all_of_it.shape)

    def max(self, term: Term) -> np.ndarray:
        row_max = np.full(self.reduced.shape, -np.inf)
        for chunk in self.chunks:
            row_max = np.maximum(row_max, term(chunk).max(self._axis, keepdims=True))
        return row_max

    def sum(self, term: Term) -> np.ndarray:
        total = np.zeros(self.reduced.shape)
        for chunk in self.chunks:
            # NumPy adds pairwise only along a contiguous axis.
            values = np.moveaxis(np.broadcast_to(term(chunk), chunk.shape), self._axis, -1)
            total += np.ascontiguousarray(values).sum(-1).reshape(self.reduced.shape)
        return total

    def log_total(self, shifted: Term) -> np.ndarray:
        """log(sum(exp(shifted))) for rows whose maximum is 0, exact even if that one dominates."""
        maxima = self.sum(lambda chunk: shifted(chunk) == 0)
        rest = self.sum(lambda chunk: np.where(shifted(chunk) == 0, 0, np.exp(shifted(chunk))))
        return np.log1p(rest + (maxima - 1))

    def write(self, memory: Memory, term: Term) -> None:
        for chunk in self.chunks:
            chunk.write(memory, term(chunk))

    def read_per_row(self, memory: Memory, *last: int) -> np.ndarray:
        """From a scalar, or a tensor of the rows' dims; `last` indexes any further dimension."""
        if not memory.md.dims:
            return np.broadcast_to(storage_of(memory).read(), self.reduced.shape)
        return storage_of(memory).read(self._row_window(last)).reshape(self.reduced.shape)

    def write_per_row(self, memory: Memory, values: np.ndarray, *last: int) -> None:
        window = self._row_window(last)
        storage_of(memory).write(values.reshape([len(indices) for indices in window]), window)

    def _row_window(self, last: Sequence[int]) -> Window:
        return (*self._rows, *[range(index, index + 1) for index in last])


def row_groups(md: MemoryDesc, axis: int) -> Iterator[RowGroup]:
    length = md.dims[axis]
    rows = max(CHUNK_ELEMENTS // max(length, 1), 1)
    for window in windows(md, with_extent(md.dims, axis, 1), rows):
        yield RowGroup(window, axis, length)
