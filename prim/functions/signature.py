"""An op's call, declared once. Its cache key, descriptor and results all follow from this."""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy import ndarray

from prim.desc.data_type import DataType, arithmetic_type, data_type_of
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims, without_axes
from prim.desc.layout.tags import MAX_NDIMS
from prim.desc.primitive_desc import Problem
from prim.engine.runner import capacity
from prim.functions.arguments import as_floats
from prim.functions.axes import axes_of

Tensors = dict[str, Any]
"""By the op's own names. None stands for one that is absent. A sequence has name[0], name[1]..."""
Fields = dict[str, Any]
"""The options and the numbers, by name."""


class Input(NamedTuple):
    label: str
    """What the function calls it."""
    convert: Callable[[str, Any], np.ndarray] = as_floats
    per_row: bool = False
    """Whether it has a value for each row, rather than one for each element."""
    in_place: bool = True
    """Whether a result may be the same memory."""
    optional: bool = False


def same_shape(shape: Dims, tensors: Tensors, fields: Fields) -> Dims:
    return shape


def row_shape(shape: Dims, tensors: Tensors, fields: Fields) -> Dims:
    return without_axes(shape, axes_of(fields.get("axis", -1), len(shape)))


def loss_shape(shape: Dims, tensors: Tensors, fields: Fields) -> Dims:
    return row_shape(shape, tensors, fields) if fields["reduction"] == "none" else ()


class Result(NamedTuple):
    """Its shape and its type are rules, applied to those of the input that it is `like`."""

    shape: Callable[[Dims, Tensors, Fields], Dims] = same_shape
    data_type: Callable[[DataType], DataType] = lambda own: own
    """The option "dtype" overrides it."""
    like: str = ""
    """By default, the first input."""
    per_row: bool = False
    """If not, it has that input's rank, and a new one has its dimensions in the same order."""
    only_if: str = ""
    """The option that asks for it, if it is optional."""


PER_ROW = Result(row_shape, arithmetic_type, per_row=True)
LOSS = Result(loss_shape, arithmetic_type, per_row=True)


def optional_type(value: Any) -> DataType | None:
    return None if value is None else data_type_of(value, "dtype")


def unchecked(value: Any) -> Any:
    """For an option that cannot be checked without the tensors, such as an axis."""
    return value


def one_number(check: Callable[[Any], float]) -> Callable[[Any], tuple[float, ...]]:
    return lambda value: (check(value),)


@attrs.define(eq=False)
class Signature:
    op: Any
    """The descriptor's class. It is given the tensors and fields that have its fields' names."""
    inputs: Mapping[str, Input]
    results: Mapping[str, Result]
    options: Mapping[str, Callable[[Any], Any]] = attrs.Factory(dict)
    """What a plan depends on, each with the check that gives its canonical form."""
    numbers: Mapping[str, Callable[[Any], tuple[float, ...]]] = attrs.Factory(dict)
    """What a kernel reads at run time, each with the check that gives the floats to pass."""
    prepare: Callable[[Tensors, Fields], None] = lambda inputs, fields: None
    """Checks and conversions that involve several arguments. It changes the two in place."""
    attr: Callable[[Mapping[str, MemoryDesc], Fields], Any] | None = None
    """The attributes, from the tensors' mds and the fields."""
    varying: str = ""
    """What may differ between calls of one plan: the "last axis", the whole "size", or nothing.

    With "lengths", a subclass's `key` decides, and results get their shapes anew in each call.
    """

    leader: str = attrs.field(init=False)
    _per_element: set[str] = attrs.field(init=False)
    option_values: Callable[[Fields], Any] = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.leader = next(iter(self.inputs))
        tensors: dict[str, Input | Result] = {**self.inputs, **self.results}
        self._per_element = {name for name, each in tensors.items() if not each.per_row}
        names = [*self.options, *self.options][: max(len(self.options), 2)]  # two give a tuple
        self.option_values = operator.itemgetter(*names) if names else lambda _: ()

    def key(self, tensors: Tensors, fields: Fields, engine: Hashable) -> tuple[Hashable, int]:
        """What calls that can share a plan have in common, and this call's varying length, or 0.

        The key is None unless all the tensors are NumPy arrays.
        """
        leader = tensors[self.leader]
        if type(leader) is not ndarray:
            return None, 0
        shape = leader.shape
        start = length = 0
        if self.varying == "last axis":
            if shape and type(axis := fields["axis"]) is int and axis in (-1, len(shape) - 1):
                start = -1
                length = shape[-1]
        elif self.varying and len(shape) <= MAX_NDIMS:
            length = leader.size
        options = self.option_values(fields)
        # With their types, since True equals 1 but is no axis.
        key = self, engine, capacity(length), options, *map(type, options)
        for name, array in tensors.items():
            if array is None:
                continue
            if type(array) is not ndarray:
                return None, 0
            if not (length and name in self._per_element and array.flags.c_contiguous):
                key += name, array.dtype, array.shape, array.strides
            elif array is leader:
                key += name, array.dtype, shape[:start]
            elif array.shape[start:] == shape[start:]:
                key += name, array.dtype, array.shape[:start]
            else:
                key += name, array.dtype, array.shape, None
        return key, length

    def at_capacity(self, arrays: Tensors, length: int) -> dict[str, MemoryDesc]:
        """The mds to plan for, of the arrays whose length varies. None does if one is strided."""
        if not length:
            return {}
        start = -1 if self.varying == "last axis" else 0
        varying_dims = arrays[self.leader].shape[start:]
        found = {
            name: array
            for name, array in arrays.items()
            if name in self._per_element and array.shape[start:] == varying_dims
        }
        if not all(array.flags.c_contiguous for array in found.values()):
            return {}
        return {
            name: MemoryDesc((*array.shape[:start], capacity(length)), array.dtype)
            for name, array in found.items()
        }

    def checked(self, fields: Fields) -> Fields:
        """The fields, with the options among them checked and in their canonical forms."""
        options = self.options
        return {name: options.get(name, unchecked)(value) for name, value in fields.items()}

    def wanted_results(self, fields: Fields) -> dict[str, Result]:
        results = self.results.items()
        return {name: each for name, each in results if not each.only_if or fields[each.only_if]}

    def problem(self, mds: Mapping[str, MemoryDesc], fields: Fields) -> Problem:
        given = fields | grouped(mds)
        names = given.keys() & attrs.fields_dict(self.op)
        desc = self.op(**{name: given[name] for name in names})
        return Problem(desc, self.attr(mds, fields)) if self.attr else Problem(desc)


def grouped(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`: name[0], name[1]... become one sequence."""
    found: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if name.endswith("]"):
            found.setdefault(name.partition("[")[0], []).append(tensor)
        else:
            found[name] = tensor
    return found
