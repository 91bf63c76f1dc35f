"""The width of each tier's vectors. Planning needs it long before anything is compiled."""

from prim.desc.data_type import DataType
from prim.engine.tiers import TIERS


def vector_lanes(tier: str, data_type: DataType) -> int:
    """At least 4, which the transposes need."""
    return max(TIERS[tier].vector_bytes // max(data_type.itemsize, 4), 4)
