"""Softmax cross-entropy loss, forward and backward."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from prim.desc import checks
from prim.desc.axis_desc import FORWARD_KINDS, AxisPrimitiveDesc
from prim.desc.data_type import FLOATS, DataType, arithmetic_type
from prim.desc.errors import InvalidArguments
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc
from prim.desc.primitive_desc import Declared, Op, PrimitiveDesc
from prim.desc.strides import Dims
from prim.desc.tensors import output, tensor, writable

REDUCTIONS = ("mean", "sum", "none")
INDEX_TYPES = (DataType.u8, DataType.s32, DataType.s64)


class LossPrimitiveDesc(AxisPrimitiveDesc[Op]):
    """What the pds of the forward and the backward loss share."""

    _never_in_place = ("weight", "diff_loss")
    _op_desc: Any

    @property
    def row_dims(self) -> Dims:
        """The dims of the logits without the class axis."""
        return _row_dims(self._op_desc.src or self._op_desc.dst, self.axis)

    @property
    def has_class_indices(self) -> bool:
        """Whether the labels are class indices rather than probabilities."""
        return not self._op_desc.labels.data_type.is_float

    @property
    def checked_inputs(self) -> tuple[str, ...]:
        return ("labels",) if self.has_class_indices else ()

    def check_values(self, arguments: Mapping[str, np.ndarray]) -> None:
        check_labels(arguments["labels"], self.axis_size, self._op_desc.ignore_index)

    def _workspace(self) -> MemoryDesc:
        return MemoryDesc((*self.row_dims, 2), arithmetic_type(self._op_desc.src.data_type))


class SoftmaxLossForwardPrimitiveDesc(LossPrimitiveDesc["SoftmaxLossForward"]):
    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        saves = op.prop_kind == "forward_training" and not (op.dst or op.diff_src)
        loss_dims = self.row_dims if op.reduction == "none" else ()
        return {"src": op.src, "labels": op.labels, "weight": op.weight}, {
            "loss": MemoryDesc(loss_dims, arithmetic_type(op.src.data_type)),
            "dst": op.dst and self.follow(op.dst, op.src),
            "diff_src": op.diff_src and self.follow(op.diff_src, op.src),
            "workspace": self._workspace() if saves else None,
        }


class SoftmaxLossBackwardPrimitiveDesc(LossPrimitiveDesc["SoftmaxLossBackward"]):
    def declare(self) -> tuple[Declared, Declared]:
        op = self._op_desc
        return {
            "src": op.src,
            "dst": op.dst,
            "workspace": op.src and self._workspace(),
            "labels": op.labels,
            "weight": op.weight,
            "diff_loss": op.diff_loss,
        }, {"diff_src": self.follow(op.diff_src, op.src or op.dst)}

    def check_hint(self, hint: PrimitiveDesc[Any]) -> None:
        shared = ("axis", "reduction", "ignore_index", "label_smoothing")
        self._check_forward(hint, SoftmaxLossForward, shared)
        if (hint.op_desc.weight is None) != (self._op_desc.weight is None):
            raise InvalidArguments("hint: expected class weights in both passes or in neither")


@attrs.frozen(repr=False, cache_hash=True)
class SoftmaxLossForward(OpDesc[SoftmaxLossForwardPrimitiveDesc]):
    """The cross entropy of softmax(src) and the labels; on request its gradient too.

    `dst` (the probabilities) and `diff_src` are absent when None; "any" asks for them.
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
    reduction: str = attrs.field(default="mean", kw_only=True)
    ignore_index: int = attrs.field(default=-100, kw_only=True)
    label_smoothing: float = attrs.field(default=0.0, kw_only=True)
    loss_weight: float = attrs.field(default=1.0, kw_only=True)
    prop_kind: str = attrs.field(default="forward_training", kw_only=True)

    def __attrs_post_init__(self) -> None:
        src = tensor("src", self.src, FLOATS)
        _check_shared_fields(self, src)
        self._set("dst", writable("dst", output("dst", self.dst, FLOATS, src.dims, src.data_type)))
        self._set("prop_kind", checks.choice("prop_kind", self.prop_kind, FORWARD_KINDS))


