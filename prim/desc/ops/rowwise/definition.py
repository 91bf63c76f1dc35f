"""A row function's parameters, and its traced program."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, SupportsInt

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.rowwise.captures import Captures
from prim.desc.ops.rowwise.program import Program
from prim.desc.ops.rowwise.tracing import trace

# The arguments that every row op has, and the attributes of its descriptor.
_RESERVED = (
    *("axis", "dtype", "out", "dst", "scratchpad", "self"),
    *("kind", "pd_class", "options", "optional_tensors", "definition", "program"),
    *("tensors", "numbers", "results"),
)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@attrs.define(eq=False)
class Traced:
    """A program. Equal programs of one function are the same object, so it is a cheap key."""

    program: Program
    captures: Captures
    """What the function took from outside itself, when it last gave this program."""


class Definition:
    def __init__(
        self, function: Callable[..., Any], owner: Any = None, like: tuple[str, ...] = ()
    ) -> None:
        self.like = like
        """In a backward pass, the tensor that each result is the gradient of.

        A per-element result then has that tensor's dims, and is summed where it is broadcast.
        """
        self.owner = owner
        """The decorated function, which a pickled descriptor names."""
        try:
            self.signature = inspect.signature(function)
        except (TypeError, ValueError) as error:
            raise InvalidArguments(f"rowwise: expected a function, got {function!r}") from error
        self.function = function
        name = getattr(function, "__name__", "")
        self.name: str = name if name.isidentifier() else "rowwise"
        self.tensors: list[str] = []
        self.numbers: dict[str, float | None] = {}
        """Each keyword-only parameter but the flags, with its default if it has one."""
        self.flags: dict[str, bool] = {}
        for parameter in self.signature.parameters.values():
            self._add(parameter)
        if not self.tensors:
            raise InvalidArguments(f"rowwise: {self.name} needs a positional parameter for the row")
        parameters = self.signature.parameters.values()
        self.names = tuple(each.name for each in parameters)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._traces: dict[Hashable, Traced] = {}
        self._reads_length = False

    def _add(self, parameter: inspect.Parameter) -> None:
        name = parameter.name
        if name in _RESERVED or name.startswith("_"):
            raise InvalidArguments(f"rowwise: a parameter cannot be called {name!r}; rename it")
        if parameter.kind in _POSITIONAL:
            self.tensors.append(name)
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            raise InvalidArguments(f"rowwise: expected named parameters only, got {parameter}")
        elif parameter.default is parameter.empty:
            self.numbers[name] = None
        elif isinstance(parameter.default, bool | np.bool_):
            self.flags[name] = bool(parameter.default)
        else:
            self.numbers[name] = checks.real(name, parameter.default)

    def bind(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name. `inspect` is slower, and torch.compile cannot follow it."""
        arguments = self._defaults.copy()
        count = len(positional)
        is_valid = count <= len(self.tensors)
        for place in range(count if is_valid else 0):
            arguments[self.tensors[place]] = positional[place]
        for name in named:
            is_valid = is_valid and name in self.names[count:]
            arguments[name] = named[name]
        if not (is_valid and len(arguments) == len(self.names)):
            self.signature.bind(*positional, **named)  # raises
        return arguments

    def checked_flags(self, arguments: dict[str, Any]) -> tuple[bool, ...]:
        return tuple([checks.flag(name, arguments[name]) for name in self.flags])

    def traced(
        self, types: tuple[np.dtype | None, ...], flags: tuple[bool, ...], length: SupportsInt
    ) -> Traced:
        """The program for the tensors' types, with None for an absent one, and the flags' values.

        The function is traced again whenever something that it captures may have changed. `length`
        becomes an integer only if the function asks for it, so it may be symbolic.
        """
        last = self._traces.get(self._key(types, flags, length))
        if last is not None and last.captures.are_current():
            return last
        captures = Captures(self.function)
        named_types = dict(zip(self.tensors, types, strict=True))
        named_flags = dict(zip(self.flags, flags, strict=True))
        program = trace(self.function, named_types, list(self.numbers), named_flags, length)
        traced = last if last and last.program == program else Traced(program, captures)
        traced.captures = captures
        self._reads_length |= program.reads_length
        self._traces[self._key(types, flags, length)] = traced
        return traced

    def _key(self, types: Hashable, flags: Hashable, length: SupportsInt) -> Hashable:
        return types, flags, int(length) if self._reads_length else None
