"""Lazy scaled sum."""

from collections.abc import Iterable
from typing import Any

import numpy as np

import prim
from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.functions.elementwise import summand
from prim.interop.dask.blocks import blockwise, lazy, sample


def scaled_sum(
    arrays: Iterable[Any], scales: Iterable[float] | None = None, *, dtype: Any = None
) -> Any:
    """As `prim.scaled_sum`. The result has the chunks of the first array."""
    given = checks.sequence("arrays", arrays, "arrays")
    inputs = [lazy(f"arrays[{index}]", array, summand) for index, array in enumerate(given)]
    scales = None if scales is None else checks.sequence("scales", scales, "numbers")
    for index, array in enumerate(inputs):
        if array.shape != inputs[0].shape:
            raise InvalidArguments(
                f"arrays[{index}]: expected shape {inputs[0].shape}, got {array.shape}"
            )
    result = prim.scaled_sum(map(sample, inputs), scales, dtype=dtype).dtype
    aligned = [array.rechunk(inputs[0].chunks) for array in inputs]
    return blockwise(_sum_blocks, *aligned, result=result, scales=scales, to=result)


def _sum_blocks(*blocks: np.ndarray, scales: Any, to: np.dtype) -> np.ndarray:
    return prim.scaled_sum(blocks, scales, dtype=to)
