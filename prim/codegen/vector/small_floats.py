"""f16 and fp8, converted to and from f32 with integer arithmetic."""

from typing import NamedTuple

from prim.codegen.vector.emitter import F32, I32
from prim.codegen.vector.value import Value, is_nan, minimum, where
from prim.desc.data_type import DataType


class _Format(NamedTuple):
    mantissa_bits: int
    bias: int
    overflow: int
    """The code after the largest number's: infinity, or NaN in a format that has none."""
    nan: int

    @property
    def shift(self) -> int:
        return 23 - self.mantissa_bits

    @property
    def rebias(self) -> int:
        return (127 - self.bias) << 23

    @property
    def smallest(self) -> float:
        """The spacing of the subnormals."""
        return 2.0 ** (1 - self.bias - self.mantissa_bits)


FORMATS = {
    DataType.f16: _Format(mantissa_bits=10, bias=15, overflow=0x7C00, nan=0x7E00),
    DataType.f8_e4m3: _Format(mantissa_bits=3, bias=7, overflow=0x7F, nan=0x7F),
    DataType.f8_e5m2: _Format(mantissa_bits=2, bias=15, overflow=0x7C, nan=0x7E),
}


def decode(stored: Value, data_type: DataType) -> Value:
    format = FORMATS[data_type]
    sign_bit = 8 * data_type.itemsize - 1
    bits = stored.to(I32, signed=False)
    magnitude = bits & (2**sign_bit - 1)
    normal = (magnitude << format.shift) + format.rebias
    subnormal = (magnitude.to(F32) * format.smallest).bits
    unsigned = where(magnitude < 2**format.mantissa_bits, subnormal, normal)
    if data_type is DataType.f16:  # NumPy keeps a NaN's payload, and ml_dtypes does not
        unsigned = where(
            magnitude >= format.overflow, (magnitude << format.shift) | 0x7F800000, unsigned
        )
    else:
        unsigned = where(magnitude >= format.overflow, 0x7FC00000, unsigned)
        if format.overflow != format.nan:
            unsigned = where(magnitude == format.overflow, 0x7F800000, unsigned)
    return (unsigned | (bits >> sign_bit << 31)).view(F32)


def encode(x: Value, data_type: DataType) -> Value:
    """Rounded to nearest even, in s32 lanes."""
    format = FORMATS[data_type]
    magnitude = abs(x).bits
    below_half = 2 ** (format.shift - 1) - 1
    is_odd = (magnitude >> format.shift) & 1
    normal = (magnitude + (below_half - format.rebias) + is_odd) >> format.shift
    with_that_spacing = format.smallest * 2**23
    subnormal = (abs(x) + with_that_spacing).bits & 0xFFFF
    is_subnormal = magnitude < format.rebias + (1 << 23)
    finite = where(is_subnormal, subnormal, minimum(normal, format.overflow))
    sign = x.bits >> 31 << (8 * data_type.itemsize - 1)
    return where(is_nan(x), format.nan, finite) | sign
