"""The records and constants that row kernels, their planner and the walks share."""

import enum
from typing import NamedTuple

from prim.codegen.planning.tensors import TensorSpec
from prim.codegen.vector.widths import UNROLL
from prim.desc.data_type import DataType

SPAN = 768
"""Across rows, the elements of each that make one share of the work."""
WIDE = 128
"""The most vectors in a strip across rows."""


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
    widens: bool = False
    """A hint: beyond the cache, take WIDE strips, which read memory in order but compile slowly."""

    @property
    def number(self) -> int:
        """How many passes there are."""
        return len(self.reductions) + int(self.writes)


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
