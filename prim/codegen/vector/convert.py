"""Conversions between stored elements and the lanes that a kernel computes on."""

import enum
from typing import Any

import numpy as np
from llvmlite import ir

from prim.codegen.vector import small_floats, x86
from prim.codegen.vector.control import Var, when
from prim.codegen.vector.emitter import F32, F64, I16, I32, can
from prim.codegen.vector.lanes import any_lane
from prim.codegen.vector.value import (
    Value,
    intrinsic,
    is_nan,
    is_whole_vector,
    maximum,
    minimum,
    opaque,
    where,
    with_sign_of,
)
from prim.desc.data_type import INTEGERS, DataType
from prim.engine.tiers import Can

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
    """The LLVM type in memory: floats narrower than f32 are integers."""
    if data_type in (DataType.f32, DataType.f64):
        return F32 if data_type is DataType.f32 else F64
    return ir.IntType(8 * data_type.itemsize)


def rounder(element: Any) -> float:
    """Adding this to a small float rounds it to an integer, which lands in the sum's low bits."""
    return 1.5 * 2.0 ** (23 if element == F32 else 52)


def widen(stored: Value, data_type: DataType, element: Any) -> Value:
    if data_type is DataType.bf16:
        stored = _from_bfloat16(stored)
    elif data_type in small_floats.FORMATS:
        stored = _from_small_float(stored, data_type)
    elif data_type is DataType.bool and element in (F32, F64):
        stored = stored != 0
    elif data_type in (DataType.s8, DataType.u8, DataType.bool):
        stored = stored.to(I32, signed=data_type is DataType.s8)
    return stored.to(element)


def narrow(x: Value, data_type: DataType, narrowing: Narrowing = Narrowing.EXACT) -> Value:
    """Round once to nearest even. From floats, integers saturate, and NaN gives 0."""
    if data_type.is_float and data_type.itemsize < 4:
        x = _to_odd_float(x) if x.element == F64 else x.to(F32)
        if data_type is DataType.bf16:
            return _to_bfloat16(x, narrowing)
        return _to_small_float(x, data_type)
    if data_type is DataType.bool:
        x = x != 0
    elif not data_type.is_float and x.element in (F32, F64):
        x = _to_integer(x, data_type)
    return x.to(storage(data_type))


def recast(stored: Value, source: DataType, target: DataType, element: Any) -> Value:
    """Stored elements as those of another type, rounded once. Floats pass through `element`."""
    if source is target:
        return stored
    if source not in (DataType.s32, DataType.s64):
        return narrow(widen(stored, source, element), target)
    if target in INTEGERS:
        return saturated(stored, target)
    if target.is_float and target.itemsize < 4:
        return narrow(_to_odd_double(stored), target)
    return narrow(stored, target)


def saturated(x: Value, data_type: DataType) -> Value:
    """Signed integers as another integer type."""
    limits = np.iinfo(data_type.numpy)
    if limits.bits < x.element.width:
        x = minimum(maximum(x, limits.min), limits.max)
    return x.to(storage(data_type))


def round_even(x: Value) -> Value:
    """The nearest integer; ties go to the even one."""
    if can(Can.ROUND_TO_INTEGER):
        return intrinsic("roundeven", x)
    whole = rounder(x.element) / 1.5
    return with_sign_of(x, where(abs(x) < whole, abs(x) + whole - whole, abs(x)))


def _to_integer(x: Value, data_type: DataType) -> Value:
    """Integer lanes that are in the type's range."""
    limits = np.iinfo(data_type.numpy)
    packs = can(Can.PACK_BYTES) and len(x.parts) == 4 and x.element == F32 and is_whole_vector(x)
    if packs and data_type is DataType.u8:  # there NaN gives the lowest value, which is 0
        return x86.to_bytes(minimum(limits.max, x), signed=False)
    x = where(is_nan(x), 0.0, x)
    if packs and data_type is DataType.s8:
        return x86.to_bytes(minimum(limits.max, x), signed=True)
    if limits.max < rounder(x.element) / 4:
        return (minimum(maximum(x, limits.min), limits.max) + rounder(x.element)).bits
    too_big = x >= limits.max + 1  # the maximum itself has no float
    inside = where(too_big, 0.0, maximum(round_even(x), limits.min))
    return where(too_big, limits.max, inside.to(storage(data_type)))


def _to_odd_double(x: Value) -> Value:
    """Integers as f64. Past 2^53 their low bits are folded into one, for a second rounding."""
    if x.element.width < 64:
        return x.to(F64)
    low = x & 0x7FF
    sticky = (x - low) | where(low != 0, x.like(0x800), 0)
    return where((x > 2**53) | (x < -(2**53)), sticky, x).to(F64)


def _to_odd_float(x: Value) -> Value:
    """f64 to the f32 neighbour with an odd last bit, which a second rounding cannot get wrong."""
    nearest = x.to(F32)
    back = nearest.to(F64)
    return ((nearest.bits - (abs(back) > abs(x)).to(I32)) | (back != x).to(I32)).view(F32)


def _from_bfloat16(stored: Value) -> Value:
    if stored.lanes == 8 and can(Can.PERMUTE_WORDS):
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
    if can(Can.CONVERT_BF16) and x.lanes == 16:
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


def _from_small_float(stored: Value, data_type: DataType) -> Value:
    if data_type is DataType.f16 and can(Can.CONVERT_F16):
        x = stored.view(ir.HalfType()).to(F32)
        # On Arm, LLVM would move a maximum back to f16, where it takes the lanes one by one.
        return opaque(x) if x.lanes else x
    return small_floats.decode(stored, data_type)


def _to_small_float(x: Value, data_type: DataType) -> Value:
    if data_type is DataType.f16 and can(Can.CONVERT_F16):
        return x.to(ir.HalfType()).view(I16)
    return small_floats.encode(x, data_type).to(storage(data_type))
