"""Notices when a value that a function takes from outside itself has changed."""

import dis
import functools
import numbers
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_FIXED_TYPES = (numbers.Number, np.generic, str, type(None), np.ufunc)
_FIXED_MODULES = ("builtins", "math", "numpy", "operator", "_operator")


class _Capture(NamedTuple):
    read: Callable[[], Any]
    value: Any


class Captures:
    """The globals, closure and attributes of a function, and of those among them, as of now."""

    def __init__(self, function: Any) -> None:
        self._captures: list[_Capture] = []
        self._seen: set[types.FunctionType] = set()
        self._is_mutable = False
        self._add(function)

    def are_current(self) -> bool:
        """Never, if one of them is an object that may have changed inside."""
        for capture in self._captures:
            if capture.read() is not capture.value:
                return False
        return not self._is_mutable

    def _add(self, value: Any) -> None:
        if isinstance(value, tuple):
            for member in value:
                self._add(member)
        elif _is_fixed(value):
            return
        elif not isinstance(value, types.FunctionType):
            self._is_mutable = True
        elif value not in self._seen:
            self._seen.add(value)
            self._add((value.__defaults__, *(value.__kwdefaults__ or {}).values()))
            for read in _readers(value):
                self._captures.append(_Capture(read, read()))
                self._add(read())


def _is_fixed(value: Any) -> bool:
    if isinstance(value, _FIXED_TYPES):
        return True
    if isinstance(value, types.ModuleType):
        return value.__name__ in _FIXED_MODULES
    module = getattr(value, "__module__", None) if callable(value) else None
    return str(module).partition(".")[0] in _FIXED_MODULES


def _readers(function: types.FunctionType) -> Iterator[Callable[[], Any]]:
    for name in set(_global_names(function.__code__)):
        yield functools.partial(function.__globals__.get, name)
    for name in vars(function):
        yield functools.partial(vars(function).get, name)
    for cell in function.__closure__ or ():
        yield functools.partial(_contents, cell)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return None


@functools.lru_cache(256)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _global_names(constant)
    return tuple(names)
