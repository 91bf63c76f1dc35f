"""Softmax cross-entropy loss, forward and backward."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from prim.desc.axis_desc import AxisPrimitiveDesc, checked_prop_kind
from prim.desc.data_type import FLOATS, arithmetic_type
from prim.desc.draws import Draws, Unavailable
from prim.desc.errors import InvalidArguments
from prim.desc.labels import (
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
from prim.desc.memory_desc import MemoryDesc
from prim.desc.op_desc import OpDesc, fields_by_name, restore_with_defaults
from prim.desc.primitive_desc import Declared, PrimitiveDesc
from prim.desc.samples import (
    Generator,
    Problem,
    Request,
    Samples,
    Tolerance,
    random_log_probabilities,
)
from prim.desc.softmax import checked_temperature
from prim.desc.strides import Dims, without_axis
from prim.desc.tensors import output, tensor, writable

Loss = TypeVar("Loss", bound="SoftmaxLossForward | SoftmaxLossBackward")
_SAME_IN_BOTH_PASSES = (
    *("axis", "reduction", "ignore_index", "label_smoothing"),
    *("softcap", "temperature", "z_loss"),
)


class LossPrimitiveDesc(AxisPrimitiveDesc[Loss]):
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
        dst = output("dst", self.dst, FLOATS, src.dims, src.data_type)
        self._set("dst", writable("dst", dst))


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
    diff_src = output("diff_src", op.diff_src, FLOATS, data.dims, data.data_type)
    op._set("diff_src", writable("diff_src", diff_src))


def _check_label_dims(labels: MemoryDesc, dims: Dims, meaning: str) -> None:
    if labels.dims != dims:
        raise InvalidArguments(f"labels: expected dims {dims} for {meaning}, got {labels.dims}")


def soft_capped(x: np.ndarray, softcap: float | None) -> np.ndarray:
    """softcap * tanh(x / softcap), except that -inf stays."""
    if softcap is None:
        return x
    return np.where(x == -np.inf, x, softcap * np.tanh(x / softcap))


class _LossSamples(Samples):
    def shared_fields(self, draws: Draws, has_logits: bool = True) -> dict[str, Any]:
        fields = draws.options(
            reduction=["sum", "none"],
            label_smoothing=[0.1, 1.0],
            loss_weight=[0.5],
            temperature=[0.7, 2.0],
        )
        if has_logits:
            fields |= draws.options(softcap=[2.0, 10.0], z_loss=[0.01])
        has_indices = any(each in draws.supports for each in INDEX_TYPES)
        if has_indices and draws.pick("indices", (True, True, False)):
            fields["labels"] = draws.tensor("labels", INDEX_TYPES, draws.row_dims)
            fields |= draws.options(ignore_index=[1])
        else:
            fields["labels"] = draws.tensor("labels", FLOATS)
        if draws.uses("weight"):
            fields["weight"] = draws.tensor("weight", FLOATS, (draws.dims[draws.axis],))
        return fields | {"axis": draws.axis}

    def labels_for(self, request: Request) -> MemoryDesc:
        return MemoryDesc(without_axis(request.src.dims, request.axis), "s64")

    def input_values(
        self, pd: Any, name: str, rng: Generator, earlier: Mapping[str, np.ndarray]
    ) -> np.ndarray | None:
        if name == "labels" and pd.has_class_indices:
            return _random_indices(pd, rng)
        if name in ("labels", "dst"):
            return np.exp(random_log_probabilities(rng, pd.arg_md(name).dims, pd.axis))
        if name == "workspace":
            return _workspace_of(pd.op_desc, earlier["src"])
        return super().input_values(pd, name, rng, earlier)

    def tolerance(self, pd: Any, name: str) -> Tolerance:
        if name == "dst":
            return Tolerance(cancelling=0)
        if name == "diff_src" and pd.op_desc.reduction == "mean":
            return Tolerance(cancelling=4 / max(math.prod(pd.row_dims), 1))
        return Tolerance()


def _workspace_of(op: SoftmaxLossBackward, src: np.ndarray) -> np.ndarray:
    logits = soft_capped(np.moveaxis(src.astype(np.float64), op.axis, -1), op.softcap)
    top = logits.max(-1, keepdims=True, initial=-np.inf)
    total = np.exp((logits - top) / op.temperature).sum(-1, keepdims=True)
    return np.concatenate([top, np.log(total)], -1)


def _random_indices(pd: Any, rng: Generator) -> np.ndarray:
    """A fifth of them are ignored, if their type can say so."""
    op = pd.op_desc
    limits = np.iinfo(op.labels.data_type.numpy)
    labels = rng.integers(0, max(min(pd.axis_size, limits.max), 1), op.labels.dims)
    if not limits.min <= op.ignore_index <= limits.max:
        return labels
    ignored_share = 0.2 if pd.axis_size else 1
    return np.where(rng.random(op.labels.dims) < ignored_share, op.ignore_index, labels)


class _ForwardSamples(_LossSamples, op=SoftmaxLossForward):
    commands = ("loss",)

    def draw(self, op: Any, draws: Draws) -> Problem:
        fields = self.shared_fields(draws) | draws.options(prop_kind=["forward_inference"])
        for name in filter(draws.uses, ("dst", "diff_src")):
            fields[name] = draws.output(name, FLOATS)
        return Problem(SoftmaxLossForward(draws.tensor("src", FLOATS), **fields), draws.attr())

    def from_command(self, request: Request) -> SoftmaxLossForward:
        labels = self.labels_for(request)
        return SoftmaxLossForward(request.src, labels, diff_src=request.dst(), axis=request.axis)

    def unspecified(self, name: str, expected: np.ndarray) -> np.ndarray | bool:
        if name != "workspace":
            return False
        # Nothing reads an ignored row's entries, or the maximum of a row that is NaN.
        is_ignored = ~expected.any(-1)
        return np.stack([is_ignored | np.isnan(expected[..., 1]), is_ignored], -1)


class _BackwardSamples(_LossSamples, op=SoftmaxLossBackward):
    commands = ("loss_backward",)

    def draw(self, op: Any, draws: Draws) -> Problem:
        sources = [name for name in ("dst", "src") if name in draws.supports]
        if not sources:
            raise Unavailable("the backward loss needs 'dst' or 'src' in supports")
        source = draws.pick("source", sources)
        fields = self.shared_fields(draws, has_logits=source == "src")
        fields[source] = draws.tensor(source, FLOATS)
        fields["diff_src"] = draws.output("diff_src", FLOATS)
        if draws.uses("diff_loss"):
            dims = draws.row_dims if fields.get("reduction") == "none" else ()
            fields["diff_loss"] = draws.tensor("diff_loss", FLOATS, dims)
        return Problem(SoftmaxLossBackward(**fields), draws.attr())

    def from_command(self, request: Request) -> SoftmaxLossBackward:
        return SoftmaxLossBackward(
            self.labels_for(request), dst=request.src, diff_src=request.dst(), axis=request.axis
        )
