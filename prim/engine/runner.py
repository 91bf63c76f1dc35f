"""What an implementation's `build` returns, and how a plugin's exceptions get its name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

DECLINED = 1


class Range(NamedTuple):
    """A launch is declined if the float in this slot is outside it."""

    slot: int
    low: float
    high: float


@attrs.frozen(eq=False)
class NativeRunner:
    """What `build` returns when native code does everything, the check of values included."""

    run: Callable[[list[Any]], int]
    """Takes the tensors in the pd's order, the unaligned scratchpad, and then the scalars.

    It gives 0 once it has run. Otherwise it has written nothing, and gives DECLINED for bad values
    or a failed guard, or minus the bytes of scratch that it needs.
    """
    scalars: tuple[float, ...]
    """The descriptor's own, such as its temperature."""
    is_small: bool
    """Whether the work stays on one thread, however many there are."""
    failures: Mapping[int, str]
    """The error for each higher bit of a status. Those are found midway, so outputs are spoilt."""


def is_plugin(cls: type) -> bool:
    return not cls.__module__.startswith("prim.")


def blame(error: Exception, cls: Any) -> None:
    """Put a plugin's name on an exception that came out of it, which keeps its type."""
    if is_plugin(cls):
        error.add_note(f"raised in the prim implementation {cls.name!r}")
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} (in the implementation {cls.name!r})",)
