"""Softmax and log_softmax, forward and backward."""

from typing import Any

import attrs

from prim.desc import checks
from prim.desc.attr import Binary
from prim.desc.axis_desc import FORWARD_KINDS, AxisPrimitiveDesc
from prim.desc.data_type import FLOATS, DataType
from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.tensors import check_broadcast, output, tensor, writable

ALGORITHMS = ("softmax", "log_softmax")
FORWARD_TYPES = (*FLOATS, DataType.s8, DataType.u8)
_SCALE = MemoryDesc((), DataType.f32)


class SoftmaxForwardPrimitiveDesc(AxisPrimitiveDesc["SoftmaxForward"]):
    takes_post_ops = True

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        attr = self._attr
        inputs: dict[str, Any] = {"src": op.src, "mask": op.mask}
        for name in attr.runtime_scales:
            inputs[f"{name}_scale"] = _SCALE
        if attr.post_ops:
            inputs["post_op_src"] = tuple(p.md for p in attr.post_ops if isinstance(p, Binary))
            for index, md in enumerate(inputs["post_op_src"]):
                name = f"post_op_src[{index}]"
                if md.ndims != op.src.ndims:
                    raise InvalidArguments(f"{name}: expected rank {op.src.ndims}, got {md.dims}")
                check_broadcast(name, md, op.src.dims)
        return inputs, {"dst": self.follow(op.dst, op.src)}

    @property
    def algorithm(self) -> str:
        return self._op_desc.algorithm


class SoftmaxBackwardPrimitiveDesc(AxisPrimitiveDesc["SoftmaxBackward"]):
    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        diff_dst = self.follow(op.diff_dst, op.dst)
        diff_src = self.follow(op.diff_src, diff_dst)
        return {"dst": op.dst, "diff_dst": diff_dst}, {"diff_src": diff_src}

    def check_hint(self, hint: PrimitiveDesc[Any]) -> None:
        self._check_forward(hint, SoftmaxForward, ("axis", "algorithm", "temperature"))

    @property
    def algorithm(self) -> str:
        return self._op_desc.algorithm


@attrs.frozen(repr=False, cache_hash=True)
class SoftmaxForward(OpDesc[SoftmaxForwardPrimitiveDesc]):
    """dst = softmax(src / temperature + mask) along `axis`, or its logarithm."""

    kind = "softmax"
    pd_class = SoftmaxForwardPrimitiveDesc
    optional_tensors = ("mask",)

    src: MemoryDesc
    dst: MemoryDesc | None = None
    axis: int = attrs.field(default=-1, kw_only=True)
    algorithm: str = attrs.field(default="softmax", kw_only=True)
    prop_kind: str = attrs.field(default="forward_training", kw_only=True)
    temperature: float = attrs.field(default=1.0, kw_only=True)
    mask: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    causal: bool = attrs.field(default=False, kw_only=True)
    masked_rows: str = attrs.field(default="nan", kw_only=True)

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src, FORWARD_TYPES)
        dst = output("dst", self.dst, FORWARD_TYPES, src.dims, src.data_type)
        self._set("dst", writable("dst", dst))
        _check_shared_fields(self, len(src.dims))
        self._set("prop_kind", checks.choice("prop_kind", self.prop_kind, FORWARD_KINDS))
        self._set("masked_rows", checks.choice("masked_rows", self.masked_rows, ("nan", "zero")))
        if self.causal is not False:
            self._set("causal", checks.flag("causal", self.causal))
        if self.causal and self.axis != src.ndims - 1:
            raise InvalidArguments(
                f"causal: expected the last axis ({src.ndims - 1}), got axis {self.axis}"
            )
        if self.mask is not None:
            mask = tensor("mask", self.mask)
            if not mask.data_type.is_float and mask.data_type is not DataType.bool:
                raise InvalidArguments(
                    f"mask: expected bool (True keeps) or a float type (added), got the integer "
                    f"type {mask.data_type}; for a 0/1 mask use mask.astype(bool)"
                )
            check_broadcast("mask", mask, src.dims)


@attrs.frozen(repr=False, cache_hash=True)
class SoftmaxBackward(OpDesc[SoftmaxBackwardPrimitiveDesc]):
    """The gradient with respect to the logits, from the forward result and its gradient."""

    kind = "softmax"
    pd_class = SoftmaxBackwardPrimitiveDesc

    dst: MemoryDesc
    diff_dst: MemoryDesc | None = None
    diff_src: MemoryDesc | None = None
    axis: int = attrs.field(default=-1, kw_only=True)
    algorithm: str = attrs.field(default="softmax", kw_only=True)
    temperature: float = attrs.field(default=1.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        dst = tensor("dst", self.dst, FLOATS)
        for name in ("diff_dst", "diff_src"):
            self._set(name, output(name, getattr(self, name), FLOATS, dst.dims, dst.data_type))
        writable("diff_src", self.diff_src)
        _check_shared_fields(self, dst.ndims)


def _check_shared_fields(op: SoftmaxForward | SoftmaxBackward, ndims: int) -> None:
    op._set("axis", checks.axis(op.axis, ndims))
    op._set("algorithm", checks.choice("algorithm", op.algorithm, ALGORITHMS))
    op._set("temperature", checks.finite("temperature", op.temperature))
    if op.temperature <= 0:
        raise InvalidArguments(f"temperature: expected a positive number, got {op.temperature}")
