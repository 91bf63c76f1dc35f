"""z = x / temperature + mask, in a form that cannot overflow."""

import numpy as np

from prim.desc.data_type import DataType
from prim.engine.memory import Memory
from prim.impl.ref.chunks import Chunk, RowGroup, remembers_last_chunk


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
    ) -> None:
        self._src = src
        self._arithmetic = arithmetic
        self._temperature = temperature
        self._mask = mask
        self._causal = causal
        self._adds_mask = mask is not None and mask.md.data_type.is_float
        # Values are held as z / 2^shrinkage if a mask is added, which keeps the sum in range.
        self._shrinkage = np.maximum(2 - np.frexp(temperature)[1], 1)
        self.top = rows.max(self.held)
        """Each row's largest logit as it is held. Without a mask that is the largest of src."""

    @remembers_last_chunk
    def held(self, chunk: Chunk) -> np.ndarray:
        """Values in the order of z."""
        z = chunk.read(self._src)
        if self._mask and self._adds_mask:
            mask = chunk.stored(self._mask).astype(self._arithmetic.numpy).astype(np.float64)
            z = z / 2 / np.ldexp(self._temperature, self._shrinkage - 1)
            # A large mask value absorbs the logit, as it does in every other implementation.
            mantissa, exponent = np.frexp(z + np.ldexp(mask, -self._shrinkage))
            z = np.ldexp(mantissa.astype(self._arithmetic.numpy).astype(np.float64), exponent)
        elif self._mask:
            z = np.where(chunk.stored(self._mask), z, -np.inf)
        if self._causal and z.ndim > 1:
            rows, cols = self._src.md.dims[-2:]
            z = np.where(chunk.indices(-1) <= chunk.indices(-2) + (cols - rows), z, -np.inf)
        return z

    @remembers_last_chunk
    def shifted(self, chunk: Chunk) -> np.ndarray:
        """z - max(z)."""
        z = self.held(chunk)
        if self._adds_mask:
            return np.ldexp(z - self.top, self._shrinkage)
        # A high temperature may bring back into range a difference that is not.
        part = np.where(self._temperature > 1, 0.5, 1)
        return (z * part - self.top * part) / (self._temperature * part)

    def z(self, chunk: Chunk) -> np.ndarray:
        if self._adds_mask:
            return np.ldexp(self.held(chunk), self._shrinkage)
        return self.held(chunk) / self._temperature
