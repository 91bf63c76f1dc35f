"""Maths for @njit loops, on numbers or on the vectors that a bundle gives.

Each function is inlined and has no branch, so a loop that calls it can still be vectorised.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from prim.codegen.numba.bundles import Bundle
from prim.codegen.numba.lanes import Lanes, common_type, element_of, shaped_like
from prim.codegen.numba.sizes import LANES
from prim.codegen.vector import float_mode, maths, value
from prim.codegen.vector.convert import narrow, widen
from prim.codegen.vector.emitter import F32, F64, builder, emitting_into
from prim.codegen.vector.value import Value, maximum
from prim.desc.data_type import DataType

_SIXTEEN_BIT_FLOATS = {types.uint16: DataType.bf16, types.int16: DataType.f16}
_WIDE_FLOATS = {types.float32: F32, types.float64: F64}


def _prefer_wide_vectors(function: Any) -> None:
    """On Intel, LLVM would leave half of each 512-bit register unused. Other CPUs ignore this."""
    set.add(function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own add refuses it


def _inlined(signature: Any, emit: Callable[..., Value]) -> Any:
    """The signature and code of an intrinsic. The vector layer emits into Numba's function."""

    def generate(_context: Any, numbas_builder: Any, _signature: Any, arguments: Any) -> Any:
        _prefer_wide_vectors(numbas_builder.function)
        with emitting_into(numbas_builder):
            return emit(*map(Value, arguments)).ir

    return signature, generate


def _float_type(*given: Any) -> Any:
    """f32 if all are f32; f64 for other real numbers; None, which Numba reports, for the rest."""
    return common_type(types.float32, *given)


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
def expm1(_: Any, x: Any) -> Any:
    """exp(x) - 1, accurate near 0."""
    return _of_floats(maths.expm1, x)


@intrinsic
def log1p(_: Any, x: Any) -> Any:
    """log(1 + x), accurate near 0."""
    return _of_floats(maths.log1p, x)


@intrinsic
def where(_: Any, condition: Any, x: Any, y: Any) -> Any:
    """x where the condition holds, and y elsewhere."""
    common = common_type(x, y)
    if element_of(condition) != types.boolean or not common:
        return None
    result = shaped_like(element_of(common), condition, common)
    return _inlined(result(types.unliteral(condition), result, result), value.where)


@intrinsic
def in_any_row(_: Any, condition: Any) -> Any:
    """Whether a comparison holds in any lane. A plain bool is given back."""

    def emit(holds: Value) -> Value:
        if not holds.lanes:
            return holds
        return Value(builder().bitcast(holds.ir, ir.IntType(LANES))) != 0

    if element_of(condition) != types.boolean:
        return None
    return _inlined(types.boolean(types.unliteral(condition)), emit)


@intrinsic
def lane(_: Any, vector: Any, index: Any) -> Any:
    """One row's number from a vector. The index wraps around at LANES."""
    if not (isinstance(vector, Lanes) and isinstance(index, types.Integer)):
        return None
    return _inlined(vector.element(vector, types.intp), lambda x, at: x.lane(at % LANES))


@intrinsic
def running_max(_: Any, row_max: Any, x: Any) -> Any:
    """`row_max = running_max(row_max, x)` in a loop: the largest value, leaving out NaNs."""

    def emit(row_max: Value, x: Value) -> Value:
        if x.lanes:
            return maximum(x, row_max)
        # LLVM reorders a maximum only if promised that it meets no NaN, so that is made true.
        flags = ("nnan", "nsz")
        number = maximum(x, -math.inf).ir
        is_larger = builder().fcmp_ordered(">", number, row_max.ir, flags=flags)
        return Value(builder().select(is_larger, number, row_max.ir, flags=flags))

    return _of_floats(emit, row_max, x)


@intrinsic
def running_sum(_: Any, total: Any, x: Any) -> Any:
    """`total = running_sum(total, x)` in a loop: a sum whose terms may be added in any order."""

    def emit(total: Value, x: Value) -> Value:
        return Value(builder().fadd(total.ir, x.ir, flags=("reassoc",)))

    return _of_floats(emit, total, x)


@intrinsic
def as_type_of(_: Any, x: Any, like: Any) -> Any:
    """x in the float type of `like`: a number, a vector, an array or a bundle.

    Numba has no 16-bit floats, so here uint16 stands for bf16 and int16 for f16.
    """
    source = element_of(x)
    target = like.dtype if isinstance(like, types.Array | Bundle) else element_of(like)
    if not common_type(x) or target not in _SIXTEEN_BIT_FLOATS | _WIDE_FLOATS:
        return None

    def emit(number: Value, _like: Value) -> Value:
        if source in _SIXTEEN_BIT_FLOATS:
            number = widen(number, _SIXTEEN_BIT_FLOATS[source], F32)
        elif isinstance(source, types.Integer):
            number = number.to(F64, signed=source.signed)
        if target in _SIXTEEN_BIT_FLOATS:
            return narrow(number, _SIXTEEN_BIT_FLOATS[target])
        return number.to(_WIDE_FLOATS[target])

    return _inlined(shaped_like(target, x)(types.unliteral(x), like), emit)


def _from_bits(bits: Any, data_type: DataType) -> Any:
    if not isinstance(bits, types.Integer):
        return None
    return _inlined(types.float32(types.uint16), lambda x: widen(x, data_type, F32))


def _to_bits(x: Any, data_type: DataType) -> Any:
    real = _float_type(x)
    return real and _inlined(shaped_like(types.uint16, x)(real), lambda x: narrow(x, data_type))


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
