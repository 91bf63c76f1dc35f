"""The environment variables. An empty one counts as unset."""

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


def foreign_count(name: str) -> int:
    """OpenMP's or Numba's setting, or 0. A bad value is for its owner to complain of."""
    outermost = text(name).partition(",")[0].strip()  # OpenMP lists a count per nesting level
    return int(outermost) if _is_count(outermost) else 0


@functools.cache
def jit_disabled() -> bool:
    return text("NUMBA_DISABLE_JIT").lstrip("0") != ""
