"""The kernels. Each body serves every tier and data type; a task is one row."""

import math

from prim.kernel import Frame, Kernel, Var, exp, max_lanes, maximum, sqrt, sum_lanes, sweep, where


@Kernel
def online_softmax(frame: Frame, src_type: str, dst_type: str) -> None:
    vector = frame.vector()
    length = frame.integer("length")
    sharpness = frame.real("sharpness")
    for row in frame.tasks():
        src = frame.array(0, src_type, vector) + row * length
        dst = frame.array(1, dst_type, vector) + row * length
        tops = Var(vector.full(-math.inf))
        totals = Var(vector.full(0.0))
        for index, count in sweep(vector, length):
            x = src.load(index, count, fill=-math.inf)
            new = maximum(x, tops.value)
            shift = where(new == -math.inf, 0.0, new)  # a lane that has seen only -inf so far
            decayed = totals.value * exp((tops.value - shift) * sharpness)
            tops.value = new
            totals.value = decayed + exp((x - shift) * sharpness)
        top = max_lanes(tops.value)
        scale = 1.0 / sum_lanes(totals.value * exp((tops.value - top) * sharpness))
        for index, count in sweep(vector, length):
            dst.store(index, exp((src.load(index, count) - top) * sharpness) * scale, count)


@Kernel
def rms_norm(frame: Frame, src_type: str, weight_type: str, dst_type: str) -> None:
    vector = frame.vector()
    length = frame.integer("length")
    weight = frame.array(1, weight_type, vector)
    for row in frame.tasks():
        src = frame.array(0, src_type, vector) + row * length
        dst = frame.array(2, dst_type, vector) + row * length
        squares = Var(vector.full(0.0))
        for index, count in sweep(vector, length):
            x = src.load(index, count)
            squares.value += x * x
        scale = 1.0 / sqrt(sum_lanes(squares.value) / length + frame.real("epsilon"))
        for index, count in sweep(vector, length):
            dst.store(index, src.load(index, count) * scale * weight.load(index, count), count)
