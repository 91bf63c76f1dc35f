"""Conversions between stored elements and the lanes that a kernel computes on."""

import enum
from typing import Any

from llvmlite import ir

from prim.desc.data_type import DataType
from prim.impl.vector import x86
from prim.impl.vector.control import Var, when
from prim.impl.vector.emitter import F32, F64, I16, I32, has
from prim.impl.vector.lanes import any_lane
from prim.impl.vector.value import Value, is_nan, maximum, minimum, opaque, where

_SIGN = 0x80000000
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


class Narrowing(enum.Enum):
    """What a store to bf16 must get right, or may assume. Other types are always exact."""

    EXACT = enum.auto()
    """Nearest even, subnormals included."""
    MAY_FLUSH = enum.auto()
    """As EXACT, but a subnormal may become zero."""
    FROM_BF16 = enum.auto()
    """As MAY_FLUSH; all inputs were bf16, so a NaN has no low bits that rounding could carry."""
    ESTIMATE = enum.auto()
    """As FROM_BF16; the value is an approximation anyway, so a tie may go either way."""


def storage(data_type: DataType) -> Any:
    """The LLVM type in memory: 16-bit floats are integers."""
    if data_type in (DataType.f32, DataType.f64):
        return F32 if data_type is DataType.f32 else F64
    return ir.IntType(8 * data_type.itemsize)


def rounder(element: Any) -> float:
    """Adding this to a small float rounds it to an integer, which lands in the sum's low bits."""
    return 1.5 * 2.0 ** (23 if element == F32 else 52)


def widen(stored: Value, data_type: DataType, element: Any) -> Value:
    if data_type is DataType.bf16:
        stored = _from_bfloat16(stored)
    elif data_type is DataType.f16:
        stored = _from_half(stored)
    elif data_type is DataType.bool and element in (F32, F64):
        stored = stored != 0
    elif data_type in (DataType.s8, DataType.u8, DataType.bool):
        stored = stored.to(I32, signed=data_type is DataType.s8)
    return stored.to(element)


def narrow(x: Value, data_type: DataType, narrowing: Narrowing = Narrowing.EXACT) -> Value:
    """Round once to nearest even. Integers saturate, and NaN gives 0."""
    if data_type in (DataType.bf16, DataType.f16):
        x = _to_odd_float(x) if x.element == F64 else x.to(F32)
        return _to_half(x) if data_type is DataType.f16 else _to_bfloat16(x, narrowing)
    if data_type is DataType.bool:
        x = x != 0
    elif not data_type.is_float and x.element in (F32, F64):
        if data_type.itemsize > 1:
            raise TypeError(f"storing floats as {data_type} is not supported")
        low = -128 if data_type is DataType.s8 else 0
        clamped = minimum(maximum(where(is_nan(x), 0.0, x), low), low + 255)
        x = (clamped + rounder(x.element)).bits
    return x.to(storage(data_type))


def _to_odd_float(x: Value) -> Value:
    """f64 to the f32 neighbour with an odd last bit, which a second rounding cannot get wrong."""
    nearest = x.to(F32)
    back = nearest.to(F64)
    return ((nearest.bits - (abs(back) > abs(x)).to(I32)) | (back != x).to(I32)).view(F32)


def _from_bfloat16(stored: Value) -> Value:
    if stored.lanes == 8 and has("avx2"):
        return opaque(x86.to_upper_halves(stored).view(F32))
    x = (stored.to(I32, signed=False) << 16).view(F32)
    # Seeing through to the integers, LLVM would turn a maximum into a compare and a blend.
    return opaque(x) if x.lanes else x


def _to_bfloat16(x: Value, narrowing: Narrowing) -> Value:
    bits = x.bits

    def nearest_even() -> Value:
        return bits + 0x7FFF + ((bits >> 16) & 1)

    def exact() -> Value:
        quiet = (bits & _SIGN) | 0x7FC00000
        return (where(is_nan(x), quiet, nearest_even()) >> 16).to(I16)

    if not x.lanes:
        return exact()
    if has("avx512bf16") and x.lanes == 16:
        if narrowing is not Narrowing.EXACT:
            return x86.to_bfloat16(x)
        awkward = ((bits & _INFINITY) == 0) & ((bits & _MAGNITUDE) != 0)
        usual = x86.to_bfloat16(x)
    else:
        rounded = bits + 0x8000 if narrowing is Narrowing.ESTIMATE else nearest_even()
        usual = (rounded >> 16).to(I16)
        if narrowing in (Narrowing.FROM_BF16, Narrowing.ESTIMATE):
            return usual
        awkward = is_nan(x)
    result = Var(usual)
    with when(any_lane(awkward), likely=False):
        result.value = exact()
    return result.value


def _from_half(stored: Value) -> Value:
    if has("f16c"):
        return stored.view(ir.HalfType()).to(F32)
    bits = stored.to(I32, signed=False)
    magnitude = bits & 0x7FFF
    rebias = where(magnitude >= 0x7C00, bits.like(224 << 23), 112 << 23)
    subnormal = (magnitude.to(F32) * 2.0**-24).bits
    unsigned = where(magnitude < 0x400, subnormal, (magnitude << 13) + rebias)
    return (unsigned | ((bits & 0x8000) << 16)).view(F32)


def _to_half(x: Value) -> Value:
    if has("f16c"):
        return x.to(ir.HalfType()).view(I16)
    magnitude = x.bits & _MAGNITUDE
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    subnormal = (abs(x) + 0.5).bits & 0x7FF  # 0.5 has the spacing of f16's subnormals
    finite = where(magnitude < (113 << 23), subnormal, minimum(normal, 0x7C00))
    return (where(is_nan(x), 0x7E00, finite) | ((x.bits & _SIGN) >> 16)).to(I16)
