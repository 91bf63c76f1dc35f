"""Run-time numbers and vectors, with Python's operators."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from prim.codegen.vector.emitter import (
    F32,
    F64,
    I1,
    I32,
    I64,
    builder,
    can,
    current,
    mangled,
    width,
)
from prim.engine.tiers import TIERS, Can

ValueLike: TypeAlias = "Value | float | int"


def _operator(floats: str, integers: str, reflected: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: ValueLike) -> "Value":
        def emit(x: ir.Value, y: ir.Value) -> ir.Value:
            instruction = floats if _is_float(x.type) else integers
            if not instruction:
                raise TypeError(f"this operator is not defined for {x.type}")
            return getattr(builder(), instruction)(x, y)

        return lanewise(emit, other, self) if reflected else lanewise(emit, self, other)

    return apply


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def emit(x: ir.Value, y: ir.Value) -> ir.Value:
        if not _is_float(x.type):
            return builder().icmp_signed(symbol, x, y)
        compare = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        return compare(symbol, x, y)

    return lambda self, other: lanewise(emit, self, other)


class Value:
    """A scalar, a vector, or several vectors (`parts`) that every operation handles in turn.

    Scalars and Python numbers take the type of the vector that they meet. `//` and `%` are for
    non-negative integers, and `>>` shifts zeros in.
    """

    __slots__ = ("parts",)
    __array_ufunc__ = None

    def __init__(self, *parts: ir.Value) -> None:
        self.parts = parts

    @staticmethod
    def join(values: Iterable["Value"]) -> "Value":
        """One value with the parts of all of them."""
        return Value(*(part for value in values for part in value.parts))

    def split(self) -> list["Value"]:
        """Each part as a value of its own."""
        return [Value(part) for part in self.parts]

    @property
    def ir(self) -> Any:
        """The LLVM value of the only part."""
        if len(self.parts) != 1:
            raise TypeError(f"expected one vector, got {self}: take each of its split() in turn")
        return self.parts[0]

    @property
    def element(self) -> Any:
        """The LLVM type of one lane."""
        return _element(self.parts[0].type)

    @property
    def lanes(self) -> int:
        """The lanes in each part; 0 for a scalar."""
        return getattr(self.parts[0].type, "count", 0)

    def like(self, other: ValueLike) -> "Value":
        """`other` in this value's type and shape."""
        return lanewise(lambda _, y: y, self, other)

    def zeros(self) -> "Value":
        """A constant of this value's type and shape."""
        return Value(*(_constant(part.type, 0) for part in self.parts))

    def to(self, element: Any, *, signed: bool = True) -> "Value":
        """Convert each lane as C would."""
        return Value(*(_convert(part, element, signed) for part in self.parts))

    def view(self, element: Any) -> "Value":
        """The same bits, read as another element type of the same width."""
        return Value(*(builder().bitcast(p, _shaped(element, p.type)) for p in self.parts))

    @property
    def bits(self) -> "Value":
        """The same bits, as integers."""
        return self.view(ir.IntType(width(self.element)))

    def lane(self, index: ValueLike) -> "Value":
        """One lane, as a scalar."""
        if not self.lanes:
            raise TypeError(f"{self} is a scalar already, and has no lanes")
        if not isinstance(index, Value) and not 0 <= index < self.lanes:
            raise IndexError(f"lane: expected 0 to {self.lanes - 1}, got {index}")
        return Value(builder().extract_element(self.ir, as_scalar("lane", index).ir))

    __add__ = _operator("fadd", "add")
    __radd__ = _operator("fadd", "add", True)
    __sub__ = _operator("fsub", "sub")
    __rsub__ = _operator("fsub", "sub", True)
    __mul__ = _operator("fmul", "mul")
    __rmul__ = _operator("fmul", "mul", True)
    __truediv__ = _operator("fdiv", "")
    __rtruediv__ = _operator("fdiv", "", True)
    __floordiv__ = _operator("", "udiv")
    __mod__ = _operator("", "urem")
    __and__ = _operator("", "and_")
    __or__ = _operator("", "or_")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    __eq__ = _comparison("==")  # type: ignore[assignment]
    __ne__ = _comparison("!=")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        return lanewise(builder().fneg, self) if _is_float(self.element) else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return intrinsic("fabs", self) if _is_float(self.element) else maximum(self, -self)

    def __bool__(self) -> bool:
        raise TypeError("a Value is only known at run time: use when() or where(), not if or max")

    def __repr__(self) -> str:
        return f"<Value {len(self.parts)} x {self.parts[0].type}>"


