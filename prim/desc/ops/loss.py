"""Softmax cross-entropy loss, forward and backward."""

from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from prim.desc.axis_desc import AxisPrimitiveDesc, checked_prop_kind
from prim.desc.data_type import FLOATS, arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import Dims, without_axis
from prim.desc.op_desc import OpDesc, fields_by_name, restore_with_defaults
from prim.desc.ops.labels import (
    INDEX_TYPES,
    check_labels,
    checked_ignore_index,
    checked_label_smoothing,
    checked_loss_weight,
    checked_reduction,
    checked_softcap,
    checked_z_loss,
    class_axis,
    warn_if_nothing_to_ignore,
)
from prim.desc.ops.softmax import checked_temperature
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.tensors import tensor

LossOp = TypeVar("LossOp", bound="SoftmaxLossForward | SoftmaxLossBackward")
_SAME_IN_BOTH_PASSES = (
    *("axis", "reduction", "ignore_index", "label_smoothing"),
    *("softcap", "temperature", "z_loss"),
)


class LossPrimitiveDesc(AxisPrimitiveDesc[LossOp]):
    """What the pds of the forward and the backward loss share."""

    @property
    def row_dims(self) -> Dims:
        """The dims of the logits without the class axis."""
        return without_axis((self._op_desc.src or self._op_desc.dst).dims, self.axis)

    @property
    def has_class_indices(self) -> bool:
        """Whether the labels are class indices rather than probabilities."""
        return not self._op_desc.labels.data_type.is_float

    @property
    def checked_inputs(self) -> tuple[str, ...]:
        return ("labels",) if self.has_class_indices else ()

    def check_values(self, arguments: Mapping[str, np.ndarray]) -> None:
        check_labels(arguments["labels"], self.axis_size, self._op_desc.ignore_index)

    def _never_in_place(self) -> frozenset[str]:
        return frozenset({"weight", "diff_loss"})

    def _workspace(self, src: MemoryDesc) -> MemoryDesc:
        return MemoryDesc((*self.row_dims, 2), arithmetic_type(src.data_type))


class SoftmaxLossForwardPrimitiveDesc(LossPrimitiveDesc["SoftmaxLossForward"]):
    src_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        saves = op.prop_kind == "forward_training" and not (op.dst or op.diff_src)
        loss_dims = self.row_dims if op.reduction == "none" else ()
        inputs = {"src": op.src, "labels": op.labels, "weight": op.weight}
        outputs = {
            "loss": MemoryDesc(loss_dims, arithmetic_type(op.src.data_type)),
            "dst": op.dst and self.follow(op.dst, op.src),
            "diff_src": op.diff_src and self.follow(op.diff_src, op.src),
            "workspace": self._workspace(op.src) if saves else None,
        }
        return inputs, outputs


class SoftmaxLossBackwardPrimitiveDesc(LossPrimitiveDesc["SoftmaxLossBackward"]):
    diff_src_md: MemoryDesc

    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        inputs = {
            "src": op.src,
            "dst": op.dst,
            "workspace": self._workspace(op.src) if op.src else None,
            "labels": op.labels,
            "weight": op.weight,
            "diff_loss": op.diff_loss,
        }
        return inputs, {"diff_src": self.follow(op.diff_src, op.src or op.dst)}

    def check_hint(self, hint: PrimitiveDesc[Any]) -> None:
        self._check_forward(hint, SoftmaxLossForward, _SAME_IN_BOTH_PASSES)
        if (hint.op_desc.weight is None) != (self._op_desc.weight is None):
            raise InvalidArguments("hint: expected class weights in both passes or in neither")


@attrs.frozen(repr=False, cache_hash=True)
class SoftmaxLossForward(OpDesc[SoftmaxLossForwardPrimitiveDesc]):
    """The cross entropy of softmax(z) and the labels; on request its gradient too.

    z = softcap * tanh(src / softcap) / temperature, and each row adds z_loss * logsumexp(z)^2.
    `dst` (the probabilities) and `diff_src` are absent when None; "any" asks for them.

    `labels` and `weight` are MemoryDescs. They, `axis`, `reduction`, `ignore_index` and
    `label_smoothing` mean what they do in `cross_entropy`. `loss_weight` multiplies the gradient
    only. With the `prop_kind` "forward_training" and neither output, it writes a `workspace` for
    the backward pass. A bad field raises InvalidArguments.
    """

    kind = "softmax_loss"
    pd_class = SoftmaxLossForwardPrimitiveDesc
    optional_tensors = ("dst", "diff_src", "weight")

    src: MemoryDesc
    labels: MemoryDesc
    dst: Any = attrs.field(default=None, kw_only=True)
    diff_src: Any = attrs.field(default=None, kw_only=True)
    weight: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    axis: Any = attrs.field(default=None, kw_only=True)
    reduction: str = attrs.field(default="mean", kw_only=True, converter=checked_reduction)
    ignore_index: int = attrs.field(default=-100, kw_only=True, converter=checked_ignore_index)
    label_smoothing: float = attrs.field(
        default=0.0, kw_only=True, converter=checked_label_smoothing
    )
    loss_weight: float = attrs.field(default=1.0, kw_only=True, converter=checked_loss_weight)
    prop_kind: str = attrs.field(
        default="forward_training", kw_only=True, converter=checked_prop_kind
    )
    softcap: float | None = attrs.field(default=None, kw_only=True, converter=checked_softcap)
    temperature: float = attrs.field(default=1.0, kw_only=True, converter=checked_temperature)
    z_loss: float = attrs.field(default=0.0, kw_only=True, converter=checked_z_loss)

    __getstate__ = fields_by_name
    __setstate__ = restore_with_defaults

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src, FLOATS)
        _check_shared_fields(self, src)
        self._set_output("dst", FLOATS, src.dims, src.data_type)


