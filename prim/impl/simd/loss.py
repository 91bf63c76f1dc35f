"""Plans for the softmax loss: check the labels, walk the rows, add their losses up."""

import math
from collections.abc import Sequence
from typing import Any

from prim.desc.data_type import FLOATS, DataType, arithmetic_type
from prim.desc.loss import INDEX_TYPES, SoftmaxLossBackward, SoftmaxLossForward
from prim.desc.strides import dense_strides
from prim.impl.simd.base import LAYOUTS, Simd, Stage, require_s32
from prim.impl.simd.geometry import Operand, boxes, describe, operand, require_plain
from prim.impl.simd.row_plan import RowProblem, plan_rows

_SUPPORTS = LAYOUTS | {
    *FLOATS,
    *INDEX_TYPES,
    *("dst", "weight", "reduction", "ignore_index", "label_smoothing", "loss_weight"),
}


class _SimdLoss(Simd):
    def start_plan(self, data_name: str) -> list[Stage]:
        """Set up the operands and values that both directions need; check class indices."""
        op = self.pd.op_desc
        data = self.pd.arg_md(data_name)
        self.dims = data.dims
        self.real = arithmetic_type(data.data_type)
        self.count = math.prod(self.pd.row_dims)
        classes = data.dims[op.axis]
        self.operands = [self.full(data_name)]
        self.values: dict[str, Any] = {
            "scratch": self.scratch_slot,
            "count": self.count,
            "kept_share": 1 - op.label_smoothing,
            "class_share": op.label_smoothing / classes,
            "loss_weight": op.loss_weight,
            "factor": 1 / self.count if op.reduction == "mean" else 1.0,
        }
        if op.weight:
            strides = [0] * len(self.dims)
            (strides[op.axis],) = require_plain("weight", op.weight).strides
            self.operands.append(
                Operand("weight", op.weight.data_type, self.slots["weight"], strides)
            )
        if not self.pd.has_class_indices:
            self.operands.append(self.full("labels"))
            return []
        require_s32("the number of classes", classes)
        self.values["summary"] = self.reserve(16)
        self.operands.append(self.scratch_rows("indices", DataType.s32))
        return [self._plan_labels(classes)]

    def _plan_labels(self, classes: int) -> Stage:
        op = self.pd.op_desc
        row_dims = self.pd.row_dims
        labels = operand(
            "labels", require_plain("labels", op.labels), self.slots["labels"], row_dims
        )
        copies = self.operands[-1]._replace(strides=dense_strides(row_dims, range(len(row_dims))))
        (box,) = boxes(row_dims, [copies, labels])
        axis, rows, *outer = box.at_least_two_loops()
        values, planes = describe([copies, labels], box.offsets, outer, rows, axis)
        values |= self.values | {
            "planes": planes,
            "classes": classes,
            "smoothed_classes": classes if op.label_smoothing else 0,
            "ignore_index": op.ignore_index,
            "is_mean": op.reduction == "mean",
        }
        if op.weight:
            values |= {"weight": self.slots["weight"], "weight_stride": op.weight.strides[0]}
        options = op.labels.data_type, axis[1][1] != 1, op.weight and op.weight.data_type
        return Stage("labels.prepare", options, values)

    def full(self, name: str, role: str = "in", alias: str = "") -> Operand:
        return operand(alias or name, self.pd.arg_md(name), self.slots[name], self.dims, role)

    def per_row(self, name: str, argument: str, offset: int = 0) -> Operand:
        """A tensor whose leading dims are the rows', or a scalar for all of them."""
        md = require_plain(argument, self.pd.arg_md(argument))
        strides = md.strides[: len(self.dims) - 1] or [0] * (len(self.dims) - 1)
        return Operand(
            name, md.data_type, self.slots[argument], self._spread(strides), "row", offset
        )

    def scratch_rows(self, name: str, data_type: DataType) -> Operand:
        self.values[name] = self.reserve(self.count * data_type.itemsize)
        strides = self._spread(dense_strides(self.pd.row_dims, range(len(self.dims) - 1)))
        offset = self.values[name] // data_type.itemsize
        return Operand(name, data_type, self.scratch_slot, strides, "row", offset)

    def workspace(self) -> list[Operand]:
        return [self.per_row("row_max", "workspace"), self.per_row("log_total", "workspace", 1)]

    def _spread(self, row_strides: Sequence[int]) -> list[int]:
        return [*row_strides[: self.pd.axis], 0, *row_strides[self.pd.axis :]]

    def plan_main(self, kernel: str, **fields: Any) -> list[Stage]:
        options = (self.pd.op_desc.label_smoothing > 0 and self.pd.has_class_indices,)
        problem = RowProblem(
            kernel, options, self.values, self.operands, self.real, width=2, **fields
        )
        return plan_rows(self, problem, self.dims, self.pd.axis)


class SimdLossForward(_SimdLoss):
    op = SoftmaxLossForward
    supports = _SUPPORTS | {"diff_src", "prop_kind"}

    def plan(self) -> list[Stage]:
        stages = self.start_plan("src")
        reduces = self.pd.op_desc.reduction != "none"
        outputs = [
            self.full(name, "out", alias)
            for name, alias in (("dst", "probabilities"), ("diff_src", ""))
            if name in self.slots
        ]
        losses = (
            self.scratch_rows("losses", self.real) if reduces else self.per_row("losses", "loss")
        )
        self.operands += [*outputs, losses, *(self.workspace() if self.pd.workspace_md else ())]
        keep_in = ""
        # Probabilities as labels may be the output itself, and are read in the last pass.
        if outputs and outputs[-1].data_type is self.real and self.pd.has_class_indices:
            keep_in = outputs[-1].name
        stages += self.plan_main("loss.forward", keeps=bool(outputs), keep_in=keep_in)
        if reduces:
            values = self.values | {"loss": self.slots["loss"]}
            stages.append(Stage("labels.total", (self.real, self.pd.has_class_indices), values))
        return stages


class SimdLossBackward(_SimdLoss):
    op = SoftmaxLossBackward
    supports = _SUPPORTS | {"src", "diff_loss"}

    def plan(self) -> list[Stage]:
        op = self.pd.op_desc
        stages = self.start_plan("src" if op.src else "dst")
        self.operands.append(self.full("diff_src", "out"))
        if op.src:
            self.operands += self.workspace()
        if op.diff_loss:
            self.operands.append(self.per_row("diff_loss", "diff_loss"))
        return stages + self.plan_main("loss.backward", cost=1.0 if op.src else 0.3)
