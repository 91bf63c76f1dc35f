"""The width of each tier's vectors, and how many of them a loop takes at once."""

from prim.desc.data_type import DataType
from prim.engine.tiers import TIERS

UNROLL = 4
"""The vectors in one step of a pass."""
BLOCK = 32
"""Along a row, the vectors that are summed in their own precision before the sum moves to f64."""


def vector_lanes(tier: str, data_type: DataType) -> int:
    """At least 4, which the transposes need."""
    return max(TIERS[tier].vector_bytes // max(data_type.itemsize, 4), 4)
