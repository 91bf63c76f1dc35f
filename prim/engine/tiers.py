"""The instruction-set tiers, in one table. Code asks it for capabilities, not for CPU features."""

import enum
from typing import NamedTuple

LINE_BYTES = 64
"""The size of a cache line that kernels of every tier assume."""
COLLIDING_STRIDE = 1024
"""Rows that lie a multiple of so many bytes apart share a few sets of any first-level cache."""


class Family(enum.Enum):
    X86 = "x86_64"
    ARM = "aarch64"


class Can(enum.Flag):
    """What a tier does in about one instruction."""

    NOTHING_MORE = 0
    FUSE_MULTIPLY_ADD = enum.auto()
    ROUND_TO_INTEGER = enum.auto()
    CONVERT_F16 = enum.auto()
    CONVERT_BF16 = enum.auto()
    MULTIPLY_BF16_PAIRS = enum.auto()
    """It adds two products of bf16 numbers to each f32 lane."""
    MULTIPLY_BF16_TILES = enum.auto()
    """It multiplies matrices of bf16 numbers in tile registers, which the system must grant."""
    PROPAGATE_NAN = enum.auto()
    """Its maximum and minimum give NaN if either operand is."""
    FLUSH_RESULTS = enum.auto()
    """It has a mode that flushes subnormal results, but not inputs, and is faster in it."""
    MASK_MEMORY = enum.auto()
    """It loads and stores some of a vector's lanes."""
    PERMUTE_WORDS = enum.auto()
    """It moves 32-bit lanes anywhere in a vector, by run-time indices."""
    PERMUTE_PAIRS = enum.auto()
    """The same out of two vectors, for 64-bit lanes too."""
    PACK_BYTES = enum.auto()
    """It narrows two vectors of integers into one, with saturation."""
    PERMUTE_BYTES = enum.auto()
    COMPRESS = enum.auto()
    SCALE_BY_POWER = enum.auto()
    """It multiplies by two to the power of a float's floor."""


class Tier(NamedTuple):
    name: str
    family: Family | None
    """None for the tier that every CPU has."""
    features: tuple[str, ...]
    """What it needs of the CPU, as LLVM spells it."""
    vector_bytes: int
    registers: int
    """How many vectors it holds."""
    can: Can
    without_tiles: str | None = None
    """If it adds only tile registers: the tier whose kernels serve wherever those are not used."""


_AVX2 = ("avx", "avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_BF16 = (*_AVX512, "avx512bf16")
_ARITHMETIC = Can.FUSE_MULTIPLY_ADD | Can.ROUND_TO_INTEGER | Can.CONVERT_F16
_AS_AVX2 = _ARITHMETIC | Can.FLUSH_RESULTS | Can.MASK_MEMORY | Can.PERMUTE_WORDS | Can.PACK_BYTES
_AS_AVX512 = _AS_AVX2 | Can.PERMUTE_PAIRS | Can.COMPRESS | Can.SCALE_BY_POWER
_AS_AVX512_BF16 = _AS_AVX512 | Can.CONVERT_BF16 | Can.MULTIPLY_BF16_PAIRS

TIERS = {
    tier.name: tier
    for tier in (
        Tier("portable", None, (), 16, 16, Can.NOTHING_MORE),
        Tier("avx2", Family.X86, _AVX2, 32, 16, _AS_AVX2),
        Tier("avx512_core", Family.X86, _AVX512, 64, 32, _AS_AVX512),
        Tier("avx512_core_bf16", Family.X86, _AVX512_BF16, 64, 32, _AS_AVX512_BF16),
        Tier(
            "avx512_core_amx",
            Family.X86,
            (*_AVX512_BF16, "amx-tile", "amx-bf16"),
            64,
            32,
            _AS_AVX512_BF16 | Can.MULTIPLY_BF16_TILES,
            without_tiles="avx512_core_bf16",
        ),
        Tier(
            "neon",
            Family.ARM,
            ("neon",),
            16,
            32,
            _ARITHMETIC | Can.PROPAGATE_NAN | Can.PERMUTE_BYTES,
        ),
    )
}
"""Within a family, each tier has all the features of those before it."""
