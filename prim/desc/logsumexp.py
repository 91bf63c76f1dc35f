"""The logarithm of the sum of exponentials along an axis."""

from typing import Any

import attrs

from prim.desc import checks
from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import FLOATS, arithmetic_type
from prim.desc.draws import Draws
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared
from prim.desc.samples import Problem, Request, Samples
from prim.desc.softmax import FORWARD_TYPES
from prim.desc.strides import dense_strides, with_extent
from prim.desc.tensors import output, tensor, writable


class LogSumExpPrimitiveDesc(AxisPrimitiveDesc["LogSumExp"]):
    src_md: MemoryDesc
    dst_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        dst = op.dst
        if dst is None or dst.is_any:
            data_type = dst.data_type if dst else arithmetic_type(op.src.data_type)
            dims = with_extent(op.src.dims, op.axis, 1)
            dst = MemoryDesc(dims, data_type, strides=dense_strides(dims, op.src._order()))
        return {"src": op.src}, {"dst": dst}

    @property
    def prop_kind(self) -> str:
        return "forward_inference"


@attrs.frozen(repr=False, cache_hash=True)
class LogSumExp(OpDesc[LogSumExpPrimitiveDesc]):
    """dst = log(sum(exp(src))) along `axis`, which dst keeps with size 1."""

    kind = "logsumexp"
    pd_class = LogSumExpPrimitiveDesc

    src: MemoryDesc
    dst: MemoryDesc | None = None
    axis: int = attrs.field(default=-1, kw_only=True)

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src, FORWARD_TYPES)
        self._set("axis", checks.axis(self.axis, src.ndims))
        dims = with_extent(src.dims, self.axis, 1)
        dst = output("dst", self.dst, FLOATS, dims, arithmetic_type(src.data_type))
        self._set("dst", writable("dst", dst))


class _Samples(Samples, op=LogSumExp):
    commands = ("logsumexp",)

    def draw(self, op: Any, draws: Draws) -> Problem:
        src = draws.tensor("src", FORWARD_TYPES)
        dst = draws.tensor("dst", FLOATS, draws.reduced_dims)
        return Problem(LogSumExp(src, dst, axis=draws.axis), draws.attr())

    def from_command(self, request: Request) -> LogSumExp:
        dims = with_extent(request.src.dims, request.axis, 1)
        dst = request.dst(dims, arithmetic_type(request.src.data_type))
        return LogSumExp(request.src, dst, axis=request.axis)