@attrs.frozen(repr=False, cache_hash=True)
class SoftmaxLossBackward(OpDesc[SoftmaxLossBackwardPrimitiveDesc]):
    """The loss's gradient, from saved probabilities (`dst`) or from `src` and the workspace."""

    kind = "softmax_loss"
    pd_class = SoftmaxLossBackwardPrimitiveDesc
    optional_tensors = ("dst", "src", "diff_loss", "weight")

    labels: MemoryDesc
    dst: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    src: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    diff_src: Any = attrs.field(default=None, kw_only=True)
    diff_loss: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    weight: MemoryDesc | None = attrs.field(default=None, kw_only=True)
    axis: Any = attrs.field(default=None, kw_only=True)
    reduction: str = attrs.field(default="mean", kw_only=True)
    ignore_index: int = attrs.field(default=-100, kw_only=True)
    label_smoothing: float = attrs.field(default=0.0, kw_only=True)
    loss_weight: float = attrs.field(default=1.0, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if (self.dst is None) == (self.src is None):
            got = "neither" if self.dst is None else "both"
            raise InvalidArguments(f"dst, src: expected exactly one of them, got {got}")
        name = "src" if self.dst is None else "dst"
        data = tensor(name, getattr(self, name), FLOATS)
        _check_shared_fields(self, data)
        if self.diff_loss is not None:
            dims = _row_dims(data, self.axis) if self.reduction == "none" else ()
            tensor("diff_loss", self.diff_loss, FLOATS, dims)


def class_axis(axis: Any, ndims: int) -> int:
    if axis is None and ndims > 2:
        raise InvalidArguments(
            f"axis: the class axis is required above rank 2, got None at rank {ndims} "
            "(PyTorch assumes 1, language models -1)"
        )
    return checks.axis(-1 if axis is None else axis, ndims)


def check_labels(labels: np.ndarray, classes: int, ignore_index: int, origin: Any = 0) -> None:
    """Raise for the first class index that is neither in range nor ignored.

    If `labels` is a part of a larger array, `origin` is the index at which it starts.
    """
    bad = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    if bad.any():
        index = np.unravel_index(np.argmax(bad), labels.shape)
        row = tuple(map(int, np.add(index, origin)))
        raise InvalidArguments(
            f"labels: expected a class in [0, {classes}) or ignore_index ({ignore_index}), "
            f"got {labels[index]} in row {row[0] if len(row) == 1 else row}"
        )


def _row_dims(data: MemoryDesc, axis: int) -> Dims:
    return data.dims[:axis] + data.dims[axis + 1 :]


def _check_shared_fields(op: SoftmaxLossForward | SoftmaxLossBackward, data: MemoryDesc) -> None:
    op._set("axis", class_axis(op.axis, data.ndims))
    labels = tensor("labels", op.labels, (*INDEX_TYPES, *FLOATS))
    soft = labels.data_type.is_float
    if labels.dims != (dims := data.dims if soft else _row_dims(data, op.axis)):
        raise InvalidArguments(
            f"labels: expected dims {dims} for "
            f"{'probabilities (float labels)' if soft else 'class indices'}, got {labels.dims}"
        )
    if op.weight is not None:
        tensor("weight", op.weight, FLOATS, (data.dims[op.axis],))
    diff_src = output("diff_src", op.diff_src, FLOATS, data.dims, data.data_type)
    op._set("diff_src", writable("diff_src", diff_src))
    op._set("reduction", checks.choice("reduction", op.reduction, REDUCTIONS))
    op._set("loss_weight", checks.finite("loss_weight", op.loss_weight))
    op._set("ignore_index", checks.integer("ignore_index", op.ignore_index))
    if not -(2**63) <= op.ignore_index < 2**63:
        raise InvalidArguments(f"ignore_index: expected a 64-bit integer, got {op.ignore_index}")
    op._set("label_smoothing", checks.real("label_smoothing", op.label_smoothing))
    if not 0 <= op.label_smoothing <= 1:
        raise InvalidArguments(f"label_smoothing: expected 0 to 1, got {op.label_smoothing}")