@attrs.frozen(repr=False, cache_hash=True)
class SoftmaxLossBackward(OpDesc[SoftmaxLossBackwardPrimitiveDesc]):
    """The loss's gradient, from saved probabilities (`dst`) or from `src` and the workspace.

    It writes `diff_src`, times `diff_loss` if that is given. `labels`, `weight`, `axis`,
    `reduction`, `ignore_index`, `label_smoothing`, `loss_weight`, `softcap`, `temperature` and
    `z_loss` are those of `SoftmaxLossForward`. A softcap or z-loss needs `src`. A bad field raises
    InvalidArguments.
    """

    kind = "softmax_loss"
    pd_class = SoftmaxLossBackwardPrimitiveDesc
    optional_tensors = ("dst", "src", "diff_loss", "weight")

    labels: MemoryDesc
    dst: Any = attrs.field(default=None, kw_only=True)
    src: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    diff_src: Any = attrs.field(default=None, kw_only=True)
    diff_loss: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    weight: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    axis: Any = attrs.field(default=None, kw_only=True)
    reduction: str = attrs.field(default="mean", kw_only=True, converter=checked_reduction)
    ignore_index: int = attrs.field(default=-100, kw_only=True, converter=checked_ignore_index)
    label_smoothing: float = attrs.field(
        default=0.0, kw_only=True, converter=checked_label_smoothing
    )
    loss_weight: float = attrs.field(default=1.0, kw_only=True, converter=checked_loss_weight)
    softcap: float | None = attrs.field(default=None, kw_only=True, converter=checked_softcap)
    temperature: float = attrs.field(default=1.0, kw_only=True, converter=checked_temperature)
    z_loss: float = attrs.field(default=0.0, kw_only=True, converter=checked_z_loss)

    __getstate__ = fields_by_name
    __setstate__ = restore_with_defaults

    def __attrs_post_init__(self) -> None:
        if (self.dst is None) == (self.src is None):
            got = "neither" if self.dst is None else "both"
            raise InvalidArguments(f"dst, src: expected exactly one of them, got {got}")
        if self.dst is not None and (self.softcap or self.z_loss):
            raise InvalidArguments("dst: softcap and z_loss need the logits; give src instead")
        name = "src" if self.dst is None else "dst"
        data = tensor(name, getattr(self, name), FLOATS)
        _check_shared_fields(self, data)
        if self.diff_loss is not None:
            dims = without_axis(data.dims, self.axis) if self.reduction == "none" else ()
            tensor("diff_loss", self.diff_loss, FLOATS, dims)


def _check_shared_fields(op: SoftmaxLossForward | SoftmaxLossBackward, data: MemoryDesc) -> None:
    op._set("axis", class_axis(op.axis, data.ndims))
    labels = tensor("labels", op.labels, (*INDEX_TYPES, *FLOATS))
    if labels.data_type.is_float:
        _check_label_dims(labels, data.dims, "probabilities (float labels)")
        warn_if_nothing_to_ignore(op.ignore_index, stacklevel=4)
    else:
        _check_label_dims(labels, without_axis(data.dims, op.axis), "class indices")
    if op.weight is not None:
        tensor("weight", op.weight, FLOATS, (data.dims[op.axis],))
    op._set_output("diff_src", FLOATS, data.dims, data.data_type)


def _check_label_dims(labels: MemoryDesc, dims: Dims, meaning: str) -> None:
    if labels.dims != dims:
        raise InvalidArguments(f"labels: expected dims {dims} for {meaning}, got {labels.dims}")


def soft_capped(x: np.ndarray, softcap: float | None) -> np.ndarray:
    """softcap * tanh(x / softcap), except that -inf stays."""
    if softcap is None:
        return x
    return np.where(x == -np.inf, x, softcap * np.tanh(x / softcap))
