"""The smoothed and weighted targets of a group of rows."""

from typing import NamedTuple

from prim.codegen.rows.base import Rows, Step
from prim.codegen.vector.value import Value, muladd
from prim.desc.data_type import DataType
from prim.impl.simd.shared.loss_stages import ROW_FACTOR, TOTAL_WEIGHT, reduction_factor, summary


class TargetOptions(NamedTuple):
    has_indices: bool
    """Whether the labels are class indices rather than probabilities."""
    smoothed: bool
    weighted: bool

    @property
    def is_spread(self) -> bool:
        """Whether every class has a target, and not only the label's."""
        return self.smoothed or not self.has_indices

    @property
    def picks(self) -> int:
        """Those of the label's logit and weight."""
        if not self.has_indices:
            return 0
        return 2 if self.weighted else 1


class Label(NamedTuple):
    """Per-row values that come with a class index."""

    indices: Value
    is_counted: Value
    data: Value
    """The logit, or the probability, at the label."""
    own: Value
    """What the label's target has beyond the spread."""
    spread_here: Value
    spread_total: Value

    @property
    def mass(self) -> Value:
        """The sum of the row's targets."""
        return self.own + self.spread_total


class Targets:
    """They are `spread` over all the classes, with more at the `label` if there is one."""

    def __init__(self, rows: Rows, options: TargetOptions, data: str) -> None:
        self.options = options
        self._kept_share = rows.frame.real("kept_share")
        self._class_share = rows.frame.real("label_smoothing") / rows.length
        self.label = self._label(rows, data) if options.has_indices else None
        self.factor = reduction_factor(rows.frame, options.has_indices)
        """What the reduction multiplies each row's cross entropy by."""
        self.row_factor = reduction_factor(rows.frame, options.has_indices, ROW_FACTOR)
        """The same for a term that has no class weight."""

    def _label(self, rows: Rows, data: str) -> Label:
        index = rows.load("indices", DataType.s32)
        weight = rows.pick("weight", index) if self.options.weighted else rows.full(1.0)
        return Label(
            index,
            is_counted=index >= 0,
            data=rows.pick(data, index),
            own=weight * self._kept_share,
            spread_here=weight * self._class_share,
            spread_total=rows.full(summary(rows.frame)[TOTAL_WEIGHT] * self._class_share),
        )

    def spread(self, at: Step) -> Value:
        share = at.full(self._class_share)
        if self.label is None:
            share = muladd(at.load("labels"), self._kept_share, share)
        return share * at.load("weight") if self.options.weighted else share
