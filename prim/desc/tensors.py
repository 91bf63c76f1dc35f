"""Checks for the descriptor fields that name tensors."""

from collections.abc import Collection
from typing import Any

from prim.desc.data_type import ALL_TYPES, DataType
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims


def tensor(
    name: str,
    md: Any,
    types: Collection[DataType] = ALL_TYPES,
    dims: Dims | None = None,
    *,
    allow_any: bool = False,
) -> MemoryDesc:
    """`md` if it is a descriptor with one of `types`, these `dims` and a concrete layout."""
    if not isinstance(md, MemoryDesc):
        got = repr(md) if md is None or isinstance(md, str) else type(md).__name__
        raise InvalidArguments(f"{name}: expected a MemoryDesc, got {got}")
    if md.is_any and not allow_any:
        raise InvalidArguments(f"{name}: expected a concrete layout, got 'any'")
    if md.data_type not in types:
        raise InvalidArguments(
            f"{name}: expected a data type among {', '.join(types)}; got {md.data_type}"
        )
    if dims is not None and md.dims != dims:
        raise InvalidArguments(f"{name}: expected dims {dims}, got {md.dims}")
    return md


def output(
    name: str, md: Any, types: Collection[DataType], dims: Dims, default_type: DataType
) -> MemoryDesc | None:
    """A tensor whose layout may be left open. The string "any" stands for `default_type`."""
    if md is None:
        return None
    if isinstance(md, str) and md.lower() == "any":
        return MemoryDesc(dims, default_type, "any")
    return tensor(name, md, types, dims, allow_any=True)


def writable(name: str, md: MemoryDesc | None) -> MemoryDesc | None:
    """`md` if no two of its elements share a place."""
    if md is not None and 0 in md.strides and md.size:
        for extent, stride in zip(md.dims, md.strides, strict=True):
            if stride == 0 and extent > 1:
                raise InvalidArguments(
                    f"{name}: an output cannot be broadcast, got strides {md.strides}"
                )
    return md


def check_broadcast(name: str, md: MemoryDesc, dims: Dims) -> None:
    pairs = zip(reversed(md.dims), reversed(dims), strict=False)
    if md.ndims > len(dims) or any(own not in (1, wanted) for own, wanted in pairs):
        raise InvalidArguments(f"{name}: expected dims that broadcast to {dims}, got {md.dims}")
