"""The logarithm of the sum of exponentials along an axis."""

import attrs

from prim.desc import checks
from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import FLOATS, arithmetic_type
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared
from prim.desc.softmax import FORWARD_TYPES
from prim.desc.strides import Dims, dense_strides
from prim.desc.tensors import output, tensor, writable


class LogSumExpPrimitiveDesc(AxisPrimitiveDesc["LogSumExp"]):
    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        dst = op.dst
        if dst is None or dst.is_any:
            data_type = dst.data_type if dst else arithmetic_type(op.src.data_type)
            dims = _reduced_dims(op)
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
        dst = output("dst", self.dst, FLOATS, _reduced_dims(self), arithmetic_type(src.data_type))
        self._set("dst", writable("dst", dst))


def _reduced_dims(op: LogSumExp) -> Dims:
    return (*op.src.dims[: op.axis], 1, *op.src.dims[op.axis + 1 :])
