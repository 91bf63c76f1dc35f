"""Softmax and log_softmax, forward and backward."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.attr import operands_of, runtime_values
from prim.desc.axis_desc import AxisPrimitiveDesc, checked_prop_kind
from prim.desc.data_type import FLOATS, FP8, DataType
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims, without_axis
from prim.desc.op_desc import OpDesc, fields_by_name, restore_with_defaults
from prim.desc.ops.row_options import TEMPERATURE
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.tensors import check_broadcast, output, tensor

ALGORITHMS = ("softmax", "log_softmax")
FORWARD_TYPES = (*FLOATS, DataType.s8, DataType.u8, *FP8)


def checked_algorithm(value: Any) -> str:
    return checks.choice("algorithm", value, ALGORITHMS)


def checked_temperature(value: Any) -> float:
    return checks.positive("temperature", value)


def checked_masked_rows(value: Any) -> str:
    return checks.choice("masked_rows", value, ("nan", "zero"))


def checked_causal(value: Any) -> bool:
    return checks.flag("causal", value)


def check_mask(mask: Any, dims: Dims) -> None:
    data_type = tensor("mask", mask).data_type
    if data_type in FP8:
        raise InvalidArguments(f"mask: expected a float type of 16 bits or more, got {data_type}")
    if data_type not in (*FLOATS, DataType.bool):
        raise InvalidArguments(
            f"mask: expected bool (True keeps) or a float type (added), got the integer "
            f"type {data_type}; for a 0/1 mask use mask.astype(bool)"
        )
    check_broadcast("mask", mask, dims)


def _check_masking(op: "SoftmaxForward | SoftmaxBackward", data: MemoryDesc) -> None:
    if op.causal and op.axis != data.ndims - 1:
        raise InvalidArguments(
            f"causal: expected the last axis ({data.ndims - 1}), got axis {op.axis}"
        )
    if op.mask is not None:
        check_mask(op.mask, data.dims)


class SoftmaxForwardPrimitiveDesc(AxisPrimitiveDesc["SoftmaxForward"]):
    takes_post_ops = True
    src_md: MemoryDesc
    dst_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        inputs: dict[str, Any] = {
            "src": op.src,
            "mask": op.mask,
            "row_temperature": op.row_temperature,
        }
        inputs |= {scale.name: scale.md for scale in runtime_values(self._attr, op.src.dims)}
        operands = tuple(md for each in self._attr.post_ops for md in operands_of(each))
        for index, md in enumerate(operands):
            name = f"post_op_src[{index}]"
            if md.ndims != op.src.ndims:
                raise InvalidArguments(f"{name}: expected rank {op.src.ndims}, got {md.dims}")
            check_broadcast(name, md, op.src.dims)
        inputs["post_op_src"] = operands
        return inputs, {"dst": self.follow(op.dst, op.src)}

    @property
    def checked_inputs(self) -> tuple[str, ...]:
        return ("row_temperature",) if self._op_desc.row_temperature else ()

    def check_values(self, arguments: Mapping[str, np.ndarray]) -> None:
        TEMPERATURE.check_rows(arguments["row_temperature"])

    @property
    def algorithm(self) -> str:
        """Which of "softmax" and "log_softmax" is computed."""
        return self._op_desc.algorithm


class SoftmaxBackwardPrimitiveDesc(AxisPrimitiveDesc["SoftmaxBackward"]):
    dst_md: MemoryDesc
    diff_dst_md: MemoryDesc
    diff_src_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        diff_dst = self.follow(op.diff_dst, op.dst)
        diff_src = self.follow(op.diff_src, diff_dst)
        return {"dst": op.dst, "diff_dst": diff_dst, "mask": op.mask}, {"diff_src": diff_src}

    def check_hint(self, hint: PrimitiveDesc[Any]) -> None:
        self._check_forward(hint, SoftmaxForward, ("axis", "algorithm", "temperature"))
        if self._op_desc.causal and not hint.op_desc.causal:
            raise InvalidArguments("hint: expected causal True, got False")
        if hint.op_desc.row_temperature:
            raise InvalidArguments("hint: the backward pass takes no row_temperature")

    @property
    def algorithm(self) -> str:
        """Which of "softmax" and "log_softmax" is differentiated."""
        return self._op_desc.algorithm


@attrs.frozen(repr=False, cache_hash=True)
class SoftmaxForward(OpDesc[SoftmaxForwardPrimitiveDesc]):
    """dst = softmax(src / temperature + mask) along `axis`, or its logarithm.

    `row_temperature`, with the dims of src without the axis, gives each row its own temperature.

    The tensor fields are MemoryDescs; without `dst` it is like src. `algorithm` is "softmax" or
    "log_softmax". `mask` broadcasts: a float one is added, and a bool one keeps its True entries.
    `causal` keeps j <= i + (cols - rows). `masked_rows`, "nan" or "zero", is what a row with
    nothing left gives. `prop_kind` changes no result. A bad field raises InvalidArguments.
    """

    kind = "softmax"
    pd_class = SoftmaxForwardPrimitiveDesc
    optional_tensors = ("mask", "row_temperature")

    src: MemoryDesc
    dst: MemoryDesc | None = None
    axis: int = attrs.field(default=-1, kw_only=True)
    algorithm: str = attrs.field(default="softmax", kw_only=True, converter=checked_algorithm)
    prop_kind: str = attrs.field(
        default="forward_training", kw_only=True, converter=checked_prop_kind
    )
    temperature: float = attrs.field(default=1.0, kw_only=True, converter=checked_temperature)
    mask: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    causal: bool = attrs.field(default=False, kw_only=True, converter=checked_causal)
    masked_rows: str = attrs.field(default="nan", kw_only=True, converter=checked_masked_rows)
    row_temperature: MemoryDesc | None = attrs.field(default=None, kw_only=True)

    __getstate__ = fields_by_name
    __setstate__ = restore_with_defaults

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src, FORWARD_TYPES)
        self._set_output("dst", FORWARD_TYPES, src.dims, src.data_type)
        self._set("axis", checks.axis(self.axis, src.ndims))
        _check_masking(self, src)
        if self.row_temperature is not None:
            tensor(
                "row_temperature", self.row_temperature, FLOATS, without_axis(src.dims, self.axis)
            )
            if self.temperature != 1:
                raise InvalidArguments("temperature, row_temperature: expected one, got both")


@attrs.frozen(repr=False, cache_hash=True)
class SoftmaxBackward(OpDesc[SoftmaxBackwardPrimitiveDesc]):
    """The gradient with respect to the logits, from the forward result and its gradient.

    An entry that `mask` (with False or -inf) or `causal` drops gets gradient 0, and its `dst` and
    `diff_dst` have no effect.

    `diff_src` is the result. Left out, it and `diff_dst` are like dst. `axis`, `algorithm` and
    `temperature` are the forward pass's. A bad field raises InvalidArguments.
    """

    kind = "softmax"
    pd_class = SoftmaxBackwardPrimitiveDesc
    optional_tensors = ("mask",)

    dst: MemoryDesc
    diff_dst: MemoryDesc | None = None
    diff_src: MemoryDesc | None = None
    axis: int = attrs.field(default=-1, kw_only=True)
    algorithm: str = attrs.field(default="softmax", kw_only=True, converter=checked_algorithm)
    temperature: float = attrs.field(default=1.0, kw_only=True, converter=checked_temperature)
    mask: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    causal: bool = attrs.field(default=False, kw_only=True, converter=checked_causal)

    __getstate__ = fields_by_name
    __setstate__ = restore_with_defaults

    def __attrs_post_init__(self) -> None:
        dst = tensor("dst", self.dst, FLOATS)
        self._set("diff_dst", output("diff_dst", self.diff_dst, FLOATS, dst.dims, dst.data_type))
        self._set_output("diff_src", FLOATS, dst.dims, dst.data_type)
        self._set("axis", checks.axis(self.axis, dst.ndims))
        _check_masking(self, dst)
