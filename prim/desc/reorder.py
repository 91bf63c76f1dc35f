"""The copy between layouts and data types."""

from typing import Any

import attrs

from prim.desc.data_type import ALL_TYPES
from prim.desc.draws import Draws
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.samples import Problem, Request, Samples, Tolerance
from prim.desc.tensors import tensor, writable


class ReorderPrimitiveDesc(PrimitiveDesc["Reorder"]):
    src_md: MemoryDesc
    dst_md: MemoryDesc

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
        src = tensor("src", self.src)
        writable("dst", tensor("dst", self.dst, dims=src.dims))


class _Samples(Samples, op=Reorder):
    commands = ("reorder",)
    command_options = ()

    def draw(self, op: Any, draws: Draws) -> Problem:
        others = Draws(draws.supports, -draws.seed, draws.dims, draws.axis)  # the two should differ
        desc = Reorder(draws.tensor("src", ALL_TYPES), others.tensor("dst", ALL_TYPES))
        return Problem(desc, draws.attr())

    def from_command(self, request: Request) -> Reorder:
        return Reorder(request.src, PrimitiveDesc.follow(request.dst(), request.src))

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        return Tolerance(roundings=0)
