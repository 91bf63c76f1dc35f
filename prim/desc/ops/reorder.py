"""The copy between layouts and data types, which may quantise."""

import attrs

from prim.desc.attr import Accumulate, Attr, runtime_values
from prim.desc.data_type import INTEGERS
from prim.desc.errors import InvalidArguments, Unimplemented
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.tensors import tensor, writable


class ReorderPrimitiveDesc(PrimitiveDesc["Reorder"]):
    takes_post_ops = True
    src_md: MemoryDesc
    dst_md: MemoryDesc

    def _check_attr(self, attr: Attr) -> None:
        if [type(post_op) for post_op in attr.post_ops] not in ([], [Accumulate]):
            raise Unimplemented("attr: a reorder takes no post_ops but one Accumulate")
        for name in attr.runtime_zero_points:
            data_type = getattr(self._op_desc, name).data_type
            if data_type not in INTEGERS:
                raise InvalidArguments(
                    f"runtime_zero_points: expected an integer {name}, got {data_type}"
                )

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        values = {each.name: each.md for each in runtime_values(self._attr, op.src.dims)}
        return {"src": op.src, **values}, {"dst": op.dst}

    def _never_in_place(self) -> frozenset[str]:
        names = [each.name for each in runtime_values(self._attr, self._op_desc.src.dims)]
        return frozenset(names if self.accumulation is None else [*names, "src"])

    @property
    def accumulation(self) -> float | None:
        """The scale of the Accumulate post-op; None if dst is not read."""
        scales = [each.scale for each in self._attr.post_ops if isinstance(each, Accumulate)]
        return scales[0] if scales and scales[0] != 0 else None


def has_arithmetic(attr: Attr) -> bool:
    """Whether a reorder does more than convert."""
    return bool(attr.runtime_scales or attr.runtime_zero_points or attr.post_ops or attr.saturate)


@attrs.frozen(repr=False, cache_hash=True)
class Reorder(OpDesc[ReorderPrimitiveDesc]):
    """dst = src, in dst's layout and data type.

    With attributes: (src_scale * (src - src_zero_point) + beta * dst) / dst_scale, rounded if dst
    is an integer, plus dst_zero_point. Beta is the scale of an `Accumulate` post-op.

    Both are MemoryDescs with the same dims and a concrete layout; else it raises InvalidArguments.
    """

    kind = "reorder"
    pd_class = ReorderPrimitiveDesc

    src: MemoryDesc
    dst: MemoryDesc

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src)
        writable("dst", tensor("dst", self.dst, dims=src.dims))
