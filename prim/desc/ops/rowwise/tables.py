"""Lets a traced function index the NumPy arrays that it takes from outside itself.

A plain array would try to convert a traced index. So the function is run as a copy, in which the
arrays that it can reach are views of a class that passes such an index on to the tracer.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from prim.desc.ops.rowwise.captures import is_library_code, names_in
from prim.desc.ops.rowwise.indexing import Element


class _Table(np.ndarray):
    """What NumPy computes from one is one too, so np.exp(slopes)[head] works."""

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        for each in indices:
            if isinstance(each, Element):
                return each.graph.subscript(self, indices)
        return super().__getitem__(index)


class _Holder:
    """Stands for a module or an object, whose attributes and items may be arrays."""

    def __init__(self, held: Any) -> None:
        self._held = held

    def __getattr__(self, name: str) -> Any:
        return with_tables(getattr(self._held, name))

    def __getitem__(self, key: Any) -> Any:
        return with_tables(self._held[key])

    def __iter__(self) -> Any:
        return map(with_tables, self._held)

    def __len__(self) -> int:
        return len(self._held)

    def __bool__(self) -> bool:
        return bool(self._held)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        function = self._held if isinstance(self._held, type) else self._held.__call__
        return _calling(function)(*arguments, **options)


def with_tables(value: Any) -> Any:
    """`value`, or a stand-in for it through which every array comes as a table."""
    kind = type(value)
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        return value.view(_Table)
    if kind in (tuple, list):
        return kind(map(with_tables, value))
    if kind is dict:
        return {key: with_tables(each) for key, each in value.items()}
    if kind is functools.partial:
        arguments, options = with_tables(value.args), with_tables(value.keywords)
        return functools.partial(with_tables(value.func), *arguments, **options)
    if kind is types.MethodType:
        return functools.partial(with_tables(value.__func__), with_tables(value.__self__))
    if kind is types.FunctionType and not is_library_code(value):
        return functools.partial(_call_copy, value)  # copied when called, since it may call itself
    if kind in (types.ModuleType, types.SimpleNamespace) or _is_users_own(value):
        return _Holder(value)
    if callable(value) and not isinstance(value, type | np.ufunc):
        return _calling(value)  # such as np.arange
    return value


def _is_users_own(value: Any) -> bool:
    """Whether it is the user's class, or an instance of one, and neither number nor array."""
    cls = value if isinstance(value, type) else type(value)
    is_plain = any(hasattr(cls, name) for name in ("__float__", "__array__", "_member_map_"))
    return not (is_plain or is_library_code(cls))


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, types.MethodType):
        function = with_tables(function)

    def call(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        return with_tables(result) if type(result) is np.ndarray else result

    return call


def _call_copy(function: types.FunctionType, /, *arguments: Any, **options: Any) -> Any:
    own = function.__globals__
    used = names_in(function.__code__, "LOAD_GLOBAL") & own.keys()
    copy = types.FunctionType(
        function.__code__,
        {name: with_tables(own[name]) for name in used},
        function.__name__,
        with_tables(function.__defaults__),
        tuple(map(_copied_cell, function.__closure__ or ())),
    )
    copy.__kwdefaults__ = with_tables(function.__kwdefaults__)
    return copy(*arguments, **options)


def _copied_cell(cell: types.CellType) -> types.CellType:
    try:
        return types.CellType(with_tables(cell.cell_contents))
    except ValueError:  # the variable is not assigned yet
        return cell