def as_value(operand: ValueLike) -> Value:
    """A Python integer as an s64 scalar, a float as an f64 one."""
    if isinstance(operand, Value):
        return operand
    return Value(_constant(F64 if isinstance(operand, float | np.floating) else I64, operand))


def as_scalar(name: str, operand: ValueLike) -> Value:
    """As `as_value`, where a vector would make no sense."""
    value = as_value(operand)
    if value.lanes:
        raise TypeError(f"{name}: expected a scalar, got {value}: pick a lane, as with .lane(0)")
    return value


def check_condition(name: str, condition: Value) -> None:
    if not isinstance(condition, Value):
        raise TypeError(f"{name}: {condition!r} is known at compile time: use Python's if")
    if condition.element != I1:
        raise TypeError(f"{name}: expected a comparison, such as x != 0, got {condition}")


def lanewise(emit: Callable[..., ir.Value], *operands: ValueLike) -> Value:
    """Bring the operands to one type and shape, and emit one instruction for each part."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    if not any(value.lanes for value in values):
        values += [as_value(x) for x in operands if isinstance(x, float)]
        floats = [value for value in values if _is_float(value.element)]
        given = [value for value in floats if any(value is operand for operand in operands)]
        values = given or floats or values or [as_value(operands[0])]
    widest = max(values, key=lambda v: (v.lanes, len(v.parts), width(v.element)))
    columns = [_matched(operand, widest) for operand in operands]
    return Value(*(emit(*row) for row in zip(*columns, strict=True)))


def _matched(operand: ValueLike, widest: Value) -> tuple[ir.Value, ...]:
    wanted = widest.parts[0].type
    count = len(widest.parts)
    if not isinstance(operand, Value):
        return (_constant(wanted, operand),) * count
    if not operand.lanes:
        scalar = _convert(operand.ir, widest.element, True)
        return (splat(scalar, widest.lanes) if widest.lanes else scalar,) * count
    if operand.parts[0].type != wanted or len(operand.parts) not in (1, count):
        raise TypeError(f"cannot combine {operand} with {widest}")
    return operand.parts * (count // len(operand.parts))


def splat(scalar: ir.Value, lanes: int) -> ir.Value:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder().insert_element(empty, scalar, I32(0))
    return builder().shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def _constant(llvm_type: Any, number: Any) -> ir.Value:
    element = _element(llvm_type)
    if element == F32:
        with np.errstate(over="ignore"):
            number = float(np.float32(number))
    elif element == F64:
        number = float(number)
    elif isinstance(number, float | np.floating):
        raise TypeError(f"cannot combine the float {number} with integer lanes")
    else:
        number = int(number)
    if element is llvm_type:
        return element(number)
    constant = ir.FormattedConstant(element, f"splat ({element(number)})")
    constant.type = llvm_type  # llvmlite would spell out every lane, which slows compilation
    return constant


def _element(llvm_type: Any) -> Any:
    return llvm_type.element if isinstance(llvm_type, ir.VectorType) else llvm_type


def _shaped(element: Any, like: Any) -> Any:
    return ir.VectorType(element, like.count) if isinstance(like, ir.VectorType) else element


def _is_float(llvm_type: Any) -> bool:
    return not isinstance(_element(llvm_type), ir.IntType)


def _convert(x: ir.Value, element: Any, signed: bool) -> ir.Value:
    old = _element(x.type)
    b = builder()
    if old == element:
        return x
    signed = signed and old != I1
    if _is_float(old) != _is_float(element):
        convert = b.fptosi if _is_float(old) else b.sitofp if signed else b.uitofp
    elif _is_float(old):
        convert = b.fpext if element == F64 or isinstance(old, ir.HalfType) else b.fptrunc
    else:
        convert = b.trunc if element.width < old.width else b.sext if signed else b.zext
    return convert(x, _shaped(element, x.type))


def intrinsic(name: str, *operands: ValueLike) -> Value:
    def emit(*parts: ir.Value) -> ir.Value:
        return current().call(f"llvm.{name}.{mangled(parts[0].type)}", parts[0].type, *parts)

    return lanewise(emit, *operands)


def where(condition: Value, x: ValueLike, y: ValueLike) -> Value:
    """x in the lanes where the condition holds, else y."""
    check_condition("where", condition)
    shape = lanewise(lambda first, _: first, x, y)
    if condition.lanes and (not shape.lanes or len(shape.parts) < len(condition.parts)):
        one = shape.parts[0] if shape.lanes else splat(shape.ir, condition.lanes)
        shape = Value(*[one] * len(condition.parts))
    tests = condition.parts * (len(shape.parts) // len(condition.parts))
    rows = zip(tests, shape.parts, shape.like(y).parts, strict=True)
    return Value(*(builder().select(*row) for row in rows))


def maximum(x: ValueLike, y: ValueLike) -> Value:
    """The larger of x and y, lane by lane; y if either is NaN."""
    if _is_number(x) and _propagates_nan(y):
        return intrinsic("maximum", x, y)
    return where(lanewise(lambda first, _: first, x, y) > y, x, y)


def minimum(x: ValueLike, y: ValueLike) -> Value:
    """The smaller of x and y, lane by lane; y if either is NaN."""
    if _is_number(x) and _propagates_nan(y):
        return intrinsic("minimum", x, y)
    return where(lanewise(lambda first, _: first, x, y) < y, x, y)


def quick_maximum(x: ValueLike, y: Value) -> Value:
    """The larger in one instruction: NaN if y is, and either of them if only x is."""
    return intrinsic("maximum", x, y) if _propagates_nan(y) else maximum(x, y)


def quick_minimum(x: ValueLike, y: Value) -> Value:
    return intrinsic("minimum", x, y) if _propagates_nan(y) else minimum(x, y)


def maximum_or_nan(x: Value, y: ValueLike) -> Value:
    """As NumPy's maximum: NaN if either is."""
    return intrinsic("maximum", x, y) if _propagates_nan(x) else where(is_nan(x), x, maximum(x, y))


