"""scaled_sum and convert."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from prim.desc import checks
from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.ops.reorder import Reorder
from prim.desc.ops.sum import MAX_SOURCES, Sum, check_scale_count, checked_scales
from prim.functions import shortcuts
from prim.functions.arguments import Destination, floats, numbers
from prim.functions.plans import Numbers, Rows, run
from prim.functions.shortcuts import Vetted


class _SumCall(NamedTuple):
    has_scales: bool

    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> Sum:
        *sources, dst = mds
        return Sum(sources, dst, scales=numbers if self.has_scales else None)


def scaled_sum(
    arrays: Iterable[Any],
    scales: Iterable[float] | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """scales[0] * arrays[0] + scales[1] * arrays[1] + ... in one pass, rounded once.

    The arrays share one shape and may differ in type. The result has the first one's or `dtype`;
    `out` may be any of them.

    Without `scales` they are 1. Bad arguments raise InvalidArguments.
    """
    given = summands(arrays)
    call = _SumCall(has_scales=scales is not None)
    factors = (1.0,) * len(given) if scales is None else checked_scales(scales)
    assert factors is not None
    check_scale_count(factors, len(given))
    data_type = None if dtype is None else data_type_of(dtype, "dtype")

    def vet_and_run() -> Vetted:
        inputs = [summand(f"arrays[{index}]", each) for index, each in enumerate(given)]
        check_same_shapes(inputs)
        destination = Destination(out, data_type, inputs)
        everything = Rows(range(len(inputs) + 1), is_flat=True)
        ran = run(call, (*inputs, destination.array), factors, everything)
        return Vetted([destination.finish()], ran)

    return shortcuts.run((_SumCall, call, data_type), given, out, factors, None, vet_and_run)[0]


def summands(arrays: Iterable[Any]) -> tuple[Any, ...]:
    given = checks.sequence("arrays", arrays, "arrays", MAX_SOURCES)
    if not given:
        raise InvalidArguments("arrays: expected at least one array, got none")
    return given


def summand(name: str, value: Any) -> np.ndarray:
    """An array keeps its type; Python's own numbers become f64."""
    if isinstance(value, list | tuple | int):
        return floats(name, value)
    return numbers(name, value)


def check_same_shapes(arrays: Sequence[Any]) -> None:
    shape = arrays[0].shape
    for index, array in enumerate(arrays):
        if array.shape != shape:
            raise InvalidArguments(f"arrays[{index}]: expected shape {shape}, got {array.shape}")


class _ConvertCall(NamedTuple):
    def describe(self, mds: Sequence[MemoryDesc], numbers: Numbers) -> Reorder:
        return Reorder(*mds)


def convert(x: Any, dtype: Any, *, out: Any = None) -> np.ndarray:
    """A copy of x in another data type, as a new array or in `out`.

    It rounds once to nearest even. Integers saturate, and NaN gives 0.

    `dtype` is anything that `DataType` takes. Bad arguments raise InvalidArguments.
    """
    data_type = data_type_of(dtype, "dtype")

    def vet_and_run() -> Vetted:
        source = numbers("x", x)
        destination = Destination(out, data_type, [source])
        ran = run(_ConvertCall(), (source, destination.array), rows=Rows((0, 1), is_flat=True))
        return Vetted([destination.finish()], ran)

    return shortcuts.run((_ConvertCall, data_type), (x,), out, (), None, vet_and_run)[0]
