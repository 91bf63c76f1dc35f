"""The in-memory caches: built primitives, and the plans that the functions make of them."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from prim.desc.locks import setup_lock
from prim.engine import environment

T = TypeVar("T")
_DEFAULT_CAPACITY = 1024


class CacheInfo(NamedTuple):
    """The primitive cache's counts, and how the process came by its kernels."""

    hits: int
    misses: int
    size: int
    capacity: int
    kernels_compiled: int
    kernels_loaded: int


counts = dict.fromkeys(("hits", "misses", "kernels_compiled", "kernels_loaded"), 0)
plans: dict[Hashable, Any] = {}
"""Read without a lock by the functions; add to it with `remember_plan`."""
_primitives: OrderedDict[Hashable, Any] = OrderedDict()
_capacity = _DEFAULT_CAPACITY
generation = 0


def configure() -> None:
    """Read PRIM_PRIMITIVE_CACHE_CAPACITY."""
    global _capacity
    capacity = environment.count("PRIM_PRIMITIVE_CACHE_CAPACITY", 0)
    capacity = _DEFAULT_CAPACITY if capacity is None else capacity
    if capacity != _capacity:
        with setup_lock:
            _capacity = capacity
            _evict()
            forget_plans()


def get_or_build(key: Hashable, build: Callable[[], T]) -> tuple[T, bool]:
    """The cached value, built at most once at a time, and whether it was there already."""
    value = _primitives.get(key)  # a hit does not wait for another thread's compilation
    if value is None:
        with setup_lock:
            if (value := _primitives.get(key)) is None:
                value = _primitives[key] = build()
                counts["misses"] += 1
                _evict()
                return value, False
    counts["hits"] += 1
    with contextlib.suppress(KeyError):  # evicted by another thread just now
        _primitives.move_to_end(key)
    return value, True


def _evict() -> None:
    while len(_primitives) > _capacity:
        _primitives.popitem(last=False)


def remember_plan(key: Hashable, plan: object, made_in: int) -> None:
    """Keep a plan, unless the plans were forgotten since the `generation` it was made in."""
    if len(plans) >= _capacity:
        plans.clear()  # cheaper than keeping an order on every hit; the primitives stay cached
    if _capacity:
        plans[key] = plan
        if made_in != generation:
            plans.pop(key, None)


def forget_plans() -> None:
    global generation
    generation += 1
    plans.clear()


def forget_primitives() -> None:
    with setup_lock:
        _primitives.clear()
        forget_plans()


def cache_info() -> CacheInfo:
    """Statistics of the primitive cache and of kernel compilation in this process."""
    configure()
    return CacheInfo(size=len(_primitives), capacity=_capacity, **counts)


def clear() -> None:
    forget_primitives()
    counts.update(dict.fromkeys(counts, 0))
