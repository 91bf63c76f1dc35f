"""Notices when a value that a function takes from outside itself has changed."""

import dis
import functools
import numbers
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_FIXED_TYPES = (numbers.Number, np.generic, str, type(None), np.ufunc)
_FIXED_MODULES = ("builtins", "math", "numpy", "operator", "_operator", "scipy", "prim")
_LOOKUPS = frozenset({"globals", "vars", "eval", "exec", "__import__", "open"})


class _Capture(NamedTuple):
    read: Callable[[], Any]
    value: Any


class Captures:
    """A snapshot of the globals, closure and attributes of a function and of those it uses."""

    def __init__(self, function: Any) -> None:
        self._captures: list[_Capture] = []
        self._seen: set[types.FunctionType] = set()
        self._is_mutable = False
        self._add(function)

    def are_current(self) -> bool:
        """Whether none has changed. A mutable value, or a run-time lookup, counts as changed."""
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
            self._is_mutable |= _looks_up_values(value.__code__)
            # The row function itself is given all its arguments, so its defaults do not count.
            is_helper = len(self._seen) > 1
            for read in (*_readers(value), *(_default_readers(value) if is_helper else ())):
                self._captures.append(_Capture(read, read()))
                self._add(read())


def _is_fixed(value: Any) -> bool:
    if isinstance(value, _FIXED_TYPES):
        return True
    if isinstance(value, types.ModuleType):
        return _is_fixed_module(value.__name__)
    return callable(value) and is_library_code(value)


def is_library_code(function: Any) -> bool:
    """Whether a function or class is Python's, NumPy's, SciPy's or prim's."""
    return _is_fixed_module(str(getattr(function, "__module__", None)))


def _is_fixed_module(name: str) -> bool:
    return name.partition(".")[0] in _FIXED_MODULES


def _readers(function: types.FunctionType) -> Iterator[Callable[[], Any]]:
    for name in names_in(function.__code__, "LOAD_GLOBAL"):
        yield functools.partial(function.__globals__.get, name)
    for name in vars(function):
        yield functools.partial(vars(function).get, name)
    for cell in function.__closure__ or ():
        yield functools.partial(_contents, cell)


def _default_readers(function: types.FunctionType) -> Iterator[Callable[[], Any]]:
    yield lambda: function.__defaults__
    for name in function.__kwdefaults__ or ():
        yield functools.partial(_keyword_default, function, name)


def _keyword_default(function: types.FunctionType, name: str) -> Any:
    return (function.__kwdefaults__ or {}).get(name)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return None


def _looks_up_values(code: types.CodeType) -> bool:
    imports_settings = not all(map(_is_fixed_module, names_in(code, "IMPORT_NAME")))
    return imports_settings or bool(names_in(code, "LOAD_GLOBAL") & _LOOKUPS)


@functools.lru_cache(512)
def names_in(code: types.CodeType, instruction: str) -> frozenset[str]:
    """What this kind of instruction names, in the code and in the functions within it."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname == instruction}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant, instruction)
    return frozenset(names)
