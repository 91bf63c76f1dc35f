"""The entropy of a softmax, and its gradient."""

from typing import Any

import attrs

from prim.desc import checks
from prim.desc.axis_desc import LogitsPrimitiveDesc
from prim.desc.data_type import FLOATS, arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import without_axis
from prim.desc.op_desc import OpDesc
from prim.desc.ops.softmax import checked_temperature
from prim.desc.primitive_desc import Declared
from prim.desc.tensors import tensor


class EntropyPrimitiveDesc(LogitsPrimitiveDesc["Entropy"]):
    dst_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        dst = self.follow(op.dst, MemoryDesc(self.row_dims, arithmetic_type(op.src.data_type)))
        diff_src = op.diff_src and self.follow(op.diff_src, op.src)
        return {"src": op.src, "diff_dst": op.diff_dst}, {"dst": dst, "diff_src": diff_src}

    def _never_in_place(self) -> frozenset[str]:
        return frozenset({"diff_dst"})


@attrs.frozen(repr=False, cache_hash=True)
class Entropy(OpDesc[EntropyPrimitiveDesc]):
    """dst = the entropy of softmax(src / temperature) along `axis`, in nats, in the rows' dims.

    `diff_src` is absent when None; "any" asks for it. It is the gradient of dst's sum, each row's
    times `diff_dst` if that is given.

    A bad field raises InvalidArguments.
    """

    kind = "entropy"
    pd_class = EntropyPrimitiveDesc
    optional_tensors = ("diff_src", "diff_dst")

    src: MemoryDesc
    dst: MemoryDesc | None = None
    diff_src: Any = attrs.field(default=None, kw_only=True)
    diff_dst: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    axis: int = attrs.field(default=-1, kw_only=True)
    temperature: float = attrs.field(default=1.0, kw_only=True, converter=checked_temperature)

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src, FLOATS)
        self._set("axis", checks.axis(self.axis, src.ndims))
        row_dims = without_axis(src.dims, self.axis)
        self._set_output("dst", FLOATS, row_dims, arithmetic_type(src.data_type))
        self._set_output("diff_src", FLOATS, src.dims, src.data_type)
        if self.diff_dst is not None:
            tensor("diff_dst", self.diff_dst, FLOATS, row_dims)
            if self.diff_src is None:
                raise InvalidArguments("diff_dst: it scales diff_src, which is absent")
