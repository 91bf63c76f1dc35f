"""The one in-memory cache: primitives by their descriptors, and plans by their calls' keys.

An entry with many tensors, such as a long sum, counts as several entries. So the capacity bounds
the cache's memory too.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import attrs

from prim.desc.locks import setup_lock
from prim.engine import environment

T = TypeVar("T")
_DEFAULT_CAPACITY = 1024
_TENSORS_PER_ENTRY = 32


class CacheInfo(NamedTuple):
    """The cache's counts, and how the process came by its kernels."""

    hits: int
    misses: int
    size: int
    capacity: int
    kernels_compiled: int
    kernels_loaded: int


@attrs.define
class _Entry:
    executable: Any
    weight: int
    depends_on_dispatch: bool
    was_used: bool = False


@attrs.define
class _Counts:
    hits: int = 0
    misses: int = 0
    kernels_compiled: int = 0
    kernels_loaded: int = 0


counts = _Counts()
generation = 0
"""Counts the times that dispatch has changed."""
_entries: dict[Hashable, _Entry] = {}
"""The oldest first. It is read without a lock, so a hit never waits for a compilation."""
_weight = 0
_capacity = _DEFAULT_CAPACITY


def configure() -> None:
    """Read PRIM_PRIMITIVE_CACHE_CAPACITY."""
    global _capacity
    capacity = environment.count("PRIM_PRIMITIVE_CACHE_CAPACITY", 0)
    capacity = _DEFAULT_CAPACITY if capacity is None else capacity
    if capacity != _capacity:
        with setup_lock:
            _capacity = capacity
            _evict_down_to(capacity)


def get(key: Hashable) -> Any:
    """The executable, or None."""
    entry = _entries.get(key)
    if entry is None:
        return None
    entry.was_used = True
    return entry.executable


def put(key: Hashable, executable: object, tensors: int, dispatched_in: int | None = None) -> None:
    """What came out of dispatch is kept only while the `generation` that it came in lasts."""
    global _weight
    weight = max(min(1 + tensors // _TENSORS_PER_ENTRY, _capacity // 4), 1)
    with setup_lock:
        if _capacity and dispatched_in in (None, generation):
            _remove(key)
            _evict_down_to(_capacity - weight)
            _entries[key] = _Entry(executable, weight, dispatched_in is not None)
            _weight += weight


def get_or_build(key: Hashable, build: Callable[[], T], tensors: int) -> tuple[T, bool]:
    """The executable, built at most once at a time, and whether it was there already."""
    if (executable := get(key)) is None:
        with setup_lock:
            if (executable := get(key)) is None:
                executable = build()
                put(key, executable, tensors)
                counts.misses += 1
                return executable, False
    counts.hits += 1
    return executable, True


def _remove(key: Hashable) -> None:
    global _weight
    if entry := _entries.pop(key, None):
        _weight -= entry.weight


def _evict_down_to(weight: int) -> None:
    """An entry that was used gets a second chance, which costs a hit less than an exact order."""
    while _weight > weight:
        key, entry = next(iter(_entries.items()))
        if entry.was_used:
            entry.was_used = False
            _entries[key] = _entries.pop(key)
        else:
            _remove(key)


def forget_plans() -> None:
    """After a change to what dispatch would choose."""
    global generation
    with setup_lock:
        generation += 1
        for key in [key for key, entry in _entries.items() if entry.depends_on_dispatch]:
            _remove(key)


def forget_primitives() -> None:
    with setup_lock:
        forget_plans()
        _evict_down_to(0)


def cache_info() -> CacheInfo:
    """Statistics of the primitive cache and of kernel compilation in this process.

    The result has the fields hits, misses, size, capacity, kernels_compiled and kernels_loaded.
    """
    configure()
    return CacheInfo(size=len(_entries), capacity=_capacity, **attrs.asdict(counts))


def clear() -> None:
    global counts
    forget_primitives()
    counts = _Counts()
