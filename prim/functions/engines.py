"""Which engine the functions run on."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

from prim.desc.errors import InvalidArguments
from prim.engine import pool
from prim.engine.engine import Engine
from prim.engine.threads import run_time_limit


class EngineKey(str):
    """An engine, as a part of a key that costs nothing to hash."""

    engine: Engine

    @classmethod
    def of(cls, engine: Engine) -> "EngineKey":
        key = cls(repr(engine))
        key.engine = engine
        return key


_chosen: ContextVar[EngineKey | None] = ContextVar("engine", default=None)
chosen = _chosen.get
"""What `using` has set, or None."""


@contextlib.contextmanager
def using(engine: Engine) -> Iterator[Engine]:
    """A context manager: run the functions on `engine`, in this thread or task.

    It gives the engine. Anything but an Engine raises InvalidArguments.
    """
    if not isinstance(engine, Engine):
        raise InvalidArguments(f"engine: expected an Engine, got {engine!r}")
    token = _chosen.set(EngineKey.of(engine))
    try:
        yield engine
    finally:
        _chosen.reset(token)


def current() -> EngineKey:
    """The chosen engine, or else the default one under the thread limits of this moment."""
    return _chosen.get() or _default(run_time_limit(), pool.is_lost())


@functools.cache
def _default(_limit: int, _pool_is_lost: bool) -> EngineKey:
    return EngineKey.of(Engine())


def forget_default() -> None:
    _default.cache_clear()
