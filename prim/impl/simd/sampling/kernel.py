"""filter_logits and sample."""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from prim.codegen.compiler.frame import Frame, number
from prim.codegen.compiler.kernel import Kernel
from prim.codegen.planning.records import move_to_plane, scratch_slot, tensors_of
from prim.codegen.planning.tensors import TensorSpec
from prim.codegen.vector.control import Var, loop, spans, when
from prim.codegen.vector.emitter import F64
from prim.codegen.vector.maths import log
from prim.codegen.vector.pointer import Pointer, VectorType
from prim.codegen.vector.sweep import sweep
from prim.codegen.vector.value import Value, maximum, minimum, where
from prim.desc.data_type import DataType
from prim.impl.simd.sampling.row import HeldRow, find_target
from prim.impl.simd.sampling.selection import Selection

_SCALAR = VectorType(DataType.f64, 0)


class Layout(NamedTuple):
    real: DataType
    tensors: tuple[TensorSpec, ...]


class _Rows:
    """A cursor over this thread's rows, which iterating advances."""

    def __init__(self, frame: Frame, layout: Layout) -> None:
        self.frame = frame
        self.vector = frame.vector(layout.real)
        self.length = frame.integer("length")
        self._tensors = tensors_of(frame, self.vector, layout.tensors)

    def __iter__(self) -> Iterator[None]:
        frame = self.frame
        for plane, first, last in spans(frame.first, frame.last, frame.integer("rows")):
            move_to_plane(frame, plane, self._tensors.values())
            for self._number in loop(first, last):
                yield None

    def __getitem__(self, name: str) -> Pointer:
        """A tensor's part of the present row."""
        return self._tensors[name].along(self._number)

    def scalar(self, name: str) -> Value:
        return self[name].cast(self._tensors[name].data_type, _SCALAR)[0]

    def option(self, name: str) -> Value:
        value = Var(number(self.frame, name))
        with when(self.frame.integer(f"{name}_is_tensor") != 0):
            value.value = self.scalar(name)
        return value.value

    def scratch(self, region: str, vector: VectorType) -> Pointer:
        return scratch_slot(self.frame, self.frame.worker, region, 0, vector.data_type, vector)

    def held(self, temperature: Value) -> HeldRow:
        mask = self["mask"] if "mask" in self._tensors else None
        buffer = self.scratch("logits", self.vector)
        return HeldRow(buffer, self["src"], mask, self.length, temperature)

    def threshold(self, row: HeldRow) -> Value:
        """The lowest held value that the three filters keep."""
        selection = Selection(
            row, self.scratch("candidates", self.vector), self.scratch("histogram", _SCALAR)
        )
        floor = Var(row.row_max.like(float(np.finfo(self.vector.data_type.numpy).min)))
        top_k = self.option("top_k")
        with when((top_k > 0.0) & (top_k < self.length.to(F64))):
            floor.value = selection.threshold(floor.value, lambda z: z.like(1.0), lambda _: top_k)
        top_p = self.option("top_p")
        with when(top_p < 1.0):
            floor.value = selection.threshold(floor.value, row.weight, lambda total: total * top_p)
        return maximum(row.below_max(-log(self.option("min_p"))), floor.value)


@Kernel
def filter_logits(frame: Frame, layout: Layout) -> None:
    rows = _Rows(frame, layout)
    for _ in rows:
        temperature = rows.option("temperature")
        row = rows.held(temperature)
        threshold = Var(row.row_max.like(math.nan))  # no value is >= NaN, so none is kept
        with when(~row.is_invalid):
            threshold.value = rows.threshold(row)
        dropped = where(row.is_invalid, row.row_max.like(math.nan), -math.inf)
        for position, count in sweep(rows.vector, rows.length):
            held = row.run.values.load(position)
            z = held * row.scale if row.adds_mask else held / temperature
            rows["dst"].store(position, where(held >= threshold.value, z, dropped), count)


@Kernel
def sample(frame: Frame, layout: Layout) -> None:
    rows = _Rows(frame, layout)
    for _ in rows:
        temperature = rows.option("temperature")
        is_greedy = temperature == 0.0
        row = rows.held(where(is_greedy, 1.0, temperature))
        with when(row.is_invalid, likely=False):
            frame.stop(failed=True)
        threshold = Var(row.row_max)
        with when(~is_greedy):
            threshold.value = rows.threshold(row)
        uniform = where(is_greedy, 0.0, rows.scalar("uniforms"))
        draw = _draw(row, threshold.value, uniform, rows.scratch("block_sums", _SCALAR))
        rows["tokens"][0] = draw.token
        with when(frame.integer("wants_log_probs") != 0):
            distance = row.run.values[draw.token].to(F64) - row.row_max.to(F64)
            rows["log_probs"][0] = where(is_greedy, 0.0, distance * row.scale - log(draw.total))


class _Draw(NamedTuple):
    token: Value
    total: Value
    """The sum of the kept weights."""


def _draw(row: HeldRow, threshold: Value, uniform: Value, block_sums: Pointer) -> _Draw:
    """Finds the block in which the running sum passes its target, and then the entry."""

    def kept_weights(z: Value) -> Value:
        return where(z >= threshold, row.weight(z), 0.0)

    blocks = (row.run.size + row.block_size - 1) // row.block_size
    total = Var(0.0)
    for block in loop(0, blocks):
        (amount,) = row.block_sums(
            block * row.block_size, threshold, lambda z: [kept_weights(z)], 1
        )
        block_sums[block] = amount
        total.value += amount
    found = find_target(block_sums, blocks, uniform * total.value, operator.le)

    start = found.place * row.block_size
    size = minimum(row.run.size - start, row.block_size)
    weights = Pointer.stack(row.vector, row.block_size)
    for offset in loop(0, size, row.vector.lanes):
        weights.store(offset, kept_weights(row.run.values.load(start + offset)))
    within = find_target(weights.cast(row.vector.data_type, _SCALAR), size, found.rest, operator.le)
    return _Draw(start + within.place, total.value)
