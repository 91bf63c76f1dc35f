"""What the two ways of walking rows share."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prim.desc.data_type import DataType
from prim.impl.jit.frame import Frame
from prim.impl.simd import geometry
from prim.impl.simd.row_plan import RowLayout
from prim.impl.simd.rows.records import plane_offsets, record
from prim.impl.simd.rows.staging import copy_rows
from prim.impl.vector.control import Var, loop, spans
from prim.impl.vector.convert import Narrowing, narrow, widen
from prim.impl.vector.emitter import F64, I32, builder
from prim.impl.vector.lanes import Combine, concatenate, constants, cut
from prim.impl.vector.pointer import Pointer, VectorType
from prim.impl.vector.value import Operand, Value, maximum, minimum


class Tensor:
    """An operand, with its run-time strides. `start` is its first row in the present plane."""

    def __init__(
        self, frame: Frame, number: int, vector: VectorType, spec: tuple[str, DataType, str, str]
    ) -> None:
        self.name, self.data_type, self.role, self.access = spec
        self.record = record(frame, number)
        self.data = frame.array(self.record[geometry.SLOT], self.data_type, vector)
        self.row_stride = self.record[geometry.ROW_STRIDE]
        self.step = self.record[geometry.STEP]
        self.offset = self.record[geometry.OFFSET]

    def row(self, index: Operand) -> Pointer:
        """The first element of a row of the present plane."""
        return self.data + (self.offset + index * self.row_stride)


class Reduction(NamedTuple):
    combine: Combine
    identity: float


MAX = Reduction(maximum, -math.inf)
SUM = Reduction(operator.add, 0.0)


class Patch(NamedTuple):
    """In an output, each row's element at its s32 index is to be this value. -1 is no index."""

    name: str
    indices: Value
    values: Value


