"""The scaled sum of tensors."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.data_type import ALL_TYPES, DataType, data_type_of
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.tensors import tensor

MAX_SOURCES = 2**17


def checked_scales(values: Any) -> tuple[float, ...] | None:
    if values is None:
        return None
    scales = checks.sequence("scales", values, "numbers", MAX_SOURCES)
    return tuple([checks.real("scales", scale) for scale in scales])


def check_scale_count(scales: Sequence[float], sources: int) -> None:
    if len(scales) != sources:
        raise InvalidArguments(
            f"scales: expected one for each of {sources} sources, got {len(scales)}"
        )


def default_sum_type(sources: Sequence[DataType], scales: Sequence[float] | None) -> DataType:
    """The first source's type if that is a float. Integers are promoted, as NumPy does it."""
    if sources[0].is_float:
        return sources[0]
    # An integer would overflow or be rounded in a narrow float, so those count as f32.
    dtypes = {
        np.float32 if each.is_float and each.itemsize < 4 else each.numpy for each in set(sources)
    }
    # A Python number brings its kind to the promotion, but no size.
    like_scales = [] if scales is None else [1 if all(map(float.is_integer, scales)) else 0.5]
    promoted = np.result_type(*dtypes, *like_scales)
    return DataType.s32 if promoted == np.int16 else data_type_of(promoted)


def _sources(values: Any) -> tuple[MemoryDesc, ...]:
    sources = checks.sequence("src", values, "MemoryDescs", MAX_SOURCES)
    if not sources:
        raise InvalidArguments("src: expected at least one source, got none")
    dims = tensor("src[0]", sources[0]).dims
    return tuple(tensor(f"src[{index}]", md, dims=dims) for index, md in enumerate(sources))


def _default_type(desc: "Sum") -> DataType:
    return default_sum_type([md.data_type for md in desc.src], desc.scales)


class SumPrimitiveDesc(PrimitiveDesc["Sum"]):
    src_md: tuple[MemoryDesc, ...]  # type: ignore[assignment]
    dst_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        model = next((md for md in op.src if md.inner_blocks), op.src[0])
        dst = self.follow(op.dst, model) if op.dst else model.dense(_default_type(op))
        return {"src": op.src}, {"dst": dst}

    @property
    def scales(self) -> tuple[float, ...]:
        """One for each source; ones if the descriptor has none."""
        return self._op_desc.scales or (1.0,) * len(self._op_desc.src)


@attrs.frozen(repr=False, cache_hash=True)
class Sum(OpDesc[SumPrimitiveDesc]):
    """dst = scales[0] * src[0] + scales[1] * src[1] + ..., accumulated left to right.

    `src` is a sequence of MemoryDescs with the same dims. Without `dst` it is laid out like the
    first, in the type that `scaled_sum` gives. Without `scales` they are 1. A bad field raises
    InvalidArguments.
    """

    kind = "sum"
    pd_class = SumPrimitiveDesc

    src: tuple[MemoryDesc, ...] = attrs.field(converter=_sources)
    dst: MemoryDesc | None = None
    scales: tuple[float, ...] | None = attrs.field(
        default=None, kw_only=True, converter=checked_scales
    )

    def __attrs_post_init__(self) -> None:
        self._set_output("dst", ALL_TYPES, self.src[0].dims, _default_type(self))
        if self.scales is not None:
            check_scale_count(self.scales, len(self.src))
