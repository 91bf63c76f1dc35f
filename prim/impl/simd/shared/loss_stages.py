"""The one-thread stages of a loss: checking the labels before it, and adding the rows up after."""

from typing import NamedTuple

from prim.codegen.compiler.frame import Frame
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.planning.geometry import ROW_STRIDE, SLOT, STEP
from prim.codegen.planning.records import plane_offsets, record
from prim.codegen.vector.control import Var, loop, when
from prim.codegen.vector.emitter import F64, I32
from prim.codegen.vector.lanes import any_lane, sum_lanes
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, as_value, where
from prim.desc.data_type import DataType

FACTOR, ROW_FACTOR, TOTAL_WEIGHT = range(3)
_F64 = VectorType(DataType.f64, 0)


def _scratch(frame: Frame, name: str, data_type: DataType, vector: VectorType) -> Pointer:
    scratchpad = frame.array(frame.integer("scratch"), DataType.u8, vector)
    return (scratchpad + frame.integer(name)).cast(data_type)


def summary(frame: Frame) -> Pointer:
    """What `prepare` found: the reduction's factor with and without class weights; their sum."""
    return _scratch(frame, "summary", DataType.f64, _F64)


class LabelOptions(NamedTuple):
    label_type: DataType
    is_strided: bool
    weight_type: DataType | None


@Kernel
def prepare(frame: Frame, options: LabelOptions) -> None:
    """Copy the labels as s32, with -1 for an ignored one. Fails if any is out of range."""
    vector = frame.vector().of(DataType.s64)
    classes = frame.integer("classes")
    target = record(frame, 0)
    source = record(frame, 1)
    labels = frame.array(source[SLOT], options.label_type, vector)
    indices = frame.array(target[SLOT], DataType.s32, vector)
    ignore_index = frame.integer("ignore_index")
    counts = Var(vector.full(0))
    for plane in loop(0, frame.integer("planes")):
        source_offset, target_offset = plane_offsets(frame, plane, [source, target])
        for row in loop(0, frame.integer("rows")):
            given = labels + (source_offset + row * source[ROW_STRIDE])
            if options.is_strided:
                given = given.every(source[STEP])
            copied = indices + (target_offset + row * target[ROW_STRIDE])
            for index, count in sweep(vector, frame.integer("length")):
                label = given.load(index, count, ignore_index)
                counted = label != ignore_index
                with when(any_lane(counted & ((label < 0) | (label >= classes))), likely=False):
                    frame.stop(failed=True)
                counts.value += counted.to(vector.element)
                copied.store(index, where(counted, label, -1).to(I32), count)
    divisor = sum_lanes(counts.value).lane(0).to(F64)
    summary(frame)[ROW_FACTOR] = _factor_for(frame, divisor)
    total_weight = classes.to(F64)
    if options.weight_type:
        copies = _scratch(frame, "indices", DataType.s32, _F64.of(DataType.s64))
        divisor, total_weight = _sum_weights(frame, options.weight_type, copies)
    summary(frame)[FACTOR] = _factor_for(frame, divisor)
    summary(frame)[TOTAL_WEIGHT] = total_weight


def _factor_for(frame: Frame, divisor: Value) -> Value:
    mean = where(divisor == 0.0, 0.0, 1.0 / divisor)
    return where(frame.integer("is_mean") != 0, mean, 1.0)


def reduction_factor(frame: Frame, has_summary: bool, which: int = FACTOR) -> Value:
    """What each row's loss is multiplied by. Without labels to count, every row counts."""
    if has_summary:
        return summary(frame)[which]
    return _factor_for(frame, frame.integer("count").to(F64))


def _sum_weights(frame: Frame, weight_type: DataType, indices: Pointer) -> tuple[Value, Value]:
    """Over the counted labels, and over the classes if smoothing needs that."""
    weights = frame.array(frame.integer("weight"), weight_type, _F64)
    weights = weights.every(frame.integer("weight_stride"))
    by_label = Var(0.0)
    by_class = Var(0.0)
    for row in loop(0, frame.integer("count")):
        with when(indices[row] >= 0):
            by_label.value += weights[indices[row]]
    for index in loop(0, frame.integer("smoothed_classes")):
        by_class.value += weights[index]
    return by_label.value, by_class.value


@Kernel
def total(frame: Frame, real: DataType, has_summary: bool, has_penalties: bool) -> None:
    """The loss, from the rows' halved losses and any penalties, which no class weight divides."""
    factor = reduction_factor(frame, has_summary)
    loss = _scaled_sum(frame, "losses", real, factor) * 2.0
    if has_penalties:
        row_factor = reduction_factor(frame, has_summary, ROW_FACTOR)
        loss += _scaled_sum(frame, "penalties", real, row_factor)
    frame.array(frame.integer("loss"), real, _F64)[0] = loss


def _scaled_sum(frame: Frame, name: str, real: DataType, factor: Value) -> Value:
    """Added in f64, in one order."""
    vector = frame.vector(real).of(DataType.f64)
    terms = _scratch(frame, name, real, vector)
    partial = Var(vector.full(0.0))
    for index, count in sweep(vector, frame.integer("count")):
        partial.value += terms.load(index, count) * factor
    return where(factor == 0.0, as_value(0.0), sum_lanes(partial.value).lane(0))
