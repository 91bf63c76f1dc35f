"""quantize and dequantize."""

from typing import Any

import numpy as np

from prim.desc import checks
from prim.desc.attr import Attr
from prim.desc.data_type import FLOATS, FP8, DataType, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.ops.reorder import Reorder
from prim.desc.rounding import cast
from prim.engine.arrays import real_array
from prim.functions.arguments import as_floats, as_reals
from prim.functions.calls import call
from prim.functions.signature import Arguments, Input, Result, Signature

_ZERO_POINTS = {
    DataType.s8: range(-128, 128),
    DataType.u8: range(256),
    DataType.s32: range(-(2**31), 2**31),
    **dict.fromkeys(FP8, range(1)),
}
"""The quantised types, and the zero points that each may have."""
_POSITIVE_F32_BITS = range(1, 0x7F800000)
_F32_BITS_FROM_ZERO = range(_POSITIVE_F32_BITS.stop)
_FLOAT_SCALARS = frozenset({float, np.float32, np.float64})
_INTEGER_SCALARS = frozenset({int, np.int8, np.uint8, np.int32, np.int64})


def quantize(
    x: Any, dtype: Any, scale: Any, zero_point: Any = 0, *, axis: int | None = None, out: Any = None
) -> np.ndarray:
    """saturate(round(x / scale) + zero_point) as `dtype`: ONNX's QuantizeLinear.

    `dtype` is s8, u8, s32 or an fp8 type, which saturates too and has no zero point. With `axis`,
    `scale` and `zero_point` may be vectors along it. Scales are taken as f32. The result is a new
    array, or `out`. A scale that is not positive and finite raises InvalidArguments, as does a zero
    point that does not fit in `dtype`.
    """
    dtype = _quantized_type("dtype", data_type_of(dtype, "dtype"))
    x = as_floats("x", x)
    along = None if axis is None else checks.axis(axis, x.ndim)
    length = None if along is None else x.shape[along]
    scale = _scales(scale, length, _POSITIVE_F32_BITS)
    zero_point = _zero_points(zero_point, length, dtype)
    return call(_QUANTIZE, locals())


def dequantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    axis: int | None = None,
    dtype: Any = "f32",
    out: Any = None,
) -> np.ndarray:
    """(x - zero_point) * scale as the float type `dtype`: ONNX's DequantizeLinear.

    `x` is s8, u8, s32 or fp8. The other arguments and the errors are those of `quantize`,
    except that a scale may be 0.
    """
    x = as_reals("x", x)
    source_type = _quantized_type("x", data_type_of(x.dtype, "x"))
    dtype = data_type_of(dtype, "dtype")
    if dtype not in FLOATS:
        raise InvalidArguments(f"dtype: expected one of {', '.join(FLOATS)}; got {dtype}")
    along = None if axis is None else checks.axis(axis, x.ndim)
    length = None if along is None else x.shape[along]
    scale = _scales(scale, length, _F32_BITS_FROM_ZERO)
    zero_point = _zero_points(zero_point, length, source_type)
    return call(_DEQUANTIZE, locals())


def _quantized_type(name: str, data_type: DataType) -> DataType:
    if data_type not in _ZERO_POINTS:
        raise InvalidArguments(
            f"{name}: expected one of {', '.join(_ZERO_POINTS)}; got {data_type}"
        )
    return data_type


def _signature(side: str) -> Signature:
    """`side` is the tensor that is quantised. The option "along" is the axis of the scales."""
    fields = {name: f"{side}_{name}" for name in ("scale", "zero_point")}

    def attr(arguments: Arguments) -> Attr:
        vectors = [name for name in fields if name in arguments and arguments[name].dims]
        return Attr(
            runtime_scales=[side],
            runtime_zero_points=[side] if "zero_point" in arguments else [],
            vary_along={fields[name]: arguments["along"] for name in vectors},
            saturate=arguments["dtype"] in FP8,
        )

    inputs = {name: Input(fields[name], as_reals, in_place=False, optional=True) for name in fields}
    return Signature(
        Reorder,
        inputs={"x": Input("src", as_reals)} | inputs,
        results={"out": Result("dst")},
        options=("along", "dtype"),
        attr=attr,
    )


_QUANTIZE = _signature("dst")
_DEQUANTIZE = _signature("src")


def _number_or_vector(name: str, value: Any, length: int | None) -> np.ndarray:
    array = real_array(name, value)
    if array.dtype.kind == "b":
        raise InvalidArguments(f"{name}: expected numbers, got bool")
    if array.shape in ((), (1,)):
        return array.reshape(())
    if array.shape != (length,):
        expected = "one number, or an axis" if length is None else f"one number or {length}"
        raise InvalidArguments(f"{name}: expected {expected}, got the shape {array.shape}")
    return array


def _scales(value: Any, length: int | None, allowed_bits: range) -> np.ndarray:
    if type(value) in _FLOAT_SCALARS and 1e-37 < float(value) < 1e38:
        return np.array(value, np.float32)
    given = _number_or_vector("scale", value, length)
    scales = np.asarray(cast(given, DataType.f32), order="C")
    # As integers, the positive finite floats are a range, whatever the caller's float mode.
    bits = scales.view(np.int32)
    if not _lie_in(bits, allowed_bits):
        is_good = (bits >= allowed_bits.start) & (bits < allowed_bits.stop)
        expected = "0 or a positive number" if 0 in allowed_bits else "a positive number"
        _require("scale", is_good, f"{expected} in the range of f32", given)
    return scales


def _zero_points(value: Any, length: int | None, data_type: DataType) -> np.ndarray | None:
    """None if there is nothing to add."""
    allowed = _ZERO_POINTS[data_type]
    if type(value) in _INTEGER_SCALARS and int(value) in allowed:
        return np.array(value, np.int32) if value else None
    given = _number_or_vector("zero_point", value, length)
    fits_by_type = given.dtype == data_type.numpy and data_type not in FP8
    if not (fits_by_type or (given.dtype.kind in "iu" and _lie_in(given, allowed))):
        wide = given.astype(np.float64)
        is_good = (wide >= allowed.start) & (wide < allowed.stop) & (wide == np.rint(wide))
        expected = "0" if data_type in FP8 else f"an integer from {allowed[0]} to {allowed[-1]}"
        _require("zero_point", is_good, f"{expected} for {data_type}", given)
    return None if data_type in FP8 else given.astype(np.int32, order="C")


def _lie_in(integers: np.ndarray, allowed: range) -> bool:
    """On a small array, argmin and argmax take a fifth of the time of min and max."""
    if not integers.size:
        return True
    lowest = integers.item(integers.argmin())
    highest = integers.item(integers.argmax())
    return lowest in allowed and highest in allowed


def _require(name: str, is_good: np.ndarray, expected: str, values: np.ndarray) -> None:
    if not is_good.all():
        index = np.argmin(is_good)
        place = f" at index {index}" if values.ndim else ""
        raise InvalidArguments(f"{name}: expected {expected}, got {values.flat[index]}{place}")
