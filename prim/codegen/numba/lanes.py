"""A Numba type for a SIMD vector of numbers, so that scalar code can serve many rows at once.

Arithmetic and comparisons work on each lane. A plain number that meets a vector is repeated.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from prim.codegen.numba.sizes import LANES
from prim.codegen.vector.emitter import emitting_into
from prim.codegen.vector.value import Value, splat


class Lanes(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Lanes{LANES}({element})")

    def unify(self, _context: Any, other: Any) -> Any:
        """Lets `total = 0.0` become a vector when vectors are added to it."""
        return common_type(self, other)

    def can_convert_from(self, _context: Any, other: Any) -> Any:
        common = common_type(self, other)
        return common and (Conversion.safe if common == self else Conversion.unsafe)


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


def element_of(given: Any) -> Any:
    """The type of a number, or of one lane."""
    return given.element if isinstance(given, Lanes) else types.unliteral(given)


def shaped_like(element: Any, *given: Any) -> Any:
    """A vector of `element` if any of the given types is a vector, or else `element`."""
    return Lanes(element) if any(isinstance(each, Lanes) for each in given) else element


def common_type(*given: Any) -> Any:
    """The type of arithmetic on these: int64, f32 if all are f32, or f64. None for non-numbers."""
    elements = {element_of(each) for each in given}
    if not all(isinstance(each, types.Float | types.Integer) for each in elements):
        return None
    if all(isinstance(each, types.Integer) for each in elements):
        return shaped_like(types.int64, *given)
    return shaped_like(types.float32 if elements == {types.float32} else types.float64, *given)


@lower_cast(types.Number, Lanes)
def _repeat(context: Any, builder: Any, source: Any, target: Lanes, number: Any) -> Any:
    with emitting_into(builder):
        return splat(context.cast(builder, number, source, target.element), LANES)


@lower_cast(Lanes, Lanes)
def _convert(context: Any, builder: Any, source: Lanes, target: Lanes, vector: Any) -> Any:
    signed = getattr(source.element, "signed", True)
    with emitting_into(builder):
        return Value(vector).to(context.get_value_type(target.element), signed=signed).ir


def _define(function: Callable[..., Any], operands: int, *, gives_bool: bool = False) -> None:
    """Make a Python operator do to `Lanes` what it does to a `Value`."""

    def signature(*given: Any) -> Any:
        common = common_type(*given)
        if not isinstance(common, Lanes):
            return None
        return (Lanes(types.boolean) if gives_bool else common)(*[common] * operands)

    typer = (lambda x: signature(x)) if operands == 1 else (lambda x, y: signature(x, y))
    type_callable(function)(lambda _context: typer)

    @lower_builtin(function, *[Lanes] * operands)
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        with emitting_into(builder):
            return function(*map(Value, arguments)).ir


for _function in (operator.neg, abs):
    _define(_function, 1)
for _name in ("add", "sub", "mul", "truediv", "iadd", "isub", "imul", "itruediv"):
    _define(getattr(operator, _name), 2)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    _define(getattr(operator, _name), 2, gives_bool=True)
