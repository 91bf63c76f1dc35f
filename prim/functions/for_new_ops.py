"""Derives a one-call function from the descriptor of a plugin's op."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.op_desc import OpDesc
from prim.engine import registry
from prim.functions.arguments import as_reals
from prim.functions.calls import call
from prim.functions.signature import PER_ROW, Arguments, AsFloats, Input, Result, Signature

_Factory: Any = attrs.Factory  # a class, though its stubs call it a function


def function(
    op: type[OpDesc[Any]],
    *,
    inputs: Sequence[str],
    outputs: Mapping[str, str],
    per_row: Collection[str] = (),
) -> "OpFunction":
    """A function of arrays that runs the op with this descriptor class, and gives its outputs.

    It takes the `inputs` in order, and the descriptor's other fields by keyword. `outputs` names
    for each the input whose shape and type it has. One that is listed in `per_row` lacks the axis,
    and is at least f32. A name that the op does not have raises InvalidArguments.
    """
    if not (isinstance(op, type) and issubclass(op, OpDesc) and attrs.has(op)):
        raise InvalidArguments(f"op: expected an attrs subclass of OpDesc, got {op!r}")
    fields = {field.name: field for field in attrs.fields(op) if field.init}
    inputs = _names("inputs", checks.sequence("inputs", inputs, "names"), fields)
    if not (inputs and outputs and isinstance(outputs, Mapping)):
        raise InvalidArguments(
            f"inputs, outputs: expected some names and a dict, got {inputs} and {outputs!r}"
        )
    if both := outputs.keys() & set(inputs):
        raise InvalidArguments(f"outputs: {min(both)} is among the inputs")
    required = [name for name in inputs if fields[name].default is not None]
    _names("inputs", inputs[:1], required)
    _names("outputs", outputs.values(), required)
    _names("per_row", per_row, outputs)
    others = [field for name, field in fields.items() if name not in {*inputs, *outputs}]
    scalars = {field.name: _as_floats(field) for field in others if field.type in (float, "float")}
    options = tuple(field.name for field in others if field.name not in scalars)
    convert = functools.partial(_as_input, op)
    signature = Signature(
        op,
        inputs={name: Input(convert=convert, optional=name not in required) for name in inputs},
        results={
            name: (PER_ROW if name in per_row else Result())._replace(like=like)
            for name, like in outputs.items()
        },
        options=options,
        scalars=scalars,
        prepare=functools.partial(_check_options, options),
    )
    for name in set(options) - {"dtype"}:  # the op converts them, and twice may not be as once
        signature.checks[name] = None
    return OpFunction(signature, [*(fields[name] for name in inputs), *others])


class OpFunction:
    """What `prim.function` gives. Several outputs come as a tuple."""

    def __init__(self, signature: Signature, fields: Sequence[Any]) -> None:
        self.signature = signature
        self.__name__ = signature.op.kind
        self.__doc__ = signature.op.__doc__
        self._inputs = tuple(signature.inputs)
        self._names = {field.name for field in fields}
        self._defaults = {field.name: field.default for field in fields if _has_default(field)}

    def __call__(self, /, *tensors: Any, **named: Any) -> Any:
        return call(self.signature, self.bind(tensors, named))

    def bind(self, tensors: Sequence[Any], named: Arguments) -> Arguments:
        """Every argument by its name. `inspect` would take longer than a small call."""
        arguments = {**self._defaults, **named}  # PyTorch 2.7 cannot trace a union
        for name, tensor in zip(self._inputs, tensors, strict=False):
            if name in named:
                raise TypeError(f"{self.__name__}() got {name} twice")
            arguments[name] = tensor
        if len(tensors) > len(self._inputs):
            raise TypeError(f"{self.__name__}() takes only {', '.join(self._inputs)} by position")
        if set(arguments) != self._names:
            name = min(self._names ^ set(arguments))
            fault = "needs the argument" if name in self._names else "takes no argument"
            raise TypeError(f"{self.__name__}() {fault} {name!r}")
        return arguments

    def __repr__(self) -> str:
        return f"<prim function of {self.signature.op.__name__}>"


def _names(what: str, names: Any, known: Collection[str]) -> tuple[str, ...]:
    for name in [names] if isinstance(names, str) else names:
        if name not in known or isinstance(names, str):
            raise InvalidArguments(f"{what}: expected names among {list(known)}, got {name!r}")
    return tuple(names)


def _has_default(field: Any) -> bool:
    return field.default is not attrs.NOTHING and not isinstance(field.default, _Factory)


def _as_floats(field: Any) -> AsFloats:
    convert: Callable[[Any], Any] = field.converter or (lambda value: value)
    return lambda value: (checks.real(field.name, convert(value)),)


def _as_input(op: type, name: str, value: Any) -> np.ndarray:
    """Copied to row-major order, unless some implementation takes it as it is."""
    array = as_reals(name, value)
    if array.flags.c_contiguous or any("strided" in e.supports for e in registry.entries(op)):
        return array
    return array.copy()


def _check_options(options: Sequence[str], arguments: Arguments) -> None:
    """They go into the plan's key. Several axes would be folded, which a new op may not expect."""
    for name in options:
        if name == "axis":
            checks.integer(name, arguments[name])
        elif not isinstance(arguments[name], str | int | float | np.generic | None):
            raise InvalidArguments(
                f"{name}: expected a string, a number or None, got {arguments[name]!r}"
            )
