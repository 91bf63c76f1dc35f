"""The planner of every plugin that is written as a body for the row engine."""

import enum
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs

from prim.codegen.planning.geometry import Operand, require_plain, row_operand
from prim.codegen.planning.tensors import Role
from prim.codegen.rows import base
from prim.codegen.rows.contract import BrokenContract
from prim.codegen.rows.kernel import RowKernel, row_kernel
from prim.codegen.rows.plan import plan_rows
from prim.codegen.rows.problem import RowProblem
from prim.desc import checks
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.layout.strides import Dims, with_extent, without_axis
from prim.desc.op_desc import changed_fields
from prim.desc.primitive_desc import EngineLike, state_of
from prim.desc.tensors import check_broadcast
from prim.engine.implementation import Implementation
from prim.impl.simd.base import FLOAT_TYPES, LAYOUTS, Simd, arithmetic_type_with_integers
from prim.impl.simd.plugins.body import Rows, Usage, Variant, run_body
from prim.impl.simd.plugins.rehearsal import Script, rehearse


class RowImplementation(Simd[Any]):
    """An implementation of an op along an axis, which states only its maths, in `body`.

    It is planned as the built-ins are, for every layout, tier and thread count. The rows are those
    of the first input, along the descriptor's `axis` or else the last.
    """

    priority = Implementation.priority
    supports = FLOAT_TYPES | LAYOUTS
    scalars: ClassVar[Mapping[str, tuple[float, float]]] = {}
    """The fields that `body` reads at run time, each with the least and the most that it takes."""
    _kernel: ClassVar[RowKernel[Script]]

    @staticmethod
    def body(rows: Rows) -> None:
        """Emit the code for a group of rows. It may raise Unimplemented to decline."""
        raise NotImplementedError("a RowImplementation must override body()")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for method in ("__init__", "plan", "build"):
            if getattr(cls, method) is not getattr(RowImplementation, method):
                raise InvalidArguments(
                    f"{cls.__name__}.{method}: cannot be overridden, since one plan serves many "
                    "problems; decline with supports, with scalars, or from body"
                )
        if not inspect.isfunction(cls.body) or len(inspect.signature(cls.body).parameters) != 1:
            raise InvalidArguments(f"{cls.__name__}.body: expected a static method of the rows")
        if not (isinstance(cls.scalars, Mapping) and all(map(_is_range, cls.scalars.values()))):
            raise InvalidArguments(
                f"{cls.__name__}.scalars: expected {{field: (least, most)}}, got {cls.scalars!r}"
            )
        cls._kernel = _kernel_of(cls.body)

    @classmethod
    def name_on(cls, engine: EngineLike) -> str:
        return cls.name

    def require_elements(self) -> None:
        """A new op may have no other implementation, so accept it if there is nothing to write."""
        if self._has_results():
            super().require_elements()

    def _has_results(self) -> bool:
        return any(md.size for md in self.pd.outputs.values())

    def plan(self) -> None:
        pd = self.pd
        if any(isinstance(argument, tuple) for argument in self.arguments.values()):
            raise Unimplemented("a body takes no sequence of tensors")
        if attributes := sorted(changed_fields(pd.attr).keys() - {"scratchpad"}):
            raise Unimplemented(f"a body takes no {', '.join(attributes)}")
        if pd.checked_inputs:
            raise Unimplemented(f"a body cannot check {', '.join(pd.checked_inputs)}")
        variant = self._variant(self._add_scalars())
        script = rehearse(type(self).body, variant, repr(variant.options))
        dims = self.arguments[next(iter(pd.inputs))].dims
        axis = checks.axis(getattr(pd.op_desc, "axis", -1), len(dims))
        operands = self._operands(script.usage, dims, axis)
        if self._has_results():
            problem = RowProblem(self._kernel, script, operands, variant.real)
            plan_rows(self.launch, problem, dims, axis)

    def _add_scalars(self) -> tuple[str, ...]:
        """Every float is passed and guarded, so that no call gets a plan made for another value."""
        fields = attrs.asdict(self.pd.op_desc, recurse=False)
        if unknown := sorted(self.scalars.keys() - fields.keys()):
            raise InvalidArguments(f"scalars: {self.pd.kind} has no field {unknown[0]!r}")
        readable = tuple(name for name in self.scalars if fields[name] is not None)
        for name, value in fields.items():
            if name in readable or isinstance(value, float):
                number = checks.real(name, value)
                self.launch.add_scalars(name, number, name=f"scalar {name}")
                self.launch.restrict(name, *self._range(name, number))
        return readable

    def _range(self, name: str, number: float) -> tuple[float, float]:
        """The values that may share this plan. Those skip dispatch and the descriptor's checks."""
        low, high = self.scalars.get(name, (number, number))
        if not low <= number <= high:
            raise Unimplemented(f"{name} is outside {low:g} to {high:g}")
        if name not in self.supports and name in _optional_fields(self.pd.op_desc):
            return number, number
        low, high = (end if self._is_valid(name, end) else number for end in (low, high))
        return float(low), float(high)

    def _is_valid(self, name: str, number: float) -> bool:
        try:
            attrs.evolve(self.pd.op_desc, **{name: number})
        except (TypeError, ValueError):
            return False
        return True

    def _variant(self, scalars: tuple[str, ...]) -> Variant:
        pd = self.pd
        fields = attrs.asdict(pd.op_desc, recurse=False)
        others = fields.keys() - {"axis", *scalars, *self.arguments}
        types = {md.data_type for md in self.arguments.values()}
        return Variant(
            inputs=tuple((name, md.data_type) for name, md in pd.inputs.items()),
            outputs=tuple((name, md.data_type) for name, md in pd.outputs.items()),
            options=tuple((n, fields[n]) for n in sorted(others) if _is_option(fields[n])),
            scalars=scalars,
            real=arithmetic_type_with_integers(types),
        )

    def _operands(self, usage: Usage, dims: Dims, axis: int) -> list[Operand]:
        """The first input comes first even if it is unused, since it leads the walk."""
        state = state_of(self.pd)
        operands: list[Operand] = []
        for name, md in self.arguments.items():
            if name in usage.by_row:
                operands.append(self._per_row_operand(name, dims, axis))
                state.never_in_place |= {name}  # threads that share a row each load it
            elif name in state.outputs:
                _check_dims(name, "per element", md.dims, dims)
                operands.append(self.operand(name, dims, Role.OUT))
            elif name in usage.by_element or not operands:
                check_broadcast(name, md, dims)
                operands.append(self.operand(name, dims))
        return operands

    def _per_row_operand(self, name: str, dims: Dims, axis: int) -> Operand:
        """It lacks the axis, or has it with an extent of 1."""
        md = require_plain(name, self.arguments[name])
        if md.dims == with_extent(dims, axis, 1):
            strides = with_extent(md.strides, axis, 0)
            return Operand(name, md.data_type, self.launch.slots[name], strides, Role.ROW)
        _check_dims(name, "per row", md.dims, without_axis(dims, axis))
        return row_operand(name, md, self.launch.slots[name], len(dims), axis)


def _kernel_of(body: Callable[[Rows], None]) -> RowKernel[Script]:
    @functools.wraps(body)  # the disk cache then goes by the plugin's source
    def perform(walker: base.Rows, script: Script) -> None:
        if run_body(body, walker, script.variant) != script.usage:
            raise BrokenContract("the body must use the same tensors each time that it is run")

    return row_kernel(operator.attrgetter("passes"))(perform)


def _is_range(ends: Any) -> bool:
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2
    return is_pair and all(isinstance(end, int | float) for end in ends) and ends[0] <= ends[1]


def _optional_fields(desc: Any) -> set[str]:
    """Those that need a word in `supports` to leave their default."""
    return {field.name for field in attrs.fields(type(desc)) if field.default is not attrs.NOTHING}


def _is_option(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(member, float) or _is_option(member) for member in value)
    return value is None or isinstance(value, str | int | enum.Enum)


def _check_dims(name: str, use: str, dims: Dims, expected: Dims) -> None:
    if dims != expected:
        raise TypeError(f"the body uses {name} {use}, which needs dims {expected}, not {dims}")
