"""The vocabulary that kernels, the planner and the walkers share."""

import enum
from typing import NamedTuple

from prim.desc.data_type import DataType

UNROLL = 4
"""The vectors in one step of a pass."""
BLOCK = 32
"""Along a row, the vectors that are summed in their own precision before the sum moves to f64."""
SPAN = 768
"""Across rows, the elements of each that make one share of the work."""
WIDE = 128
"""The most vectors in a strip across rows."""
STREAMING_BYTES = 24 << 20
"""Data that outgrows a last-level cache, so that stores had better skip it."""


class Role(enum.Enum):
    """What a tensor is to a kernel."""

    IN = enum.auto()
    """Read element by element. It may be the same memory as an output."""
    TABLE = enum.auto()
    """As IN, but never the same memory as an output."""
    OUT = enum.auto()
    """Written element by element."""
    ROW = enum.auto()
    """One value for each row, read or written."""
    COUNTER = enum.auto()
    """No memory: the row's offset is itself the value."""

    @property
    def is_read(self) -> bool:
        return self in (Role.IN, Role.TABLE)

    @property
    def has_elements(self) -> bool:
        return self.is_read or self is Role.OUT


class Access(enum.Enum):
    """How the lanes of one vector lie in a tensor."""

    UNIT = enum.auto()
    BROADCAST = enum.auto()
    STRIDED = enum.auto()
    SEGMENTED = enum.auto()
    """Along a blocked axis: strided within a segment, with a jump to the next."""
    STAGED = enum.auto()
    """Across rows: transposed through a tile in scratch."""


class Keep(enum.Enum):
    """Where the values of `Rows.cached` wait for the next pass."""

    NOWHERE = enum.auto()
    SCRATCH = enum.auto()
    OUTPUT = enum.auto()


class Walk(enum.Enum):
    ALONG = enum.auto()
    """Vectors run along each row; a group of rows goes through one pass after another."""
    ACROSS = enum.auto()
    """Vectors run across rows, one row to a lane."""


class Passes(NamedTuple):
    """What a kernel does with a group of rows. Tracing fails if its body does otherwise."""

    reductions: tuple[int, ...] = ()
    """For each pass that reduces, in order, how many values it gives."""
    writes: bool = True
    """Whether it ends with an `each` pass."""
    picks: int = 0
    kept: int = 0
    """Its `cached` values."""
    keep_in: str = ""
    """An output that may hold the one kept value. The later passes then read no IN tensor."""
    limits: bool = False
    """Whether it calls `limit`."""
    cost: float = 1.0
    """A hint: the work per element. Below a softmax's 1, memory sets the pace."""
    strip: int = UNROLL
    """A hint: the vectors of rows to take at once across rows, up to WIDE."""

    @property
    def number(self) -> int:
        """How many passes there are."""
        return len(self.reductions) + int(self.writes)


class TensorSpec(NamedTuple):
    name: str
    data_type: DataType
    role: Role
    access: Access


class RowLayout(NamedTuple):
    """The part of a plan that the kernel is compiled for."""

    walk: Walk
    real: DataType
    """The type of the arithmetic."""
    tensors: tuple[TensorSpec, ...]
    keep: Keep
    width: int
    """The vectors in a per-row value."""
    long: bool
    """Whether a row may have more than one block or span, and so be shared between threads."""
    streamed: str = ""
    """Along rows, an output whose stores skip the cache."""