def minimum_or_nan(x: Value, y: ValueLike) -> Value:
    return intrinsic("minimum", x, y) if _propagates_nan(x) else where(is_nan(x), x, minimum(x, y))


def _is_number(x: ValueLike) -> bool:
    return not isinstance(x, Value) and not math.isnan(x)


def _propagates_nan(x: ValueLike) -> bool:
    return isinstance(x, Value) and _is_float(x.element) and can(Can.PROPAGATE_NAN)


def with_sign_of(x: Value, magnitude: Value) -> Value:
    return intrinsic("copysign", magnitude, x)


def muladd(x: ValueLike, y: ValueLike, z: ValueLike) -> Value:
    """x * y + z, with one rounding where the tier has FMA."""
    return intrinsic("fmuladd", x, y, z)


def sqrt(x: Value) -> Value:
    """The square root of x, correctly rounded."""
    return intrinsic("sqrt", x)


def count_zeros(bits: Value, *, leading: bool) -> Value:
    """The zero bits at one end of a scalar integer."""
    name = f"llvm.{'ctlz' if leading else 'cttz'}.{mangled(bits.element)}"
    return Value(current().call(name, bits.element, bits.ir, I1(0)))


def opaque(x: Value) -> Value:
    """The float x, but LLVM cannot tell where it came from."""
    return intrinsic("arithmetic.fence", x)


def opaque_integer(x: Value) -> Value:
    """The scalar integer x, which LLVM cannot take for a constant. It costs no instruction."""
    identity = ir.InlineAsm(ir.FunctionType(x.element, [x.element]), "", "=r,0")
    return Value(builder().call(identity, [x.ir], attrs=("readnone",)))


def is_whole_vector(x: Value) -> bool:
    """Whether each part fills one of the tier's registers."""
    return x.lanes * width(x.element) == 8 * TIERS[current().tier].vector_bytes


def is_nan(x: Value) -> Value:
    return x != x


def either_is_nan(x: Value, y: Value) -> Value:
    """NaN where x or y is, else 0. It is one instruction: a true comparison's bits are a NaN."""
    unordered = lanewise(lambda a, b: builder().fcmp_unordered("uno", a, b), x, y)
    return (-unordered.to(x.bits.element)).view(x.element)
