"""The descriptors of row functions: each has a class of its own, in one family."""

import functools
from typing import Any, ClassVar

import attrs

from prim.desc import checks
from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import FLOATS, arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import without_axis
from prim.desc.op_desc import OpFamily, fields_by_name
from prim.desc.ops.rowwise.definition import Definition
from prim.desc.ops.rowwise.program import Program
from prim.desc.pd_state import Argument
from prim.desc.primitive_desc import Declared
from prim.desc.tensors import check_broadcast, output, tensor, writable


class RowwisePrimitiveDesc(AxisPrimitiveDesc["Rowwise"]):
    dst_md: Argument  # type: ignore[assignment]

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        results = []
        for md in op.results():
            if md.is_any and md.dims == self._data.dims:
                md = self.follow(md, self._data)
            elif md.is_any:
                md = MemoryDesc(md.dims, md.data_type)
            results.append(md)
        return op.tensors(), {"dst": tuple(results) if op.program.returns_tuple else results[0]}

    @property
    def _data(self) -> MemoryDesc:
        return first_input(self._op_desc)

    def _never_in_place(self) -> frozenset[str]:
        """A broadcast tensor is read again for other rows."""
        tensors = self._op_desc.tensors()
        return frozenset(name for name, md in tensors.items() if md.dims != self._data.dims)

    @property
    def prop_kind(self) -> str:
        return "forward_inference"


class Rowwise(OpFamily[RowwisePrimitiveDesc]):
    """The base of the descriptors that `prim.rowwise` makes.

    Their fields are the function's tensors, `dst`, `axis`, and the function's numbers and flags.
    """

    __slots__ = ()

    kind = "rowwise"
    pd_class = RowwisePrimitiveDesc
    definition: ClassVar[Definition]
    dst: Any
    axis: int
    program: Program

    def __attrs_post_init__(self) -> None:
        first = tensor(self.definition.tensors[0], first_input(self), FLOATS)
        tensors = self.tensors()
        for name, md in tensors.items():
            check_broadcast(name, tensor(name, md), first.dims)
        self._set("axis", checks.axis(self.axis, first.ndims))
        self._set("program", present_program(self))
        has_rows = 0 not in without_axis(first.dims, self.axis)
        if self.program.needs_elements and has_rows and first.dims[self.axis] == 0:
            raise InvalidArguments(f"{self.kind}: an empty row has no max or min")
        if self.dst is not None:
            results = self.results()
            self._set("dst", tuple(results) if self.program.returns_tuple else results[0])

    def tensors(self) -> dict[str, MemoryDesc]:
        """Those that are present."""
        mds = {name: getattr(self, name) for name in self.definition.tensors}
        return {name: md for name, md in mds.items() if md is not None}

    def numbers(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in self.definition.numbers}

    def results(self) -> list[MemoryDesc]:
        """The md of each result, with the layout "any" where none was given."""
        found = []
        first = first_input(self)
        for number, md in enumerate(per_result("dst", self.dst, self.program)):
            name = f"dst[{number}]" if self.program.returns_tuple else "dst"
            like = getattr(self, self.definition.like[number]) if self.definition.like else first
            dims, data_type = like.dims, like.data_type
            if not self.program.is_per_element(number):
                dims, data_type = without_axis(first.dims, self.axis), arithmetic_type(data_type)
            checked = writable(
                name, output(name, "any" if md is None else md, FLOATS, dims, data_type)
            )
            assert checked is not None
            found.append(checked)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        fields = fields_by_name(self)
        del fields["program"]
        return functools.partial(self.definition.owner.descriptor, **fields), ()


def first_input(op: Rowwise) -> MemoryDesc:
    """The tensor to which the others broadcast."""
    return getattr(op, op.definition.tensors[0])


def present_program(op: Rowwise) -> Program:
    """What the function computes now. The descriptor keeps what it did when that was made."""
    mds = [getattr(op, name) for name in op.definition.tensors]
    types = tuple([None if md is None else md.data_type.numpy for md in mds])
    flags = tuple(flags_of(op).values())
    return op.definition.traced(types, flags, first_input(op).dims[op.axis]).program


def flags_of(op: Rowwise) -> dict[str, bool]:
    return {name: getattr(op, name) for name in op.definition.flags}


def summed_results(op: Rowwise) -> tuple[int, ...]:
    """The numbers of the results that are summed over rows: gradients of broadcast tensors."""
    return tuple(
        number
        for number, md in enumerate(op.results())
        if op.program.is_per_element(number) and md.dims != first_input(op).dims
    )


def _unpickled(owner: Any, fields: dict[str, Any]) -> Rowwise:
    """Pickles of 0.2.0 name this function."""
    return owner.descriptor(**fields)


def per_result(name: str, given: Any, program: Program) -> tuple[Any, ...]:
    """`dst` or `out` as one entry for each result."""
    count = len(program.results)
    if given is None or not program.returns_tuple:
        return (given,) * count
    if not isinstance(given, list | tuple) or len(given) != count:
        got = len(given) if isinstance(given, list | tuple) else type(given).__name__
        raise InvalidArguments(f"{name}: expected a sequence of {count} results, got {got}")
    return tuple(given)


def descriptor_class(definition: Definition) -> type[Rowwise]:
    first, *others = definition.tensors
    fields = {first: attrs.field()} | {name: attrs.field(default=None) for name in others}
    fields["dst"] = attrs.field(default=None)
    fields["axis"] = attrs.field(default=-1, kw_only=True)
    for name, default in definition.numbers.items():
        fields[name] = attrs.field(
            default=attrs.NOTHING if default is None else default,
            converter=functools.partial(checks.real, name),
            kw_only=True,
        )
    for name, default in definition.flags.items():
        converter = functools.partial(checks.flag, name)
        fields[name] = attrs.field(default=default, converter=converter, kw_only=True)
    fields["program"] = attrs.field(init=False, repr=False)
    optional = tuple(n for n in others if definition.signature.parameters[n].default is None)
    members = {"kind": definition.name, "definition": definition, "optional_tensors": optional}
    cls = type(definition.name, (Rowwise,), members)
    return attrs.frozen(cls, these=fields, repr=False, cache_hash=True)
