"""scaled_sum and convert."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.reorder import Reorder
from prim.desc.sum import Sum
from prim.functions.arguments import Destination, floats, numbers
from prim.functions.plans import run


def scaled_sum(
    arrays: Iterable[Any],
    scales: Iterable[float] | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """scales[0] * arrays[0] + scales[1] * arrays[1] + ... in one pass, rounded once.

    The arrays share one shape and may differ in type. The result has the first one's by default.
    """
    given = checks.sequence("arrays", arrays, "arrays")
    inputs = [summand(f"arrays[{index}]", array) for index, array in enumerate(given)]
    if not inputs:
        raise InvalidArguments("arrays: expected at least one array, got none")
    if scales is not None:
        scales = tuple(
            [checks.real("scales", s) for s in checks.sequence("scales", scales, "numbers")]
        )
    destination = Destination(out, dtype, inputs)
    run(_describe_sum, (scales,), *inputs, destination.array)
    return destination.finish()


def summand(name: str, value: Any) -> np.ndarray:
    """An array keeps its type; Python's own numbers become f64."""
    return (floats if isinstance(value, list | tuple | int) else numbers)(name, value)


def _describe_sum(mds: list[MemoryDesc], scales: tuple[float, ...] | None) -> Sum:
    return Sum(mds[:-1], mds[-1], scales=scales)


def convert(x: Any, dtype: Any, *, out: Any = None) -> np.ndarray:
    """A copy of x in another data type. It rounds once to nearest even; integers saturate."""
    x = numbers("x", x)
    destination = Destination(out, data_type_of(dtype, "dtype"), [x])
    run(_describe_reorder, (), x, destination.array)
    return destination.finish()


def _describe_reorder(mds: list[MemoryDesc]) -> Reorder:
    return Reorder(*mds)
