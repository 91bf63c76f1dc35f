"""The elements of a tensor in any layout, as NumPy views of its bits."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from prim.desc.layout.blocking import block_cuts, index_offset, runs
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.rounding import cast

Window = Sequence[range]
"""The logical indices, along each dimension, of a part of a tensor."""


class Piece(NamedTuple):
    """As much of a window as strides can describe."""

    place: tuple[slice, ...]
    """Its indices within the window."""
    bits: np.ndarray
    """The stored elements, in logical order but not in the logical shape."""


class Storage(NamedTuple):
    md: MemoryDesc
    first: np.ndarray
    """An array whose data starts at the first element. It is flat if the layout is blocked."""

    def whole(self) -> Window:
        return [range(extent) for extent in self.md.dims]

    def plain_view(self) -> np.ndarray:
        """The logical values of an unblocked tensor."""
        return self._bits(0, self.md.dims, self.md.strides).view(self.md.data_type.numpy)

    def read(self, window: Window | None = None) -> np.ndarray:
        """The logical values: a view if the layout is plain, else a copy."""
        window = self.whole() if window is None else window
        if not self.md.inner_blocks:
            return self.plain_view()[_slices(window)]
        values = np.empty([len(indices) for indices in window], self.md.data_type.storage)
        for place, bits in self.pieces(window):
            values[place] = bits.reshape(values[place].shape)
        return values.view(self.md.data_type.numpy)

    def write(self, values: np.ndarray, window: Window | None = None) -> None:
        """Convert and store values that broadcast to the window."""
        window = self.whole() if window is None else window
        data_type = self.md.data_type
        converted = cast(values, data_type).view(data_type.storage)
        if not self.md.inner_blocks:
            self._bits(0, self.md.dims, self.md.strides)[_slices(window)] = converted
            return
        if np.may_share_memory(converted, self.first):
            converted = converted.copy()
        converted = np.broadcast_to(converted, [len(indices) for indices in window])
        for place, bits in self.pieces(window):
            bits[...] = converted[place].reshape(bits.shape)

    def zero_padding(self) -> None:
        padded = [range(extent) for extent in self.md.padded_dims]
        for dim, extent in enumerate(self.md.dims):
            window = padded.copy()
            window[dim] = padded[dim][extent:]
            for piece in self.pieces(window):
                piece.bits[...] = 0

    def footprint(self) -> list[np.ndarray]:
        """Views that cover every element, padding included."""
        md = self.md
        if not md.inner_blocks:
            return [self._bits(0, md.dims, md.strides)]
        return [piece.bits for piece in self.pieces([range(n) for n in md.padded_dims])]

    def pieces(self, window: Window) -> Iterator[Piece]:
        md = self.md
        choices = [
            runs(block_cuts(md.inner_blocks, dim), indices.start, indices.stop)
            for dim, indices in enumerate(window)
        ]
        for box in itertools.product(*choices):
            start = 0
            place = []
            sizes = []
            strides = []
            for dim, run in enumerate(box):
                start += index_offset(md.strides, md.inner_blocks, dim, run.start)
                first = run.start - window[dim].start
                place.append(slice(first, first + run.sizes[0] * run.weights[0]))
                for size, weight in zip(run.sizes, run.weights, strict=True):
                    if size > 1:
                        sizes.append(size)
                        strides.append(index_offset(md.strides, md.inner_blocks, dim, weight))
            yield Piece(tuple(place), self._bits(start, sizes, strides))

    def _bits(self, start: int, dims: Sequence[int], strides: Sequence[int]) -> np.ndarray:
        dtype = self.md.data_type.storage
        first = self.first[start:] if start else self.first
        return as_strided(first.view(dtype), dims, [stride * dtype.itemsize for stride in strides])


def _slices(window: Window) -> tuple:
    return (*[slice(indices.start, indices.stop) for indices in window], ...)


def without_repeats(md: MemoryDesc) -> MemoryDesc:
    """`md` with an extent of 1 wherever its stride is 0."""
    if 0 not in md.strides:
        return md
    dims = [n if stride else min(n, 1) for n, stride in zip(md.dims, md.strides, strict=True)]
    return md.submemory(dims, [0] * md.ndims)
