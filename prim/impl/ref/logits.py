"""z = x / temperature + mask, in a form that cannot overflow."""

import numpy as np

from prim.desc.data_type import DataType
from prim.desc.layout.strides import Dims
from prim.desc.ops.loss import soft_capped
from prim.engine.memory import Memory
from prim.impl.ref.chunks import Chunk, RowGroup, remembers_last_chunk


def is_visible(chunk: Chunk, dims: Dims) -> np.ndarray:
    """What a causal mask keeps."""
    if len(dims) < 2:
        return np.array(True)
    rows, cols = dims[-2:]
    return chunk.indices(-1) <= chunk.indices(-2) + (cols - rows)


class Logits:
    """The masked logits of a group of rows."""

    def __init__(
        self,
        rows: RowGroup,
        src: Memory,
        arithmetic: DataType,
        temperature: np.ndarray | float = 1.0,
        mask: Memory | None = None,
        causal: bool = False,
        softcap: float | None = None,
        weight: Memory | None = None,
    ) -> None:
        """An entry whose `weight` is 0 is dropped."""
        self._softcap = softcap
        self._weight = weight
        self._src = src
        self._arithmetic = arithmetic
        self._temperature = temperature
        self._mask = mask
        self._causal = causal
        self._adds_mask = mask is not None and mask.md.data_type.is_float
        # Values are held as z / 2^headroom_bits if a mask is added, to keep the sum in range.
        self._headroom_bits = np.maximum(2 - np.frexp(temperature)[1], 1)
        self.row_max = rows.max(self.held)
        """Each row's largest logit as it is held. Without a mask that is the largest of src."""

    @remembers_last_chunk
    def held(self, chunk: Chunk) -> np.ndarray:
        """Values that rise with z and cannot overflow. `_as_z` turns them into z."""
        z = soft_capped(chunk.read(self._src), self._softcap)
        if self._mask and self._adds_mask:
            mask = chunk.stored(self._mask).astype(self._arithmetic.numpy).astype(np.float64)
            z = z / 2 / np.ldexp(self._temperature, self._headroom_bits - 1)
            # A large mask value absorbs the logit, as it does in every other implementation.
            mantissa, exponent = np.frexp(z + np.ldexp(mask, -self._headroom_bits))
            z = np.ldexp(mantissa.astype(self._arithmetic.numpy).astype(np.float64), exponent)
        elif self._mask:
            z = np.where(chunk.stored(self._mask), z, -np.inf)
        if self._causal:
            z = np.where(is_visible(chunk, self._src.md.dims), z, -np.inf)
        if self._weight:
            z = np.where(chunk.read(self._weight) == 0, -np.inf, z)
        return z

    @remembers_last_chunk
    def shifted(self, chunk: Chunk) -> np.ndarray:
        """z - max(z)."""
        z = self.held(chunk)
        if self._adds_mask:
            return np.ldexp(z - self.row_max, self._headroom_bits)
        # A high temperature may bring back into range a difference that is not.
        part = np.where(self._temperature > 1, 0.5, 1)
        return (z * part - self.row_max * part) / (self._temperature * part)

    def z(self, chunk: Chunk) -> np.ndarray:
        return self._as_z(self.held(chunk))

    @property
    def largest_z(self) -> np.ndarray:
        return self._as_z(self.row_max)

    def _as_z(self, held: np.ndarray) -> np.ndarray:
        if self._adds_mask:
            return np.ldexp(held, self._headroom_bits)
        return held / self._temperature
