"""What the lazy functions share."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from prim.desc.errors import InvalidArguments
from prim.engine.arrays import real_array


def lazy(name: str, value: Any, read: Callable[[str, Any], np.ndarray] = real_array) -> Any:
    """`value` as a Dask array. One that lives on disk is not read until it is computed."""
    if _is_stored(value):
        meta = read(name, np.empty((0,) * len(value.shape), value.dtype))
        stored = _Stored(value, meta.dtype)
        return da.from_array(stored, name=False, meta=meta, fancy=False)
    if not isinstance(value, da.Array):
        return da.from_array(read(name, value))
    real_array(name, da.utils.meta_from_array(value))
    if np.isnan(value.shape).any():
        raise InvalidArguments(f"{name}: its chunk sizes are unknown; call compute_chunk_sizes()")
    return value


def _is_stored(value: Any) -> bool:
    """Whether it is a memory map, or like a Zarr or HDF5 array: one that slicing reads from."""
    if isinstance(value, np.memmap):
        return True
    in_memory = isinstance(value, np.generic) or hasattr(value, "__dlpack__")
    if in_memory or isinstance(value, da.Array) or hasattr(value, "iloc"):
        return False
    has_slices = hasattr(value, "shape") and hasattr(value, "__getitem__")
    return has_slices and isinstance(getattr(value, "dtype", None), np.dtype)


class _Stored:
    """Shows Dask only the slicing of an array. It would copy one that has a `copy` method."""

    def __init__(self, array: Any, dtype: np.dtype) -> None:
        self._array = array
        self.dtype = dtype
        self.shape = tuple(array.shape)
        self.ndim = len(self.shape)
        chunks = getattr(array, "chunks", None)
        if isinstance(chunks, tuple):
            self.chunks = chunks

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self._array[index], self.dtype)


def sample(array: Any) -> np.ndarray:
    """One element of the same type and rank. The eager function checks the options on it."""
    return np.zeros((1,) * array.ndim, array.dtype)


def blockwise(function: Callable[..., Any], *arrays: Any, result: Any, **options: Any) -> Any:
    """map_blocks, giving arrays of the dtype `result`."""
    ndim = len(options["chunks"]) if "chunks" in options else arrays[0].ndim
    meta = np.empty((0,) * ndim, result)
    return da.map_blocks(function, *arrays, dtype=result, meta=meta, **options)


def one_per_block(x: Any, axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The chunks of a result that keeps one element of each block along `axes`."""
    return tuple((1,) * len(c) if dim in axes else c for dim, c in enumerate(x.chunks))
