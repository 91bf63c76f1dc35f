"""The logarithm of the sum of exponentials along an axis."""

from typing import Any

import attrs

from prim.desc import checks
from prim.desc.axis_desc import AxisPrimitiveDesc
from prim.desc.data_type import FLOATS, arithmetic_type
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import dense_strides, with_extent
from prim.desc.op_desc import OpDesc, fields_by_name, restore_with_defaults
from prim.desc.ops.softmax import FORWARD_TYPES, check_mask, checked_temperature
from prim.desc.primitive_desc import Declared
from prim.desc.tensors import check_broadcast, tensor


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
        inputs = {"src": op.src, "mask": op.mask, "weight": op.weight}
        return inputs, {"dst": dst, "sign": dst.dense() if op.return_sign else None}

    @property
    def prop_kind(self) -> str:
        return "forward_inference"


def _checked_return_sign(value: Any) -> bool:
    return checks.flag("return_sign", value)


@attrs.frozen(repr=False, cache_hash=True)
class LogSumExp(OpDesc[LogSumExpPrimitiveDesc]):
    """dst = log(sum(weight * exp(src / temperature + mask))) along `axis`, kept with size 1.

    `mask` and `weight` broadcast, and a weight of 0 drops its term. A negative sum gives NaN; with
    `return_sign`, which needs weights, dst is the logarithm of its size, and `sign` is written too.

    Without `dst` it is f32 (f64 for f64 data). A bad field raises InvalidArguments.
    """

    kind = "logsumexp"
    pd_class = LogSumExpPrimitiveDesc
    optional_tensors = ("mask", "weight")

    src: MemoryDesc
    dst: MemoryDesc | None = None
    axis: int = attrs.field(default=-1, kw_only=True)
    temperature: float = attrs.field(default=1.0, kw_only=True, converter=checked_temperature)
    mask: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    weight: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    return_sign: bool = attrs.field(default=False, kw_only=True, converter=_checked_return_sign)

    __getstate__ = fields_by_name
    __setstate__ = restore_with_defaults

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src, FORWARD_TYPES)
        self._set("axis", checks.axis(self.axis, src.ndims))
        dims = with_extent(src.dims, self.axis, 1)
        self._set_output("dst", FLOATS, dims, arithmetic_type(src.data_type))
        if self.mask is not None:
            check_mask(self.mask, src.dims)
        if self.weight is not None or self.return_sign:
            check_broadcast("weight", tensor("weight", self.weight, FLOATS), src.dims)
