"""The ordered lists of implementations, one per op."""

import importlib
import math
import warnings
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import attrs

from prim.desc.attr import Attr
from prim.desc.data_type import DataType
from prim.desc.errors import InvalidArguments
from prim.desc.locks import setup_lock
from prim.desc.op_desc import OpDesc, family_of
from prim.engine import cache
from prim.engine.implementation import Implementation
from prim.engine.runner import is_plugin

ENTRY_POINT_GROUP = "prim.implementations"

ImplType = TypeVar("ImplType", bound=type[Implementation[Any]])
_SHORT_NAMES = {data_type.numpy_name: data_type.value for data_type in DataType}
_COMMON_WORDS = (*DataType, "strided", "blocked", "select", *attrs.fields_dict(Attr))


class Entry(NamedTuple):
    cls: type[Implementation[Any]]
    supports: frozenset[str]


_entries: dict[type, tuple[Entry, ...]] = {}
_late_modules: list[str] = []
_discovering = _discovered = False


def register(cls: ImplType) -> ImplType:
    """Add an implementation to dispatch, at once. Works as a class decorator.

    `cls` is a subclass of Implementation, and is returned. One that lacks its `name` or `op`, or
    whose name is taken, raises InvalidArguments.
    """
    entry = entry_for(cls)
    _warn_of_unknown_words(entry)
    with setup_lock:
        others = _entries.get(cls.op, ())
        if any(other.cls.name == cls.name for other in others):
            raise InvalidArguments(
                f"name: {cls.name!r} is registered for {cls.op.__name__} already"
            )
        _entries[cls.op] = _in_order([*others, entry])
        cache.forget_plans()
    return cls


def register_late(*modules: str) -> None:
    """Have modules of built-in implementations imported at the first dispatch, as plugins are."""
    _late_modules.extend(modules)


def _warn_of_unknown_words(entry: Entry) -> None:
    """A misspelt word would only make dispatch decline, without anyone knowing why."""
    op = entry.cls.op
    known = [*_COMMON_WORDS, *(attrs.fields_dict(op) if attrs.has(op) else ())]
    if op.options is not OpDesc.options:  # the op has words of its own
        return
    for word in sorted(entry.supports.difference(known)):
        import difflib

        (nearest,) = difflib.get_close_matches(word, map(str, known), n=1, cutoff=0)
        warnings.warn(
            f"{entry.cls.__name__}.supports: {op.__name__} has no {word!r}; "
            f"did you mean {nearest!r}?",
            stacklevel=3,
        )


def unregister(cls: type[Implementation[Any]]) -> None:
    """Take an implementation out of dispatch. Existing pds and primitives keep it.

    `cls` is a class that was registered; another raises InvalidArguments.
    """
    with setup_lock:
        _discover()
        if not _is_registered(cls):
            raise InvalidArguments(f"unregister: {cls!r} is not registered")
        _entries[cls.op] = tuple(entry for entry in _entries[cls.op] if entry.cls is not cls)
        cache.forget_primitives()


def implementations(op: type | None = None) -> tuple[type[Implementation[Any]], ...]:
    """The registered implementations of `op`, or of every op, in dispatch order.

    `op` is a descriptor class, and the result a tuple of Implementation classes.
    """
    _discover()
    lists = list(_entries.values()) if op is None else [entries(op)]
    return tuple(entry.cls for listed in lists for entry in listed)


def entries(op: type) -> tuple[Entry, ...]:
    if not _discovered:
        _discover()
    family = family_of(op)
    if family is op:
        return _entries.get(op, ())
    return _in_order([*_entries.get(family, ()), *_entries.get(op, ())])


def _in_order(listed: Iterable[Entry]) -> tuple[Entry, ...]:
    """By priority. The built-ins count as registered first, although they are imported late."""
    return tuple(sorted(listed, key=lambda entry: (-entry.cls.priority, is_plugin(entry.cls))))


def _is_registered(cls: Any) -> bool:
    return any(entry.cls is cls for listed in _entries.values() for entry in listed)


def entry_for(cls: Any) -> Entry:
    """Check that `cls` is a complete implementation."""
    if not (isinstance(cls, type) and issubclass(cls, Implementation)):
        raise InvalidArguments(f"cls: expected a subclass of prim.Implementation, got {cls!r}")
    name = getattr(cls, "name", None)
    op = getattr(cls, "op", None)
    if not (isinstance(name, str) and name):
        raise InvalidArguments(f"{cls.__name__}.name: expected a non-empty string, got {name!r}")
    if not (isinstance(op, type) and issubclass(op, OpDesc)):
        raise InvalidArguments(f"{cls.__name__}.op: expected a subclass of OpDesc, got {op!r}")
    if not isinstance(cls.priority, int | float) or math.isnan(cls.priority):
        raise InvalidArguments(f"{cls.__name__}.priority: expected a number, got {cls.priority!r}")
    supports = cls.supports
    listed = isinstance(supports, Collection) and not isinstance(supports, str)
    if not (listed and all(isinstance(word, str) for word in supports)):
        raise InvalidArguments(
            f"{cls.__name__}.supports: expected a set of names, got {supports!r}"
        )
    if cls.build is Implementation.build:
        raise InvalidArguments(f"{cls.__name__}.build: expected the class to override it")
    return Entry(cls, frozenset(_SHORT_NAMES.get(word, word) for word in supports))


def _discover() -> None:
    """Load the installed plugins, once. An entry point is a class, or a module that registers."""
    global _discovering, _discovered
    with setup_lock:
        if _discovering:
            return
        _discovering = True
        from importlib import metadata

        try:
            for module in _late_modules:
                importlib.import_module(module)
            for point in metadata.entry_points(group=ENTRY_POINT_GROUP):
                _load(point)
        finally:
            _discovered = True


def _load(point: Any) -> None:
    before = dict(_entries)
    try:
        loaded = point.load()
        if point.attr and not _is_registered(loaded):
            register(loaded)
    except Exception as error:
        _entries.update({op: before.get(op, ()) for op in _entries})
        warnings.warn(
            f"skipping the prim plugin {point.name!r} ({point.value}): {error!r}", stacklevel=2
        )
