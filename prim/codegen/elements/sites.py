"""Computes a function's nodes for one vector of scores."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from prim.codegen.compiler.frame import Frame
from prim.codegen.elements.analysis import Function, Varies
from prim.codegen.programs.elements import DECIDING
from prim.codegen.programs.integers import INTEGER_OPERATIONS
from prim.codegen.programs.operations import OPERATIONS, as_number
from prim.codegen.tiles.tensor import Tensor, TensorType
from prim.codegen.vector.convert import widen
from prim.codegen.vector.emitter import I32, I64, builder, current, mangled, width
from prim.codegen.vector.pointer import VectorType, gather
from prim.codegen.vector.value import Value, lanewise, where
from prim.desc.data_type import DataType
from prim.desc.ops.rowwise.indexing import GATHERS, is_integer
from prim.desc.ops.rowwise.program import Node


class Computed(NamedTuple):
    value: Value
    fault: Value | None = None
    """In s32 lanes, the bits of the tables that an index was outside on the way."""


class Site:
    """It computes each node when that is first asked for."""

    def __init__(
        self,
        frame: Frame,
        function: Function,
        lanes: int,
        leaves: Mapping[str, Value],
        across: Varies,
        known: Mapping[int, Computed] = {},
    ) -> None:
        """`leaves` are the score and the indices, and `across` is what differs between lanes."""
        self._frame = frame
        self.function = function
        self._reals = VectorType(function.real, lanes)
        self._leaves = leaves
        self._across = across
        self._known = dict(known)

    def extended(self, known: Mapping[int, Computed] = {}, **leaves: Value) -> "Site":
        """For an inner loop, which has more leaves, and need not compute again what this has."""
        return Site(
            self._frame,
            self.function,
            self._reals.lanes,
            {**self._leaves, **leaves},
            self._across,
            {**self._known, **known},
        )

    def __getitem__(self, place: int) -> Computed:
        if place not in self._known:
            node = self.function.program.nodes[place]
            arguments = [self[each] for each in node.arguments]
            own = self.operate(place, [each.value for each in arguments])
            faults = [each.fault for each in (*arguments, own)]
            fault = merged(each for each in faults if each is not None)
            if fault is not None and self.function.is_mask and node.op in DECIDING:
                for value, own_fault in arguments:
                    decides = value if DECIDING[node.op] else ~value
                    fault = where(
                        decides if own_fault is None else decides & (own_fault == 0), 0, fault
                    )
            self._known[place] = Computed(own.value, fault)
        return self._known[place]

    def real(self, place: int, element: Any) -> Value:
        return as_number(self[place].value, self._reals.full(1.0)).to(element)

    def vector_of(self, place: int) -> VectorType:
        """The lanes that hold a node's value; for a boolean, those of its copy in memory."""
        node = self.function.program.nodes[place]
        if node.is_bool or is_integer(node):
            return self._reals.of(
                DataType.s64 if self.function.facts[place].is_wide else DataType.s32
            )
        return self._reals

    def operate(self, place: int, arguments: Sequence[Value]) -> Computed:
        """One node on these arguments, with only its own fault."""
        node = self.function.program.nodes[place]
        vector = self.vector_of(place)
        if not node.arguments and node.op not in (*GATHERS, "int_place"):
            return Computed(self._leaf(node, vector))
        if node.op in GATHERS:
            return self._gather(node, arguments, vector)
        if node.op == "int_place":
            return Computed(self._flat_index(node, arguments))
        if node.op in INTEGER_OPERATIONS:
            conditions = int(node.op == "int_where")
            integers = arguments[conditions:]
            element = max((vector.element, *(each.element for each in integers)), key=width)
            widened = [each.to(element) for each in integers]
            value = INTEGER_OPERATIONS[node.op].emit(*arguments[:conditions], *widened)
            return Computed(value if node.is_bool else value.to(vector.element))
        if node.op == "int_of" and self.function.facts[place].is_wide:
            return Computed(_truncated(*arguments))
        if node.op in ("int_of", "real_of"):
            return Computed(arguments[0].to(vector.element))
        given: list[Any] = list(arguments)
        exponent = self.function.program.constant(node.arguments[-1])
        if node.op.endswith("power") and exponent is not None:
            given[-1] = exponent
        value = OPERATIONS[node.op].emit_on(given, one=self._reals.full(1.0))
        return Computed(
            value != 0.0 if node.is_bool and value.element == self._reals.element else value
        )

    def _leaf(self, node: Node, vector: VectorType) -> Value:
        number: Any
        if node.op in ("tensor", "int_index"):
            leaf = self._leaves[node.label]
            return leaf.to(vector.element) if leaf.lanes else vector.full(leaf)
        if is_integer(node):
            number = self._frame.integer(node.label) if node.op == "int_number" else int(node.label)
            return vector.full(number)
        number = self._frame.real(node.label) if node.op == "number" else float.fromhex(node.label)
        return self._reals.full(number) != 0.0 if node.is_bool else self._reals.full(number)

    def _checked_indices(self, node: Node, indices: Sequence[Value]) -> "_Indices":
        table = self.function.tables[int(node.label)]
        tensor = Tensor(self._frame, TensorType(table.name, table.data_type, False), self._reals)
        checked = []
        for axis, (place, index) in enumerate(
            zip(node.arguments[::-1], indices[::-1], strict=True)
        ):
            facts = self.function.facts[place]
            if not facts.varies & (self._across | Varies.SCORE):
                index = index.lane(0).to(I64)
            elif table.is_large:
                index = index.to(I64)
            extent = index.like(tensor.extent(axis))
            if facts.may_be_negative:
                index = where(index < 0, index + extent, index)
            is_inside = lanewise(functools.partial(builder().icmp_unsigned, "<"), index, extent)
            checked.append((where(is_inside, index, 0), is_inside))
        inside = functools.reduce(operator.and_, [each for _, each in checked]) if checked else None
        return _Indices(tensor, [index for index, _ in checked], inside)

    def _gather(self, node: Node, indices: Sequence[Value], vector: VectorType) -> Computed:
        table = self.function.tables[int(node.label)]
        tensor, safe, inside = self._checked_indices(node, indices)
        start = tensor.first.cast(DataType.u8)
        offsets = []
        for axis, index in enumerate(safe):
            if index.lanes:
                offsets.append(index.to(I64 if table.is_large else I32) * tensor.stride(axis))
            else:
                start += index * tensor.stride(axis)
        first = start.cast(table.data_type)
        stored = (
            gather(first, sum(offsets[1:], offsets[0]))
            if offsets
            else first.every(0).read(0, vector.lanes)
        )
        value = stored != 0 if node.is_bool else widen(stored, table.data_type, vector.element)
        if inside is None:
            return Computed(value)
        return Computed(value, where(inside, self._reals.of(DataType.s32).full(0), table.fault))

    def _flat_index(self, node: Node, indices: Sequence[Value]) -> Value:
        """By the steps, from the last axis on, in the launch's value "<table> steps"."""
        steps = self._frame.table(f"{self.function.tables[int(node.label)].name} steps")
        total = self._reals.of(DataType.s32).full(0)
        for axis, index in enumerate(self._checked_indices(node, indices).safe):
            total += index.to(I32) * steps[axis].to(I32)
        return total


class _Indices(NamedTuple):
    tensor: Tensor
    safe: list[Value]
    """From the last axis on, with 0 for one that is outside. A scalar serves all lanes."""
    inside: Value | None


def merged(values: Iterable[Value]) -> Value | None:
    """The bits or conditions of them all; None if there are none."""
    listed = list(values)
    return functools.reduce(operator.or_, listed) if listed else None


def frontier(function: Function, is_outer: Sequence[bool], roots: Iterable[int]) -> list[int]:
    """The outer nodes that are roots, or that the roots need by way of inner nodes alone."""
    pending = list(roots)
    seen = set()
    while pending:
        place = pending.pop()
        if place not in seen and not is_outer[place]:
            pending += function.program.nodes[place].arguments
        seen.add(place)
    return sorted(place for place in seen if is_outer[place])


def _truncated(x: Value) -> Value:
    """Floats as s64. They saturate, and NaN gives 0."""
    result = ir.VectorType(I64, x.lanes)
    return Value(
        current().call(f"llvm.fptosi.sat.{mangled(result)}.{mangled(x.ir.type)}", result, x.ir)
    )
