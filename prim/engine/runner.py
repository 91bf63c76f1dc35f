"""What an implementation's `build` returns, and how a plugin's exceptions get its name."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple


class NativeRunner(NamedTuple):
    """What `build` returns when native code does everything, the check of values included."""

    run: Callable[[tuple[Any, ...]], int]
    """Takes the arrays in the pd's order, the unaligned scratchpad, and then the numbers.

    It returns nonzero, having written nothing, if it finds bad values or a number out of range.
    """
    numbers: tuple[float, ...]
    """The descriptor's own. The first is the spare length, 0: see `capacity`."""
    number_names: tuple[str, ...]
    """The descriptor's fields that the numbers after the first come from, in order."""
    shrinks: frozenset[int]
    """The places of the arrays whose rows may fall short of the planned length."""
    is_small: bool
    """Whether the work stays on one thread, however many there are."""


@functools.lru_cache(4096)
def capacity(length: int) -> int:
    """The row length to plan for, so that one plan serves all the lengths just below it.

    Such a run passes dense arrays, and the difference in length as its spare length.
    """
    if length < 2:
        return length
    step = 1 << max((length - 1).bit_length() - 3, 3)
    return (length + step - 1) & -step


def is_plugin(cls: type) -> bool:
    return not cls.__module__.startswith("prim.")


def blame(error: Exception, cls: Any) -> None:
    """Put a plugin's name on an exception that came out of it, which keeps its type."""
    if is_plugin(cls):
        error.add_note(f"raised in the prim implementation {cls.name!r}")
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} (in the implementation {cls.name!r})",)
