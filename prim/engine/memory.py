"""A descriptor together with its buffer."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.tensors import tensor, writable
from prim.engine.arrays import Pin, real_array, shared_array
from prim.engine.storage import Storage, without_repeats

_ALIGNMENT = 64


class Memory:
    """A tensor: zeroed and 64-byte aligned, or over `buffer`, which it keeps alive.

    `buffer` is a contiguous array, tensor or bytes-like object of at least `md.nbytes` bytes.

    `md` describes it. A layout of "any", or too small a buffer, raises InvalidArguments.
    """

    __slots__ = ("_first", "_md", "_pin", "_raw")

    def __init__(self, md: MemoryDesc, buffer: Any = None) -> None:
        self._md = tensor("md", md)
        data = _aligned_zeros(md.nbytes) if buffer is None else _as_bytes(buffer)
        if data.size < md.nbytes:
            raise InvalidArguments(
                f"buffer: too small for {md}: expected {md.nbytes} bytes, got {data.size}"
            )
        self._raw: np.ndarray | None = data[: md.nbytes].view(md.data_type.storage)
        # Its data starts at the first element. It is flat unless strides can describe the tensor.
        self._first = self._raw[md.offset :]
        if md.nbytes and not md.inner_blocks:
            strides = [stride * md.data_type.itemsize for stride in md.strides]
            self._first = np.ndarray(md.dims, md.data_type.storage, self._first, 0, strides)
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
        """The dims, the data type and the layout."""
        return self._md

    def raw(self) -> np.ndarray:
        """The flat storage, 16-bit floats as uint16. The first element is at `md.offset`."""
        flat = self._flat()
        self._pin.hand_out_view()
        return flat.view()

    def _flat(self) -> np.ndarray:
        self._pin.check_in_place()
        if self._raw is None:
            bits = self._first.view(self._md.data_type.storage)
            if bits.flags.c_contiguous:
                self._raw = bits.reshape(-1)
            else:
                self._raw = as_strided(bits, (self._md.nbytes // bits.itemsize,), (bits.itemsize,))
        return self._raw

    def numpy(self) -> np.ndarray:
        """The logical values: a view for a plain layout, a read-only copy for a blocked one."""
        values = storage_of(self).read()
        if self._md.inner_blocks:
            values.flags.writeable = False
        else:
            self._pin.hand_out_view()
        return values

    def write(self, array: Any) -> None:
        """Store logical values, or one number everywhere, converted by Reorder's rules."""
        values = real_array("array", array)
        if values.shape != self._md.dims and values.ndim:
            raise InvalidArguments(f"array: expected shape {self._md.dims}, got {values.shape}")
        if not self._first.flags.writeable:
            raise InvalidArguments("write: the memory is read-only")
        writable("write", self._md)
        storage = storage_of(self)
        storage.write(values)
        if self._md.inner_blocks:
            storage.zero_padding()
        self._pin.mark_written()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = storage_of(self).read() if copy else self.numpy()
        return np.array(values, dtype=dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the tensor's own values: the gaps between them may hold other data.
        own = storage_of(self)._replace(md=without_repeats(self._md))
        return Memory, (self._md,), (own.read().view(self._md.data_type.storage).copy(),)

    def __setstate__(self, state: tuple[np.ndarray]) -> None:
        (bits,) = state
        own = storage_of(self)._replace(md=without_repeats(self._md))
        own.write(bits.view(self._md.data_type.numpy))

    def __repr__(self) -> str:
        return f"Memory({self._md!r})"


def _unpickled(md: MemoryDesc, bits: np.ndarray) -> Memory:
    """Pickles of 0.1.0 and 0.2.0 name this function."""
    memory = Memory(md)
    memory.__setstate__((bits,))
    return memory


def storage_of(memory: Memory) -> Storage:
    """For views that are dropped again before the caller's code runs."""
    memory._pin.check_in_place()
    return Storage(memory._md, memory._first)


def aligned(data: np.ndarray) -> np.ndarray:
    """A byte array from its first 64-byte boundary on."""
    return data[-data.ctypes.data % _ALIGNMENT :]


def _aligned_zeros(nbytes: int) -> np.ndarray:
    return aligned(np.zeros(nbytes + _ALIGNMENT, np.uint8))


def _as_bytes(buffer: Any) -> np.ndarray:
    if isinstance(buffer, Memory):
        array = buffer._flat()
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
