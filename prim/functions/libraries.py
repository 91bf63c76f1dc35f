"""How the results of a call are made. `interop` has PyTorch's way."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
from numpy import empty, ndarray  # looking them up in `np` would show in a small call

from prim.desc.data_type import DataType
from prim.desc.layout.strides import Dims, dense_strides, stride_order
from prim.functions.signature import Arguments, Signature

Allocator = Callable[[Dims, Dims], Any]
"""Makes a tensor from its shape and `Library.strides`. It must be a plain function."""


@attrs.frozen(eq=False)
class Library:
    """NumPy's way."""

    keeps_order: bool = True
    """Whether a result's dims nest as those of its input. If not, it is row-major."""

    def allocator(self, data_type: DataType) -> Allocator:
        dtype = data_type.numpy
        return lambda shape, strides: (
            ndarray(shape, dtype, None, 0, strides) if strides else empty(shape, dtype)
        )

    def strides(self, shape: Dims, order: list[int], itemsize: int) -> Dims:
        return () if order == sorted(order) else dense_strides(shape, order, itemsize)

    def as_array(self, name: str, tensor: Any) -> np.ndarray:
        return tensor

    def layout(self, signature: Signature, name: str, given: Arguments) -> tuple[Dims, list[int]]:
        """A new result's shape, and the order of its dims. The sizes may be symbolic."""
        result, like = signature.results[name], given[signature.like(name)]
        shape = result.shape(like.shape, given)
        is_row_major = type(like) is ndarray and like.flags.c_contiguous
        if self.keeps_order and not (result.per_row or is_row_major):
            return shape, stride_order(like.shape, like.strides)
        return shape, list(range(len(shape)))


NUMPY = Library()
