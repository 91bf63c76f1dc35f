"""A descriptor together with its buffer."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from prim.desc.blocking import runs
from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.rounding import cast
from prim.desc.tensors import tensor, writable
from prim.engine.arrays import Pin, real_array, shared_array

_ALIGNMENT = 64


class Memory:
    """A tensor: zeroed and 64-byte aligned, or over `buffer`, which it keeps alive."""

    __slots__ = ("_first", "_md", "_pin", "_raw")

    def __init__(self, md: MemoryDesc, buffer: Any = None) -> None:
        self._md = tensor("md", md)
        data = _aligned_zeros(md.nbytes) if buffer is None else _as_bytes(buffer)
        if data.size < md.nbytes:
            raise InvalidArguments(
                f"buffer: too small for {md}: expected {md.nbytes} bytes, got {data.size}"
            )
        self._raw: np.ndarray | None = data[: md.nbytes].view(md.data_type.storage)
        self._first = self._raw[md.offset :]  # an array whose data starts at the first element
        self._pin = Pin(data)

    @classmethod
    def wrap(cls, array: Any) -> "Memory":
        """Share the memory of a NumPy array or a CPU DLPack tensor."""
        shared = shared_array("array", array)
        return cls._over(MemoryDesc.of(shared), shared)

    @classmethod
    def _over(cls, md: MemoryDesc, array: np.ndarray) -> "Memory":
        memory = object.__new__(cls)
        memory._md = md
        memory._raw = None
        memory._first = array.view()
        memory._pin = Pin(array)
        return memory

    @property
    def md(self) -> MemoryDesc:
        return self._md

    def raw(self) -> np.ndarray:
        """The flat storage, 16-bit floats as uint16. The first element is at `md.offset`."""
        self._check_in_place()
        if self._raw is None:
            storage = self._md.data_type.storage
            count = self._md.nbytes // storage.itemsize
            self._raw = as_strided(self._first.view(storage), (count,), (storage.itemsize,))
        return self._raw.view()

    def numpy(self) -> np.ndarray:
        """The logical values: a view for a plain layout, a read-only copy for a blocked one."""
        md = self._md
        if not md.inner_blocks:
            return self._view(0, md.dims, md.strides).view(md.data_type.numpy)
        values = np.empty(md.dims, md.data_type.storage)
        for window, stored in self._boxes([(0, extent) for extent in md.dims]):
            values[window] = stored.reshape(values[window].shape)
        values.flags.writeable = False
        return values.view(md.data_type.numpy)

    def write(self, array: Any) -> None:
        """Store logical values, converted to the data type by Reorder's rules."""
        md = self._md
        values = real_array("array", array)
        if values.shape != md.dims and values.ndim:
            raise InvalidArguments(f"array: expected shape {md.dims}, got {values.shape}")
        if not self._first.flags.writeable:
            raise InvalidArguments("write: the memory is read-only")
        writable("write", md)
        bits = np.broadcast_to(cast(values, md.data_type).view(md.data_type.storage), md.dims)
        if not md.inner_blocks:
            self._view(0, md.dims, md.strides)[...] = bits
            return
        if np.may_share_memory(bits, self._first):
            bits = bits.copy()
        for window, stored in self._boxes([(0, extent) for extent in md.dims]):
            stored[...] = bits[window].reshape(stored.shape)
        self._zero_padding()

    def _zero_padding(self) -> None:
        whole = [(0, extent) for extent in self._md.padded_dims]
        for dim, padding in enumerate(zip(self._md.dims, self._md.padded_dims, strict=True)):
            for _, stored in self._boxes([*whole[:dim], padding, *whole[dim + 1 :]]):
                stored[...] = 0

    def _footprint(self) -> list[np.ndarray]:
        """Views that cover every element, padding included."""
        md = self._md
        if md.inner_blocks:
            return [stored for _, stored in self._boxes([(0, n) for n in md.padded_dims])]
        return [self._first if self._raw is None else self._view(0, md.dims, md.strides)]

    def _boxes(
        self, ranges: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[tuple[slice, ...], np.ndarray]]:
        """Cover the index ranges with strided views, each with its window of logical indices."""
        md = self._md
        for box in itertools.product(*(runs(md._cuts(d), *span) for d, span in enumerate(ranges))):
            digits = [
                (size, md._index_offset(dim, weight))
                for dim, run in enumerate(box)
                for size, weight in zip(run.sizes, run.weights, strict=True)
                if size > 1
            ]
            start = sum(md._index_offset(dim, run.start) for dim, run in enumerate(box))
            window = tuple(slice(r.start, r.start + r.sizes[0] * r.weights[0]) for r in box)
            yield window, self._view(start, [d[0] for d in digits], [d[1] for d in digits])

    def _view(self, start: int, dims: Sequence[int], strides: Sequence[int]) -> np.ndarray:
        self._check_in_place()
        storage = self._md.data_type.storage
        first = self._first[start:] if start else self._first
        return as_strided(first.view(storage), dims, [s * storage.itemsize for s in strides])

    def _check_in_place(self) -> None:
        if self._pin.moved and self._pin.moved():
            raise InvalidArguments(
                "the tensor's storage was resized or moved since it was wrapped or bound; "
                "wrap or bind it again"
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self._md, self.raw().copy())

    def __repr__(self) -> str:
        return f"Memory({self._md!r})"


def aligned(data: np.ndarray) -> np.ndarray:
    """A byte array from its first 64-byte boundary on."""
    return data[-data.ctypes.data % _ALIGNMENT :]


def _aligned_zeros(nbytes: int) -> np.ndarray:
    return aligned(np.zeros(nbytes + _ALIGNMENT, np.uint8))


def _as_bytes(buffer: Any) -> np.ndarray:
    if isinstance(buffer, Memory):
        array = buffer.raw()
    elif isinstance(buffer, np.ndarray) or hasattr(type(buffer), "__dlpack__"):
        array = shared_array("buffer", buffer)
    else:
        try:
            array = np.asarray(memoryview(buffer))
        except (TypeError, ValueError) as error:
            raise InvalidArguments(
                f"buffer: expected an array or a bytes-like object, got {type(buffer).__name__}"
            ) from error
    if array.dtype.hasobject:
        raise InvalidArguments(f"buffer: expected plain data, got dtype {array.dtype}")
    if not array.flags.forc:
        raise InvalidArguments(
            f"buffer: expected contiguous memory, got strides {array.strides}; "
            "Memory.wrap takes a strided array"
        )
    return array.ravel("K").view(np.uint8)
