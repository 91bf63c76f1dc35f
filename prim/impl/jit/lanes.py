"""The width of each tier's vectors. Planning needs it long before anything is compiled."""

from prim.desc.data_type import DataType

_VECTOR_BYTES = {"portable": 16, "avx2": 32, "avx512_core": 64, "avx512_core_bf16": 64}


def vector_lanes(tier: str, data_type: DataType) -> int:
    """At least 4, which the transposes need."""
    return max(_VECTOR_BYTES[tier] // max(data_type.itemsize, 4), 4)
