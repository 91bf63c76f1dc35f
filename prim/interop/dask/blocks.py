"""What the lazy functions share."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from prim.desc.errors import InvalidArguments
from prim.engine.arrays import real_array


def lazy(name: str, value: Any, read: Callable[[str, Any], np.ndarray] = real_array) -> Any:
    if not isinstance(value, da.Array):
        return da.from_array(read(name, value))
    real_array(name, value._meta)
    if np.isnan(value.shape).any():
        raise InvalidArguments(f"{name}: its chunk sizes are unknown; call compute_chunk_sizes()")
    return value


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
