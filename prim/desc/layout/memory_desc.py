"""The description of a tensor in memory."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.data_type import DataType, data_type_of
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.layout.blocking import block_cuts, index_offset
from prim.desc.layout.strides import (
    Dims,
    dense_strides,
    overlaps_itself,
    reshaped_strides,
    stride_order,
)
from prim.desc.layout.tags import MAX_NDIMS, Blocks, format_tag, parse_tag
from prim.desc.sizes import Size

_MAX_BYTES = 2**63 - 1


@attrs.frozen(init=False, repr=False, slots=False)
class MemoryDesc:
    """Dims, a data type and a layout. Strides and the offset count elements.

    `layout` is a format tag or "any"; without it or `strides` the tensor is row-major.

    `dims` has up to 12 extents, and `data_type` is anything that `DataType` takes. `offset` is the
    place of the first element. A bad tag, or strides that overlap, raise InvalidArguments.
    """

    dims: Dims
    data_type: DataType
    strides: Dims
    """Per dimension, the step between its blocks (or elements). Empty for the layout "any"."""
    offset: int
    inner_blocks: Blocks
    """(dimension, size) pairs, outermost first."""
    padded_dims: Dims
    """The dims, rounded up to whole blocks."""
    is_any: bool
    """Whether the layout is left for a pd to choose."""
    nbytes: int = attrs.field(eq=False)
    """The size of the smallest buffer that holds the tensor, its offset included."""
    is_row_major: bool = attrs.field(eq=False)

    def __init__(
        self,
        dims: Sequence[int],
        data_type: Any,
        layout: str | None = None,
        *,
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> None:
        dims = _checked_dims(dims)
        data_type = data_type_of(data_type)
        offset = checks.integer("offset", offset)
        if offset < 0:
            raise InvalidArguments(f"offset: expected 0 or more, got {offset}")
        if layout is None:
            if strides is None:
                strides = dense_strides(dims, range(len(dims)))
            self._fill(dims, data_type, checks.integers("strides", strides, MAX_NDIMS), offset)
        elif strides is not None:
            raise InvalidArguments(f"strides: expected a layout or strides, got both ({layout!r})")
        elif not isinstance(layout, str):
            raise InvalidArguments(f"layout: expected a format tag or 'any', got {layout!r}")
        elif layout.lower() == "any":
            if offset:
                raise InvalidArguments(f"offset: the layout 'any' takes none, got {offset}")
            _check_size(dims, data_type, 0)
            self._set(dims, data_type, (), nbytes=0, is_any=True)
        else:
            self._fill_dense(dims, data_type, *parse_tag(layout, len(dims)), offset)

    def _fill_dense(
        self, dims: Dims, data_type: DataType, order: Sequence[int], blocks: Blocks, offset: int
    ) -> "MemoryDesc":
        sizes = [block_cuts(blocks, dim)[-1] for dim in range(len(dims))]
        counts = [-(-extent // size) for extent, size in zip(dims, sizes, strict=True)]
        padded = tuple(count * size for count, size in zip(counts, sizes, strict=True))
        strides = dense_strides(counts, order, math.prod(sizes))
        return self._fill(dims, data_type, strides, offset, blocks, padded)

    def _fill(
        self,
        dims: Dims,
        data_type: DataType,
        strides: Dims,
        offset: int,
        blocks: Blocks = (),
        padded: Dims = (),
    ) -> "MemoryDesc":
        if len(strides) != len(dims):
            raise InvalidArguments(f"strides: expected one for each of {dims}, got {strides}")
        if not all(0 <= stride <= _MAX_BYTES // data_type.itemsize for stride in strides):
            cause = "negative" if min(strides) < 0 else "overflowing"
            raise InvalidArguments(f"strides: {cause} strides are not supported, got {strides}")
        last = offset
        row_major = not blocks
        if blocks:
            for dim, extent in enumerate(padded):
                last += index_offset(strides, blocks, dim, extent - 1)
        else:
            padded = dims
            volume = 1
            for extent, stride in zip(dims[::-1], strides[::-1], strict=True):
                last += (extent - 1) * stride
                if row_major and extent != 1 and stride != volume:
                    row_major = False
                volume *= extent
            if volume == 0:
                row_major = True
            elif row_major:
                last = offset + volume - 1
            elif overlaps_itself(dims, strides):
                raise InvalidArguments(f"strides: {strides} make elements of {dims} overlap")
        if type(last) is not Size:  # an array that exists has a valid size
            _check_size(padded, data_type, max(last + 1, offset))
        nbytes = 0 if 0 in dims else (last + 1) * data_type.itemsize
        return self._set(
            dims,
            data_type,
            strides,
            offset=offset,
            inner_blocks=blocks,
            padded_dims=padded,
            nbytes=nbytes,
            is_row_major=row_major,
        )

    def _set(self, dims: Dims, data_type: DataType, strides: Dims, **others: Any) -> "MemoryDesc":
        fields = vars(self)
        fields.update(dims=dims, data_type=data_type, strides=strides, padded_dims=dims)
        fields.update(offset=0, inner_blocks=(), is_any=False, is_row_major=False)
        fields.update(others)
        return self

    @classmethod
    def of(cls, array: np.ndarray) -> "MemoryDesc":
        """The descriptor of a NumPy array's own layout."""
        if not isinstance(array, np.ndarray) or type(array).__name__ == "MaskedArray":
            raise InvalidArguments(
                f"array: expected a plain NumPy array, got {type(array).__name__} "
                "(for a DLPack tensor use Memory.wrap(tensor).md)"
            )
        data_type = data_type_of(array.dtype, "array's dtype")
        dims = array.shape
        if len(dims) > MAX_NDIMS:
            raise InvalidArguments(
                f"dims: expected at most {MAX_NDIMS} dimensions, got {len(dims)}"
            )
        if array.flags.c_contiguous:  # valid as it is, and common enough to skip the checks
            strides = dense_strides(dims, range(len(dims)))
            return _blank()._set(dims, data_type, strides, nbytes=array.nbytes, is_row_major=True)
        size = data_type.itemsize
        steps = list(zip(dims, array.strides, strict=True))
        if any(step % size for n, step in steps if n > 1):
            raise InvalidArguments(
                f"strides: expected multiples of {size} bytes, got {array.strides}"
            )
        strides = tuple([(step if n > 1 else abs(step)) // size for n, step in steps])
        return _blank()._fill(dims, data_type, strides, 0)

    @property
    def ndims(self) -> int:
        """The rank."""
        return len(self.dims)

    @property
    def size(self) -> int:
        """The number of logical elements."""
        return math.prod(self.dims)

    @property
    def tag(self) -> str:
        """The format tag for the order of the dimensions; it says nothing of gaps."""
        return "any" if self.is_any else format_tag(self._order(), self.inner_blocks)

    def _order(self) -> list[int]:
        if not self.inner_blocks:
            return stride_order(self.dims, self.strides)
        counts = [n // self._block_size(dim) for dim, n in enumerate(self.padded_dims)]
        return sorted(range(self.ndims), key=lambda dim: (-self.strides[dim], counts[dim] <= 1))

    def _block_size(self, dim: int) -> int:
        return block_cuts(self.inner_blocks, dim)[-1]

    def dense(self, data_type: Any = None) -> "MemoryDesc":
        """The same dims, order and blocks without gaps or offset, in `data_type` if given."""
        self._require_layout("dense")
        data_type = self.data_type if data_type is None else data_type_of(data_type)
        if self.is_row_major and not self.offset and data_type is self.data_type:
            return self
        return _blank()._fill_dense(self.dims, data_type, self._order(), self.inner_blocks, 0)

    def same_layout(self, other: "MemoryDesc") -> bool:
        """Whether both put the same type at the same places, counted from the first element."""
        if self.dims != other.dims or self.data_type is not other.data_type:
            return False
        if self.is_any or other.is_any:
            return self.is_any == other.is_any
        if (self.inner_blocks, self.padded_dims) != (other.inner_blocks, other.padded_dims):
            return False
        return 0 in self.dims or all(
            mine == theirs or self.dims[dim] <= self._block_size(dim)
            for dim, (mine, theirs) in enumerate(zip(self.strides, other.strides, strict=True))
        )

    def submemory(self, dims: Sequence[int], offsets: Sequence[int]) -> "MemoryDesc":
        """The window of `dims` elements that starts at index `offsets`."""
        self._require_layout("submemory")
        dims = _checked_dims(dims)
        offsets = checks.integers("offsets", offsets)
        if not len(dims) == len(offsets) == self.ndims or any(
            start < 0 or start + extent > whole
            for start, extent, whole in zip(offsets, dims, self.dims, strict=True)
        ):
            raise InvalidArguments(
                f"submemory: expected a window inside {self.dims}, got dims {dims} at {offsets}"
            )
        offset = self.offset
        padded = []
        for dim, (start, extent) in enumerate(zip(offsets, dims, strict=True)):
            block = self._block_size(dim)
            at_end = start + extent == self.dims[dim]
            if start % block or (extent % block and extent > block and not at_end):
                raise Unimplemented(
                    f"submemory: {extent} elements from {start} cut through the blocks of "
                    f"{block} in dimension {dim}"
                )
            padded.append(self.padded_dims[dim] - start if at_end else extent)
            offset += index_offset(self.strides, self.inner_blocks, dim, start)
        return _blank()._fill(
            dims, self.data_type, self.strides, offset, self.inner_blocks, tuple(padded)
        )

    def reshape(self, dims: Sequence[int]) -> "MemoryDesc":
        """The same elements under other dims, where that needs no copy. One may be -1."""
        dims = checks.integers("dims", dims, MAX_NDIMS)
        if dims.count(-1) == 1 and (known := -math.prod(dims)) > 0:
            dims = tuple(self.size // known if extent == -1 else extent for extent in dims)
        if math.prod(_checked_dims(dims)) != self.size:
            raise InvalidArguments(f"reshape: expected {self.size} elements, got dims {dims}")
        if self.is_any or self.size == 0:
            layout = "any" if self.is_any else None
            return MemoryDesc(dims, self.data_type, layout, offset=self.offset)
        found = reshaped_strides(self.dims, self.strides, dims, dict(self.inner_blocks))
        if found is None:
            raise InvalidArguments(
                f"reshape: {self} cannot become {dims} without a copy; only contiguous, "
                "unblocked dimensions split or merge"
            )
        strides, moved = found
        if self.is_row_major:
            strides = dense_strides(dims, range(len(dims)))
        padded = list(dims)
        for old, new in moved.items():
            padded[new] = self.padded_dims[old]
        blocks = tuple((moved[dim], size) for dim, size in self.inner_blocks)
        return _blank()._fill(dims, self.data_type, strides, self.offset, blocks, tuple(padded))

    def transpose(self, axes: Sequence[int] | None = None) -> "MemoryDesc":
        """The view whose dimension i is dimension `axes[i]` of this one, as in NumPy."""
        given = range(self.ndims)[::-1] if axes is None else checks.integers("axes", axes)
        order = [checks.axis(axis, self.ndims, "axes") for axis in given]
        if sorted(order) != list(range(self.ndims)):
            raise InvalidArguments(f"axes: expected a permutation of {self.ndims} axes, got {axes}")
        if self.is_any:
            return MemoryDesc([self.dims[axis] for axis in order], self.data_type, "any")
        dims, strides, padded = (
            tuple(values[axis] for axis in order)
            for values in (self.dims, self.strides, self.padded_dims)
        )
        blocks = tuple((order.index(dim), size) for dim, size in self.inner_blocks)
        return _blank()._fill(dims, self.data_type, strides, self.offset, blocks, padded)

    def _require_layout(self, action: str) -> None:
        if self.is_any:
            raise InvalidArguments(f"{action}: expected a concrete layout, got 'any'")

    def __repr__(self) -> str:
        text = f"MemoryDesc({self.dims}, {self.data_type!r}"
        gaps = not self.is_any and not self.same_layout(self.dense())
        if self.inner_blocks or not (gaps or self.is_row_major):
            text += f", {self.tag!r}"
        if gaps:
            text += f", strides={self.strides}"
        return text + (f", offset={self.offset})" if self.offset else ")")


def _blank() -> MemoryDesc:
    return object.__new__(MemoryDesc)


def _checked_dims(values: Any) -> Dims:
    dims = checks.integers("dims", values, MAX_NDIMS)
    if any(extent < 0 for extent in dims):
        raise InvalidArguments(f"dims: expected no negative extent, got {dims}")
    return dims


def _check_size(dims: Dims, data_type: DataType, span: int) -> None:
    if max(math.prod(filter(None, dims)), span) * data_type.itemsize > _MAX_BYTES:
        raise InvalidArguments(
            f"dims: {dims} of {data_type} in this layout overflow a 64-bit size in bytes"
        )
