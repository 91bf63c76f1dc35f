"""The kernels. Most segments are too short to fill a vector, so the lanes lie across the heads.

Only the exponentials, which cost the most, run on whole vectors, over many segments at once.
"""

import math
from collections.abc import Iterator

from prim.kernel import (
    Frame,
    Kernel,
    Value,
    Var,
    VectorType,
    exp_nonpositive,
    loop,
    maximum,
    minimum,
    sweep,
)

SEGMENTS_PER_TASK = 64


class Task:
    """Some neighbouring segments. Its indices count elements, of which an edge has `heads`."""

    def __init__(self, frame: Frame, number: Value, position: int, offsets_type: str) -> None:
        self._offsets = frame.array(position, offsets_type, VectorType("s64", 0))
        self._first = number * SEGMENTS_PER_TASK
        self._last = minimum(self._first + SEGMENTS_PER_TASK, frame.integer("segments"))
        self.heads = frame.integer("heads")
        self.start = self._offsets[self._first] * self.heads
        self.stop = self._offsets[self._last] * self.heads

    def columns(self, lanes: int) -> Iterator[tuple[Value, Value, Value]]:
        """For each segment and each `lanes` of its heads, the bounds of a loop over its edges."""
        for segment in loop(self._first, self._last):
            start = self._offsets[segment] * self.heads
            stop = self._offsets[segment + 1] * self.heads
            for head in loop(0, self.heads, lanes):
                yield start + head, stop, self.heads


@Kernel
def forward(frame: Frame, data_type: str, offsets_type: str, lanes: int) -> None:
    """`lanes` divides the heads, so no load is partial."""
    heads = VectorType(data_type, lanes)
    sums = VectorType("f64", lanes)  # a node may have a million edges
    whole = frame.vector(data_type)
    src = frame.array(0, data_type, heads)
    dst = frame.array(2, data_type, heads)
    dst_to_sum = frame.array(2, data_type, sums)
    for number in frame.tasks():
        task = Task(frame, number, 1, offsets_type)
        for column in task.columns(lanes):
            largest = Var(heads.full(-math.inf))
            for index in loop(*column):
                largest.value = maximum(src.load(index), largest.value)
            for index in loop(*column):
                dst.store(index, src.load(index) - largest.value)

        distances = frame.array(2, data_type, whole) + task.start
        for index, count in sweep(whole, task.stop - task.start):
            distances.store(index, exp_nonpositive(distances.load(index, count)), count)

        for column in task.columns(lanes):
            total = Var(sums.full(0.0))
            for index in loop(*column):
                total.value += dst_to_sum.load(index)
            scale = 1.0 / total.value
            for index in loop(*column):
                dst_to_sum.store(index, dst_to_sum.load(index) * scale)


@Kernel
def backward(frame: Frame, data_type: str, offsets_type: str, lanes: int) -> None:
    vector = VectorType("f64", lanes)
    dst = frame.array(0, data_type, vector)
    diff_dst = frame.array(1, data_type, vector)
    diff_src = frame.array(3, data_type, vector)
    for number in frame.tasks():
        for column in Task(frame, number, 2, offsets_type).columns(lanes):
            mean = Var(vector.full(0.0))
            for index in loop(*column):
                mean.value += dst.load(index) * diff_dst.load(index)
            for index in loop(*column):
                diff_src.store(index, dst.load(index) * (diff_dst.load(index) - mean.value))
