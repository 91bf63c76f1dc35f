"""An op's call, declared once. Its cache key, descriptor and results all follow from this."""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping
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
from prim.functions.axes import Axes, axes_of

Arguments = dict[str, Any]
"""A call's tensors, options and numbers by name, such as a function's `locals()`.

A tensor that is absent is None, or left out. Names that the signature does not know are ignored.
"""
_IMMUTABLE = (str, int, float, type(None), np.generic, Axes)


class Input(NamedTuple):
    field: str = ""
    """What the op calls it, if that is another name. A sequence has field[0], field[1]..."""
    convert: Callable[[str, Any], np.ndarray] = as_floats
    """Gives an array that the op can take. Given such an array, it gives that very one."""
    per_row: bool = False
    """Whether it has a value for each row, rather than one for each element."""
    in_place: bool = True
    """Whether a result may be the same memory."""
    optional: bool = False


def same_shape(shape: Dims, arguments: Arguments) -> Dims:
    return shape


def row_shape(shape: Dims, arguments: Arguments) -> Dims:
    return without_axes(shape, axes_of(arguments.get("axis", -1), len(shape)))


def loss_shape(shape: Dims, arguments: Arguments) -> Dims:
    return row_shape(shape, arguments) if arguments["reduction"] == "none" else ()


class Result(NamedTuple):
    """Its shape and its type are rules, applied to those of the input that it is `like`."""

    field: str = ""
    shape: Callable[[Dims, Arguments], Dims] = same_shape
    data_type: Callable[[DataType], DataType] = lambda own: own
    """The option "dtype" overrides it."""
    like: str = ""
    """By default, the first input."""
    per_row: bool = False
    """If not, it has that input's rank, and a new one has its dimensions in the same order."""
    only_if: str = ""
    """The option that asks for it, if it is optional."""


PER_ROW = Result(shape=row_shape, data_type=arithmetic_type, per_row=True)
LOSS = PER_ROW._replace(shape=loss_shape)


def one_number(check: Callable[[Any], float]) -> Callable[[Any], tuple[float, ...]]:
    """A float goes unchecked, so the launch must refuse one that is out of range."""
    return lambda value: (value if type(value) is float else check(value),)


def as_returned(results: Arguments) -> Any:
    """The one result, or a tuple of several."""
    return operator.itemgetter(*results)(results)


