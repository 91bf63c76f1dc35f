"""The copy between layouts and data types."""

import attrs

from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.tensors import tensor, writable


class ReorderPrimitiveDesc(PrimitiveDesc["Reorder"]):
    def declare(self) -> tuple[Declared, Declared]:
        return {"src": self._op_desc.src}, {"dst": self._op_desc.dst}


@attrs.frozen(repr=False, cache_hash=True)
class Reorder(OpDesc[ReorderPrimitiveDesc]):
    """dst = src, in dst's layout and data type."""

    kind = "reorder"
    pd_class = ReorderPrimitiveDesc

    src: MemoryDesc
    dst: MemoryDesc

    def __attrs_post_init__(self) -> None:
        writable("dst", tensor("dst", self.dst, dims=tensor("src", self.src).dims))
