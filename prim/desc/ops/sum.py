"""The scaled sum of tensors."""

from collections.abc import Sequence
from typing import Any

import attrs

from prim.desc import checks
from prim.desc.data_type import ALL_TYPES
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


def _sources(values: Any) -> tuple[MemoryDesc, ...]:
    sources = checks.sequence("src", values, "MemoryDescs", MAX_SOURCES)
    if not sources:
        raise InvalidArguments("src: expected at least one source, got none")
    dims = tensor("src[0]", sources[0]).dims
    return tuple(tensor(f"src[{index}]", md, dims=dims) for index, md in enumerate(sources))


class SumPrimitiveDesc(PrimitiveDesc["Sum"]):
    src_md: tuple[MemoryDesc, ...]  # type: ignore[assignment]
    dst_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        leader = next((md for md in op.src if md.inner_blocks), op.src[0])
        dst = self.follow(op.dst, leader) if op.dst else leader.dense(op.src[0].data_type)
        return {"src": op.src}, {"dst": dst}

    @property
    def scales(self) -> tuple[float, ...]:
        """One for each source; ones if the descriptor has none."""
        return self._op_desc.scales or (1.0,) * len(self._op_desc.src)


@attrs.frozen(repr=False, cache_hash=True)
class Sum(OpDesc[SumPrimitiveDesc]):
    """dst = scales[0] * src[0] + scales[1] * src[1] + ..., accumulated left to right.

    `src` is a sequence of MemoryDescs with the same dims. Without `dst` it is like the first, and
    without `scales` they are 1. A bad field raises InvalidArguments.
    """

    kind = "sum"
    pd_class = SumPrimitiveDesc

    src: tuple[MemoryDesc, ...] = attrs.field(converter=_sources)
    dst: MemoryDesc | None = None
    scales: tuple[float, ...] | None = attrs.field(
        default=None, kw_only=True, converter=checked_scales
    )

    def __attrs_post_init__(self) -> None:
        first = self.src[0]
        self._set_output("dst", ALL_TYPES, first.dims, first.data_type)
        if self.scales is not None:
            check_scale_count(self.scales, len(self.src))