class Total:
    """Merges the partial results of a row's blocks; sums move to f64, so error does not grow."""

    def __init__(self, reduction: Reduction, shape: Value) -> None:
        self._reduction = reduction
        self._shape = shape
        self._widens = reduction is SUM and shape.element != F64
        self._total = Var(self._widened(shape.like(reduction.identity)))

    def _widened(self, x: Value) -> Value:
        if not self._widens:
            return x
        return Value.join(half for part in x.split() for half in cut(part, x.lanes // 2)).to(F64)

    def add(self, partial: Value) -> None:
        self._total.value = self._reduction.combine(self._widened(partial), self._total.value)

    def result(self) -> Value:
        if not self._widens:
            return self._total.value
        halves = self._total.value.to(self._shape.element).split()
        return Value.join(concatenate(halves[i : i + 2]) for i in range(0, len(halves), 2))


class Step:
    """Some vectors' worth of elements in one pass. Its stores happen after all its loads."""

    def __init__(self, rows: "Rows", parts: int) -> None:
        self._rows = rows
        self.parts = parts
        self.pending: list[tuple[Callable[[Value], None], Value]] = []

    def load(self, name: str) -> Value:
        """The tensor's elements here, in the arithmetic type."""
        data_type = self._rows.tensors[name].data_type
        return widen(self.read(name), data_type, self._rows.vector.element)

    def is_true(self, name: str) -> Value:
        return self.read(name).to(I32, signed=False) != 0

    def store(self, name: str, x: Value, narrowing: Narrowing = Narrowing.MAY_FLUSH) -> None:
        data_type = self._rows.tensors[name].data_type
        self.pending.append((lambda v: self.write(name, narrow(v, data_type, narrowing)), x))

    def flush(self) -> None:
        for write, x in self.pending:
            write(x)

    def read(self, name: str) -> Value:
        """The elements as they are stored."""
        raise NotImplementedError

    def write(self, name: str, stored: Value) -> None:
        raise NotImplementedError

    def kept(self) -> Pointer:
        """Where this step's values wait between passes."""
        raise NotImplementedError

    def __getitem__(self, per_row: Value) -> Value:
        """For each element here, its row's value, which must have been computed before the pass."""
        raise NotImplementedError

    def visible(self, x: Value, fill: float) -> Value:
        """x within the rows' limits, `fill` beyond them."""
        raise NotImplementedError


Body = Callable[[Step], Value]


class Rows:
    """Iterating gives the groups of rows. A per-row value has one lane for each row of a group.

    `max`, `sums` and `each` are passes over the group's elements.
    """

    start: Value
    stop: Value
    """The present group's rows within their plane."""

    def __init__(self, frame: Frame, layout: RowLayout) -> None:
        self.frame = frame
        self.layout = layout
        self.vector = frame.vector(layout.real)
        self.lanes = self.vector.lanes
        self.length = frame.integer("length")
        self.tensors = {
            spec[0]: Tensor(frame, number, self.vector, spec)
            for number, spec in enumerate(layout.tensors)
        }
        self.limits: Value | None = None
        self._passes = 0

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator["Rows"]:
        raise NotImplementedError

    def _planes(self, first: Value, last: Value, per_plane: Value) -> Iterator[tuple[Value, Value]]:
        """Move the tensors from plane to plane, giving the range of the tasks in each."""
        tensors = self.tensors.values()
        for plane, start, stop in spans(first, last, per_plane):
            offsets = plane_offsets(self.frame, plane, [tensor.record for tensor in tensors])
            for tensor, offset in zip(tensors, offsets, strict=True):
                tensor.offset = offset
            yield start, stop

    def max(self, body: Body) -> Value:
        """Each row's largest value. A NaN may be lost."""
        (top,) = self._reduce(MAX, lambda at: [body(at)], 1, False)
        self._passes += 1
        return top

    def sums(self, body: Callable[[Step], Sequence[Value]], count: int) -> list[Value]:
        """Each row's sum of each of `count` terms. The pass hides the fetching of later data."""
        totals = self._reduce(SUM, body, count, self.layout.prefetch)
        self._passes += 1
        return totals

    def each(self, body: Callable[[Step], None], patch: Patch | None = None) -> None:
        raise NotImplementedError

    def pick(self, name: str, indices: Value) -> Value:
        """Each row's element at its s32 index. A negative index gives any value."""
        raise NotImplementedError

    def limit(self, counts: Value) -> None:
        """Only so many leading elements of each row count; see `Step.visible`."""
        self.limits = counts

    def cached(self, body: Body) -> Body:
        """`body`, computed in the present pass and, if there is room, kept for the later ones."""
        first_pass = self._passes

        def value(at: Step) -> Value:
            if self.layout.keep and self._passes != first_pass:
                return at.kept().load(parts=at.parts)
            x = body(at)
            if self.layout.keep:
                at.pending.append((lambda kept: at.kept().store(0, kept), x))
            return x

        return value

    def load(self, name: str, data_type: DataType | None = None) -> Value:
        """A per-row tensor's values, in the arithmetic type unless another is given."""
        tensor = self.tensors[name]
        buffer = self._buffer(self.tensors[name].data_type, data_type)
        for part, start, count in self._parts():
            copy_rows(tensor.row(start), tensor.row_stride, count, buffer + part * self.lanes, True)
        return buffer.load(parts=self.layout.width)

    def store(self, name: str, per_row: Value) -> None:
        tensor = self.tensors[name]
        buffer = self._buffer(self.tensors[name].data_type)
        buffer.store(0, per_row)
        for part, start, count in self._parts():
            copy_rows(
                tensor.row(start), tensor.row_stride, count, buffer + part * self.lanes, False
            )

    def counter(self, name: str) -> Value:
        """The s32 position that a "counter" operand has in each row."""
        tensor = self.tensors[name]
        lanes = constants(I32, range(self.lanes))
        return Value.join(
            (lanes + self._span(part)[0]) * tensor.row_stride + tensor.offset
            for part in range(self.layout.width)
        )

    def _start_pass(self) -> None:
        self._before_pass = builder().block

    def in_memory(self, per_row: Value) -> Pointer:
        """The lanes of a per-row value, to index in a pass. They are stored once, before it."""
        data_type = self.layout.real if per_row.element == self.vector.element else DataType.s32
        lanes = self._buffer(data_type, data_type)
        with builder().goto_block(self._before_pass):
            lanes.write(0, per_row)
        return lanes

    def _buffer(self, stored: DataType, loaded: DataType | None = None) -> Pointer:
        vector = self.vector.of(loaded) if loaded else self.vector
        return Pointer.stack(vector, self.layout.width * self.lanes, stored)

    def _parts(self) -> Iterator[tuple[Value, Value, Value]]:
        for part in loop(0, self.layout.width):
            yield part, *self._span(part)

    def _span(self, part: Operand) -> tuple[Value, Value]:
        """The first row that one vector of a per-row value stands for, and how many."""
        start = self.start + part * self.lanes
        return start, maximum(minimum(self.stop - start, self.lanes), 0)

    def _reduce(
        self,
        reduction: Reduction,
        body: Callable[[Step], Sequence[Value]],
        count: int,
        prefetch: bool,
    ) -> list[Value]:
        raise NotImplementedError
