"""Scalar functions for @njit code. Each is inlined without a branch, so its loop vectorises."""

import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from prim.desc.data_type import DataType
from prim.impl.vector import float_mode, maths
from prim.impl.vector.convert import narrow, widen
from prim.impl.vector.emitter import F32, builder, emitting_into
from prim.impl.vector.value import Value, maximum


def _inlined(signature: Any, emit: Callable[..., Value]) -> Any:
    """What an intrinsic returns: the vector layer writes its code into Numba's function."""

    def generate(_context: Any, numbas_builder: Any, _signature: Any, arguments: Any) -> Any:
        with emitting_into(numbas_builder):
            return emit(*map(Value, arguments)).ir

    return signature, generate


def _float_type(*given: Any) -> Any:
    """f32 if all are f32; f64 for other real numbers; None, which Numba reports, for the rest."""
    if not all(isinstance(each, types.Float | types.Integer) for each in given):
        return None
    return types.float32 if set(given) == {types.float32} else types.float64


def _of_floats(emit: Callable[..., Value], *given: Any) -> Any:
    real = _float_type(*given)
    return real and _inlined(real(*[real] * len(given)), emit)


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """e to the power of an f32 or f64, within two units in the last place."""
    return _of_floats(maths.exp, x)


@intrinsic
def exp_nonpositive(_: Any, x: Any) -> Any:
    """A quicker `exp` for x <= 0 or NaN. In f32, a result below 1e-38 may be 0."""
    return _of_floats(maths.exp_nonpositive, x)


@intrinsic
def log(_: Any, x: Any) -> Any:
    """The natural logarithm of an f32 or f64."""
    return _of_floats(maths.log, x)


@intrinsic
def running_max(_: Any, top: Any, x: Any) -> Any:
    """`top = running_max(top, x)` in a loop: the largest value, leaving out NaNs."""

    def emit(top: Value, x: Value) -> Value:
        # LLVM reorders a maximum only if promised that it meets no NaN, so that is made true.
        flags = ("nnan", "nsz")
        number = maximum(x, -math.inf).ir
        is_larger = builder().fcmp_ordered(">", number, top.ir, flags=flags)
        return Value(builder().select(is_larger, number, top.ir, flags=flags))

    return _of_floats(emit, top, x)


@intrinsic
def running_sum(_: Any, total: Any, x: Any) -> Any:
    """`total = running_sum(total, x)` in a loop: a sum whose terms may be added in any order."""

    def emit(total: Value, x: Value) -> Value:
        return Value(builder().fadd(total.ir, x.ir, flags=("reassoc",)))

    return _of_floats(emit, total, x)


def _from_bits(bits: Any, data_type: DataType) -> Any:
    if not isinstance(bits, types.Integer):
        return None
    return _inlined(types.float32(types.uint16), lambda x: widen(x, data_type, F32))


def _to_bits(x: Any, data_type: DataType) -> Any:
    real = _float_type(x)
    return real and _inlined(types.uint16(real), lambda x: narrow(x, data_type))


@intrinsic
def bf16_to_f32(_: Any, bits: Any) -> Any:
    """The value of a bf16, given as its 16 bits."""
    return _from_bits(bits, DataType.bf16)


@intrinsic
def f16_to_f32(_: Any, bits: Any) -> Any:
    """The value of an f16, given as its 16 bits."""
    return _from_bits(bits, DataType.f16)


@intrinsic
def f32_to_bf16(_: Any, x: Any) -> Any:
    """The nearest bf16, as a uint16; ties go to even. An f64 is rounded once too."""
    return _to_bits(x, DataType.bf16)


@intrinsic
def f32_to_f16(_: Any, x: Any) -> Any:
    """The nearest f16, as a uint16; ties go to even. An f64 is rounded once too."""
    return _to_bits(x, DataType.f16)


@intrinsic
def enter_default_float_mode(_: Any) -> Any:
    """Make this thread round to nearest and keep subnormals. Gives the mode that it had."""
    return _inlined(types.int64(), float_mode.set_default)


@intrinsic
def restore_float_mode(_: Any, mode: Any) -> Any:
    """Undo `enter_default_float_mode`, given its result."""
    return _inlined(types.int64(types.int64), _restored)


def _restored(mode: Value) -> Value:
    float_mode.restore(mode)
    return mode
