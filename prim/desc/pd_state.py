"""A pd's private state: its arguments' layouts, its implementation and its scratch memory."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs

from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc

SCRATCH_ALIGNMENT = 64

Argument = MemoryDesc | tuple[MemoryDesc, ...]


class Booking(NamedTuple):
    """A named piece of the scratchpad."""

    offset: int
    md: MemoryDesc


@attrs.define(eq=False)
class PdState:
    """A pd's arguments, its implementation and its scratch."""

    op_desc: OpDesc[Any]
    inputs: dict[str, Argument]
    outputs: dict[str, Argument]
    never_in_place: frozenset[str]
    """The inputs that no output may share its memory with."""
    defaults: dict[str, Any]
    """The arguments that the descriptor brings itself."""
    impl: Any = None
    impl_name: str = ""
    find_next: Callable[[], Any] = lambda: None
    """Gives the pd of the next implementation that accepts."""
    bookings: dict[str, Booking] = attrs.Factory(dict)
    scratch_end: int = 0

    @property
    def arguments(self) -> dict[str, Argument]:
        """The inputs and then the outputs: the order of a launch's arrays."""
        return self.inputs | self.outputs

    def was_any(self, name: str) -> bool:
        """Whether the descriptor left this tensor's layout open."""
        given = getattr(self.op_desc, name, False)
        return given is None or (isinstance(given, MemoryDesc) and given.is_any)

    def reserve(self, nbytes: int) -> int:
        """Set scratch aside without a name, and return its offset in bytes."""
        start = self.scratch_end
        self.scratch_end += aligned_size(nbytes)
        return start


def aligned_size(nbytes: int) -> int:
    return -(-nbytes // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT


def members(argument: Argument) -> tuple[MemoryDesc, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def flatten(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each tensor with its name; the members of a sequence are called name[0], name[1]..."""
    for name, value in arguments.items():
        if isinstance(value, tuple):
            yield from ((f"{name}[{i}]", member) for i, member in enumerate(value))
        else:
            yield name, value