def tuple_getter(names: Collection[str]) -> Callable[[Arguments], tuple[Any, ...]]:
    """As `operator.itemgetter`, which is quicker but gives no tuple for fewer than two names."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda arguments: (*map(arguments.get, names),)


@attrs.define(eq=False)
class Signature:
    op: Any
    """The descriptor's class. It is given the arguments that have its fields' names."""
    inputs: Mapping[str, Input]
    results: Mapping[str, Result]
    options: Collection[str] = ()
    """What a plan depends on. The op's converters check them, or else `prepare` does."""
    numbers: Mapping[str, Callable[[Any], tuple[float, ...]]] = attrs.Factory(dict)
    """What a kernel reads at run time, each with the check that gives the floats to pass."""
    prepare: Callable[[Arguments], object] = lambda arguments: None
    """Checks and conversions that involve several arguments. It changes them in place."""
    attr: Callable[[Arguments], Any] | None = None
    """The attributes, from the arguments with mds for their tensors."""
    varying: str = ""
    """What may differ between calls of one plan: the "last axis", the whole "size", or nothing.

    With "lengths", a subclass's `key` decides, and results get their shapes anew in each call.
    """

    tensors: dict[str, Input | Result] = attrs.field(init=False)
    leader: str = attrs.field(init=False)
    _others: list[str] = attrs.field(init=False)
    _first_varying: int = attrs.field(init=False)
    checks: dict[str, Any] = attrs.field(init=False)
    """For each option, what gives its canonical form, or None."""
    option_values: Callable[[Arguments], tuple[Any, ...]] = attrs.field(init=False)
    token_of: Callable[..., object] = attrs.field(init=False)
    """From the options' values, an object that stands for them and the signature in a key."""

    def __attrs_post_init__(self) -> None:
        self.tensors = {**self.inputs, **self.results}
        self.leader, *self._others = self.tensors
        self._first_varying = -1 if self.varying == "last axis" else 0
        checks = {field.name: field.converter for field in attrs.fields(self.op)}
        checks["dtype"] = lambda value: value if value is None else data_type_of(value, "dtype")
        self.checks = {name: checks.get(name) for name in self.options}
        self.option_values = tuple_getter(self.options)
        # Typed, since True equals 1 but is no axis.
        self.token_of = functools.lru_cache(1024, typed=True)(self._new_token)

    def _new_token(self, *values: Any) -> object:
        for name, value in zip(self.options, values, strict=False):
            if name != "dtype" and not isinstance(value, _IMMUTABLE):
                raise TypeError  # a 0-d tensor, say, can change in place
        return object()

    def key(self, arguments: Arguments, engine: Hashable) -> tuple[Hashable, int]:
        """What calls that can share a plan have in common, and this call's varying length, or 0.

        It raises TypeError unless the tensors are NumPy arrays and the options are immutable.
        """
        leader = arguments[self.leader]
        if type(leader) is not ndarray:
            raise TypeError
        shape = leader.shape
        strides = None if leader.flags.c_contiguous else leader.strides
        length = 0
        if strides or not shape:
            pass
        elif self.varying == "last axis":
            if type(axis := arguments["axis"]) is int and (axis == -1 or axis == len(shape) - 1):
                length = shape[-1]
        elif self.varying and len(shape) <= MAX_NDIMS:
            length = leader.size
        start = self._first_varying if length else len(shape)
        token_of, option_values = self.token_of, self.option_values  # slower called as methods
        token = token_of(*option_values(arguments))
        # A list, since extending a tuple copies it, and a sum may have thousands of tensors.
        key = [token, engine, leader.dtype, shape[:start], strides, capacity(length)]
        for name in self._others:
            array = arguments.get(name)
            if array is None:
                continue
            if type(array) is not ndarray:
                raise TypeError
            own = array.shape
            if not array.flags.c_contiguous:  # then no array's length can vary
                key += name, array.dtype, own, array.strides, shape
            elif length and own[start:] == shape[start:] and not self.tensors[name].per_row:
                key += name, array.dtype, own[:start], None
            else:
                key += name, array.dtype, own
        return tuple(key), length

    def at_capacity(self, arrays: Arguments, length: int) -> dict[str, MemoryDesc]:
        """The mds to plan for, of the arrays whose length varies."""
        if not (length > 1 and all(array.flags.c_contiguous for array in arrays.values())):
            return {}
        start = self._first_varying
        varying_dims = arrays[self.leader].shape[start:]
        return {
            name: MemoryDesc((*array.shape[:start], capacity(length)), array.dtype)
            for name, array in arrays.items()
            if array.shape[start:] == varying_dims and not self.tensors[name].per_row
        }

    def present(self, arguments: Arguments) -> Arguments:
        """The tensors among the arguments."""
        return {name: arguments[name] for name in self.tensors if arguments.get(name) is not None}

    def wanted_results(self, arguments: Arguments) -> dict[str, Result]:
        results = self.results.items()
        return {name: each for name, each in results if not each.only_if or arguments[each.only_if]}

    def by_field(self, tensors: Arguments) -> Arguments:
        return {self.tensors[name].field or name: each for name, each in tensors.items()}

    def problem(self, arguments: Arguments, mds: dict[str, MemoryDesc]) -> Problem:
        given = arguments | grouped(self.by_field(mds))
        desc = self.op(**{name: given[name] for name in given.keys() & attrs.fields_dict(self.op)})
        return Problem(desc, self.attr(arguments | mds)) if self.attr else Problem(desc)


def grouped(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`: name[0], name[1]... become one sequence."""
    found: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if name.endswith("]"):
            found.setdefault(name.partition("[")[0], []).append(tensor)
        else:
            found[name] = tensor
    return found
