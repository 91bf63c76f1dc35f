"""The in-memory caches: built primitives, and the functions' plans.

An entry with many tensors, such as a long sum, counts as several entries. So the capacity bounds
the caches' memory too.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import attrs

from prim.desc.locks import setup_lock
from prim.engine import environment

T = TypeVar("T")
_DEFAULT_CAPACITY = 1024
_TENSORS_PER_ENTRY = 32


class CacheInfo(NamedTuple):
    """The primitive cache's counts, and how the process came by its kernels."""

    hits: int
    misses: int
    size: int
    capacity: int
    kernels_compiled: int
    kernels_loaded: int


class _Entry(NamedTuple):
    value: Any
    weight: int


@attrs.define
class _Counts:
    hits: int = 0
    misses: int = 0
    kernels_compiled: int = 0
    kernels_loaded: int = 0


counts = _Counts()
plans: dict[Hashable, Any] = {}
"""Read without a lock by the functions; add to it with `remember_plan`."""
generation = 0
"""Counts the times that the plans were forgotten."""
_plans_weight = 0
_primitives: OrderedDict[Hashable, _Entry] = OrderedDict()
_primitives_weight = 0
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
            forget_plans()


def _weight(tensors: int) -> int:
    return max(min(1 + tensors // _TENSORS_PER_ENTRY, _capacity // 4), 1)


def get_or_build(key: Hashable, build: Callable[[], T], tensors: int) -> tuple[T, bool]:
    """The cached value, built at most once at a time, and whether it was there already."""
    global _primitives_weight
    entry = _primitives.get(key)  # a hit does not wait for another thread's compilation
    if entry is None:
        with setup_lock:
            if (entry := _primitives.get(key)) is None:
                entry = _primitives[key] = _Entry(build(), _weight(tensors))
                _primitives_weight += entry.weight
                counts.misses += 1
                _evict_down_to(_capacity)
                return entry.value, False
    counts.hits += 1
    with contextlib.suppress(KeyError):  # evicted by another thread just now
        _primitives.move_to_end(key)
    return entry.value, True


def _evict_down_to(weight: int) -> None:
    global _primitives_weight
    while _primitives_weight > weight:
        _, oldest = _primitives.popitem(last=False)
        _primitives_weight -= oldest.weight


def remember_plan(key: Hashable, plan: object, made_in: int, tensors: int) -> None:
    """Keep a plan, unless the plans were forgotten since the `generation` it was made in."""
    global _plans_weight
    if not _capacity:
        return
    if _plans_weight >= _capacity:
        plans.clear()  # cheaper than keeping an order on every hit; the primitives stay cached
        _plans_weight = 0
    plans[key] = plan
    _plans_weight += _weight(tensors)
    if made_in != generation:
        plans.pop(key, None)


def forget_plans() -> None:
    global generation, _plans_weight
    generation += 1
    plans.clear()
    _plans_weight = 0


def forget_primitives() -> None:
    with setup_lock:
        _evict_down_to(0)
        forget_plans()


def cache_info() -> CacheInfo:
    """Statistics of the primitive cache and of kernel compilation in this process.

    The result has the fields hits, misses, size, capacity, kernels_compiled and kernels_loaded.
    """
    configure()
    return CacheInfo(size=len(_primitives), capacity=_capacity, **attrs.asdict(counts))


def clear() -> None:
    global counts
    forget_primitives()
    counts = _Counts()
