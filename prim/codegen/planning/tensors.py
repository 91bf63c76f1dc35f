"""The facts about each tensor that are fixed when a kernel is compiled."""

import enum
from typing import NamedTuple

from prim.desc.data_type import DataType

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
    SUM = enum.auto()
    """An output that many rows add to, element by element. See `rows.row_sums`."""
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


class TensorSpec(NamedTuple):
    name: str
    data_type: DataType
    role: Role
    access: Access
