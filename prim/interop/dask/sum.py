"""Lazy scaled sum."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import prim
from prim.desc.ops.sum import checked_scales
from prim.functions.elementwise import check_same_shapes, summand, summands
from prim.interop.dask.blocks import blockwise, lazy, sample


def scaled_sum(
    arrays: Iterable[Any], scales: Iterable[float] | None = None, *, dtype: Any = None
) -> Any:
    """`prim.scaled_sum`, with its arguments but `out`, as a lazy array with the first's chunks.

    Bad options raise InvalidArguments at once.
    """
    given = summands(arrays)
    inputs = [lazy(f"arrays[{index}]", array, summand) for index, array in enumerate(given)]
    check_same_shapes(inputs)
    scales = checked_scales(scales)
    result = prim.scaled_sum(map(sample, inputs), scales, dtype=dtype).dtype
    aligned = [array.rechunk(inputs[0].chunks) for array in inputs]
    return blockwise(_sum_blocks, *aligned, result=result, scales=scales, to=result)


def _sum_blocks(*blocks: np.ndarray, scales: Any, to: np.dtype) -> np.ndarray:
    return prim.scaled_sum(blocks, scales, dtype=to)
