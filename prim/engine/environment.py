"""The PRIM_* environment variables. An empty one counts as unset."""

import functools
import os

from prim.desc.errors import InvalidArguments


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def count(name: str, minimum: int) -> int | None:
    if not (value := text(name)):
        return None
    if not _is_count(value) or int(value) < minimum:
        raise InvalidArguments(f"{name}: expected an integer of {minimum} or more, got {value!r}")
    return int(value)


def _is_count(value: str) -> bool:
    return value.isascii() and value.isdigit() and len(value) < 19


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_threads() -> int:
    # OpenMP's variable lists a count per nesting level; a bad one is for OpenMP to complain of.
    outermost = text("OMP_NUM_THREADS").partition(",")[0].strip()
    openmp = int(outermost) if _is_count(outermost) else 0
    return count("PRIM_NUM_THREADS", 1) or openmp or usable_cores()


@functools.cache
def jit_disabled() -> bool:
    return text("NUMBA_DISABLE_JIT").lstrip("0") != ""
