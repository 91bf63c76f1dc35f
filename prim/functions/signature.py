"""An op's call, declared once. Its cache key, descriptor and results all follow from this."""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np

from prim.desc.data_type import DataType, arithmetic_type, data_type_of
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims, without_axes
from prim.desc.primitive_desc import Problem
from prim.functions.arguments import as_floats
from prim.functions.axes import Axes, axes_of

Arguments = dict[str, Any]
"""A call's tensors, options and scalars by name, such as a function's `locals()`.

A tensor that is absent is None, or left out. Names that the signature does not know are ignored.
"""
AsFloats = Callable[[Any], tuple[float, ...]]
"""Checks a scalar, and gives the floats that stand for it in a launch."""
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


def one_float(check: Callable[[Any], float]) -> AsFloats:
    """A float goes unchecked, so the launch must refuse one that is out of range."""
    return lambda value: (value if type(value) is float else check(value),)


def as_returned(results: Arguments) -> Any:
    """The one result, or a tuple of several."""
    return operator.itemgetter(*results)(results)


def tuple_getter(names: Collection[str]) -> Callable[[Arguments], tuple[Any, ...]]:
    """As `operator.itemgetter`, which is quicker but gives no tuple for fewer than two names."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    if not names:
        return lambda arguments: ()
    (only,) = names
    return lambda arguments: (arguments[only],)


@attrs.define(eq=False)
class Signature:
    op: Any
    """The descriptor's class. It is given the arguments that have its fields' names."""
    inputs: Mapping[str, Input]
    results: Mapping[str, Result]
    options: Collection[str] = ()
    """What a plan depends on. The op's converters check them, or else `prepare` does."""
    scalars: Mapping[str, AsFloats] = attrs.Factory(dict)
    """What a kernel reads at run time, such as a temperature."""
    prepare: Callable[[Arguments], object] = lambda arguments: None
    """Checks and conversions that involve several arguments. It changes them in place."""
    attr: Callable[[Arguments], Any] | None = None
    """The attributes, from the arguments with mds for their tensors."""
    fields: Mapping[str, Any] = attrs.Factory(dict)
    """Those of the descriptor that are the same in every call."""
    may_fail_midway: bool = False
    """Whether a kernel finds some errors only as it goes, so that it must not write to `out`."""

    tensors: dict[str, Input | Result] = attrs.field(init=False)
    first_input: str = attrs.field(init=False)
    checks: dict[str, Any] = attrs.field(init=False)
    """For each option, what gives its canonical form, or None."""
    _others: list[str] = attrs.field(init=False)
    _option_values: Callable[[Arguments], tuple[Any, ...]] = attrs.field(init=False)
    _token_of: Callable[..., object] = attrs.field(init=False)
    """From the options' values, an object that stands for them and the signature in a key."""

    def __attrs_post_init__(self) -> None:
        self.tensors = {**self.inputs, **self.results}
        self.first_input, *self._others = self.tensors
        checks = {field.name: field.converter for field in attrs.fields(self.op)}
        checks["dtype"] = lambda value: value if value is None else data_type_of(value, "dtype")
        self.checks = {name: checks.get(name) for name in self.options}
        self._option_values = tuple_getter(self.options)
        # Typed, since True equals 1 but is no axis.
        self._token_of = functools.lru_cache(1024, typed=True)(self._new_token)

    def _new_token(self, *values: Any) -> object:
        for name, value in zip(self.options, values, strict=True):
            if name != "dtype" and not isinstance(value, _IMMUTABLE):
                raise TypeError  # a 0-d tensor, say, can change in place
        return object()

    def key(self, arguments: Arguments, engine: Hashable, library: Hashable) -> Hashable:
        """What calls that share a plan have in common. It holds no sizes.

        It raises TypeError or AttributeError unless the tensors are arrays of some kind, and the
        options are immutable.
        """
        first = arguments[self.first_input]
        token_of, option_values = self._token_of, self._option_values  # slower called as methods
        # A list, since extending a tuple copies it, and a sum may have thousands of tensors.
        token = token_of(*option_values(arguments))
        key = [token, engine, library, type(first), first.dtype, first.ndim]
        for name in self._others:
            if (tensor := arguments.get(name)) is not None:
                key += name, type(tensor), tensor.dtype
        return tuple(key)

    def present(self, arguments: Arguments) -> Arguments:
        """The tensors among the arguments."""
        return {name: arguments[name] for name in self.tensors if arguments.get(name) is not None}

    def wanted_results(self, arguments: Arguments) -> dict[str, Result]:
        results = self.results.items()
        return {name: each for name, each in results if not each.only_if or arguments[each.only_if]}

    def like(self, result: str) -> str:
        """The input that a result's rules apply to."""
        return self.results[result].like or self.first_input

    def result_type(self, result: str, arguments: Arguments) -> DataType:
        if (asked := arguments.get("dtype")) is not None:
            return data_type_of(asked)
        return self.results[result].data_type(data_type_of(arguments[self.like(result)].dtype))

    def by_field(self, tensors: Arguments) -> Arguments:
        return {self.tensors[name].field or name: each for name, each in tensors.items()}

    def problem(self, arguments: Arguments, mds: dict[str, MemoryDesc]) -> Problem:
        given = arguments | grouped(self.by_field(mds)) | dict(self.fields)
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
