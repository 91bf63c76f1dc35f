"""The scaled sum of tensors."""

from collections.abc import Sequence

import attrs

from prim.desc import checks
from prim.desc.data_type import ALL_TYPES
from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.tensors import output, tensor, writable


class SumPrimitiveDesc(PrimitiveDesc["Sum"]):
    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        leader = next((md for md in op.src if md.inner_blocks), op.src[0])
        dst = self.follow(op.dst, leader) if op.dst else leader.dense(op.src[0].data_type)
        return {"src": tuple(op.src)}, {"dst": dst}

    @property
    def scales(self) -> tuple[float, ...]:
        return tuple(self._op_desc.scales or (1.0,) * len(self._op_desc.src))


@attrs.frozen(repr=False, cache_hash=True)
class Sum(OpDesc[SumPrimitiveDesc]):
    """dst = scales[0] * src[0] + scales[1] * src[1] + ..., accumulated left to right."""

    kind = "sum"
    pd_class = SumPrimitiveDesc

    src: Sequence[MemoryDesc]
    dst: MemoryDesc | None = None
    scales: Sequence[float] | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        self._set("src", checks.sequence("src", self.src, "MemoryDescs"))
        if not self.src:
            raise InvalidArguments("src: expected at least one source, got none")
        first = tensor("src[0]", self.src[0])
        for index, md in enumerate(self.src):
            tensor(f"src[{index}]", md, dims=first.dims)
        dst = output("dst", self.dst, ALL_TYPES, first.dims, first.data_type)
        self._set("dst", writable("dst", dst))
        if self.scales is not None:
            scales = checks.sequence("scales", self.scales, "numbers")
            if len(scales) != len(self.src):
                raise InvalidArguments(
                    f"scales: expected one for each of {len(self.src)} sources, got {len(scales)}"
                )
            self._set("scales", tuple(checks.real("scales", scale) for scale in scales))
