"""scaled_sum and convert."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.data_type import data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.ops.reorder import Reorder
from prim.desc.ops.sum import MAX_SOURCES, Sum, check_scale_count, checked_scales, default_sum_type
from prim.functions.arguments import as_floats, as_reals, check_shape
from prim.functions.calls import call
from prim.functions.signature import Input, Result, Signature

CONVERT = Signature(
    Reorder,
    inputs={"x": Input("src", as_reals)},
    results={"out": Result("dst")},
    options=("dtype",),
    prepare=lambda arguments: data_type_of(arguments["dtype"], "dtype"),  # it refuses None
)


@functools.lru_cache(64)
def _sum_signature(sources: int) -> Signature:
    inputs = {f"arrays[{n}]": Input(f"src[{n}]", summand) for n in range(sources)}
    ones = (1.0,) * sources
    return Signature(
        Sum,
        inputs=inputs,
        results={"out": Result("dst")},
        options=("dtype",),
        scalars={"scales": lambda scales: scales or ones},
        prepare=lambda arguments: check_same_shapes([arguments[name] for name in inputs]),
    )


def scaled_sum(
    arrays: Iterable[Any],
    scales: Iterable[float] | None = None,
    *,
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """scales[0] * arrays[0] + scales[1] * arrays[1] + ... in one pass, rounded once.

    The arrays share one shape and may differ in type. The result has the type of `dtype` or `out`,
    or else the first array's. But integers give way, as in NumPy: to wider integers, to float
    arrays, and to scales that are not whole numbers.

    `out` may be any of the arrays. Without `scales` they are 1. Bad arguments raise
    InvalidArguments.
    """
    given = summands(arrays)
    factors = checked_scales(scales)
    if factors is not None:
        check_scale_count(factors, len(given))
    signature = _sum_signature(len(given))
    # The usual call skips the conversions, which would show on small arrays.
    starts_with_floats = type(given[0]) is np.ndarray and given[0].dtype.kind not in "iub"
    if dtype is None and out is None and not starts_with_floats:
        given = tuple(map(summand, signature.inputs, given))
        dtype = default_sum_type([data_type_of(array.dtype) for array in given], factors)
    arrays_by_name = zip(signature.inputs, given, strict=True)
    return call(signature, dict(arrays_by_name, scales=factors, dtype=dtype, out=out))


def summands(arrays: Iterable[Any]) -> tuple[Any, ...]:
    given = checks.sequence("arrays", arrays, "arrays", MAX_SOURCES)
    if not given:
        raise InvalidArguments("arrays: expected at least one array, got none")
    return given


def summand(name: str, value: Any) -> np.ndarray:
    """An array keeps its type; Python's own numbers become f64."""
    if isinstance(value, list | tuple | int):
        return as_floats(name, value)
    return as_reals(name, value)


def check_same_shapes(arrays: Sequence[Any]) -> None:
    for index, array in enumerate(arrays):
        check_shape(f"arrays[{index}]", array, arrays[0].shape)


def convert(x: Any, dtype: Any, *, out: Any = None) -> np.ndarray:
    """A copy of x in another data type, as a new array or in `out`.

    It rounds once to nearest even. Integers saturate, and NaN gives 0.

    `dtype` is anything that `DataType` takes. Bad arguments raise InvalidArguments.
    """
    return call(CONVERT, locals())
