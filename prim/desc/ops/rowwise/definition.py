"""A row function's parameters, and its traced program."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from prim.desc import checks
from prim.desc.errors import InvalidArguments
from prim.desc.ops.rowwise.captures import Captures
from prim.desc.ops.rowwise.program import Program
from prim.desc.ops.rowwise.tracing import trace

# The arguments that every row op has, and the attributes of its descriptor.
_RESERVED = (
    *("axis", "dtype", "out", "dst", "scratchpad", "self"),
    *("kind", "pd_class", "options", "optional_tensors", "definition", "program"),
    *("leader", "tensors", "numbers", "results"),
)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Traced:
    """A program. Equal programs of one function are the same object, so it is a cheap key."""

    def __init__(self, program: Program) -> None:
        self.program = program


class _Trace(NamedTuple):
    captures: Captures
    traced: Traced


class Definition:
    def __init__(self, function: Callable[..., Any], owner: Any = None) -> None:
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
        """Each keyword-only parameter, with its default if it has one."""
        for parameter in self.signature.parameters.values():
            self._add(parameter)
        if not self.tensors:
            raise InvalidArguments(f"rowwise: {self.name} needs a positional parameter for the row")
        self._traces: dict[tuple[str, ...], _Trace] = {}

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
        else:
            self.numbers[name] = checks.real(name, parameter.default)

    def traced(self, bool_tensors: tuple[str, ...]) -> Traced:
        """The function is traced again whenever something that it captures may have changed."""
        last = self._traces.get(bool_tensors)
        if last is not None and last.captures.are_current():
            return last.traced
        captures = Captures(self.function)
        program = trace(self.function, self.tensors, bool_tensors, list(self.numbers))
        traced = last.traced if last and last.traced.program == program else Traced(program)
        self._traces[bool_tensors] = _Trace(captures, traced)
        return traced
