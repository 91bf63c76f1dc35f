"""Problems for the softmax loss."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.random import Generator

from prim.desc.data_type import FLOATS
from prim.desc.layout.memory_desc import MemoryDesc
from prim.desc.layout.strides import without_axis
from prim.desc.ops.labels import INDEX_TYPES
from prim.desc.ops.loss import SoftmaxLossBackward, SoftmaxLossForward, soft_capped
from prim.desc.primitive_desc import Problem
from prim.testing.problems.base import (
    AXIS,
    REDUCTION,
    TEMPERATURE,
    Option,
    Problems,
    Request,
    Tolerance,
    random_log_probabilities,
)
from prim.testing.problems.draws import Draws, Unavailable


class _LossProblems(Problems):
    command_options = (
        AXIS,
        TEMPERATURE,
        REDUCTION,
        Option("ignore_index", int, "the label of the rows to leave out"),
        Option("label_smoothing", float, "from 0 to 1"),
        Option("loss_weight", float, "what the gradient is multiplied by"),
        Option("softcap", float, "the bound on the logits"),
        Option("z_loss", float, "the factor of the squared logsumexp"),
    )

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
    row_max = logits.max(-1, keepdims=True, initial=-np.inf)
    total = np.exp((logits - row_max) / op.temperature).sum(-1, keepdims=True)
    return np.concatenate([row_max, np.log(total)], -1)


def _random_indices(pd: Any, rng: Generator) -> np.ndarray:
    """A fifth of them are ignored, if their type can say so."""
    op = pd.op_desc
    limits = np.iinfo(op.labels.data_type.numpy)
    labels = rng.integers(0, max(min(pd.axis_size, limits.max), 1), op.labels.dims)
    if not limits.min <= op.ignore_index <= limits.max:
        return labels
    ignored_share = 0.2 if pd.axis_size else 1
    return np.where(rng.random(op.labels.dims) < ignored_share, op.ignore_index, labels)


class SoftmaxLossForwardProblems(_LossProblems):
    op = SoftmaxLossForward
    commands = ("cross_entropy", "cross_entropy_with_grad", "loss")

    def draw(self, op: Any, draws: Draws) -> Problem:
        fields = self.shared_fields(draws) | draws.options(prop_kind=["forward_inference"])
        for name in filter(draws.uses, ("dst", "diff_src")):
            fields[name] = draws.output(name, FLOATS)
        return Problem(SoftmaxLossForward(draws.tensor("src", FLOATS), **fields), draws.attr())

    def from_command(self, request: Request) -> SoftmaxLossForward:
        options = dict(request.options)
        if request.command == "cross_entropy":
            request.refuse_dst()
        else:
            options["diff_src"] = request.dst()
        labels = self.labels_for(request)
        return SoftmaxLossForward(request.src, labels, axis=request.axis, **options)

    def unspecified(self, name: str, expected: np.ndarray) -> np.ndarray | bool:
        if name != "workspace":
            return False
        # Nothing reads an ignored row's entries, or the maximum of a row that is NaN.
        is_ignored = ~expected.any(-1)
        return np.stack([is_ignored | np.isnan(expected[..., 1]), is_ignored], -1)


class SoftmaxLossBackwardProblems(_LossProblems):
    op = SoftmaxLossBackward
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
        needs_logits = "softcap" in request.options or "z_loss" in request.options
        fields = {"src" if needs_logits else "dst": request.src, **request.options}
        labels = self.labels_for(request)
        return SoftmaxLossBackward(labels, diff_src=request.dst(), axis=request.axis, **fields)
