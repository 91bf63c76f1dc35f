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
from prim.impl.vector.control import Var, loop, spans, when
from prim.impl.vector.convert import Narrowing, narrow, widen
from prim.impl.vector.emitter import F64, I32
from prim.impl.vector.lanes import Combine, concatenate, constants, cut
from prim.impl.vector.pointer import Pointer, VectorType
from prim.impl.vector.value import Operand, Value, maximum


class Tensor:
    """An operand, with its run-time strides. `start` is its first row in the present plane."""

    def __init__(self, frame: Frame, number: int, vector: VectorType, *spec: str) -> None:
        self.name, data_type, self.role, self.access = spec
        self.data_type, self.record = DataType(data_type), record(frame, number)
        self.data = frame.array(self.record[geometry.SLOT], self.data_type, vector)
        self.row_stride, self.step = self.record[geometry.ROW_STRIDE], self.record[geometry.STEP]
        self.offset = self.record[geometry.OFFSET]

    def row(self, index: Operand) -> Pointer:
        """The first element of a row of the present plane."""
        return self.data + (self.offset + index * self.row_stride)


class Reduction(NamedTuple):
    combine: Combine
    identity: float


MAX = Reduction(maximum, -math.inf)
SUM = Reduction(operator.add, 0.0)


class Total:
    """Merges the partial results of a row's blocks; sums move to f64, so error does not grow."""

    def __init__(self, reduction: Reduction, shape: Value) -> None:
        self._reduction, self._shape = reduction, shape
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

    def __init__(self, rows: "Rows") -> None:
        self._rows = rows
        self._memo: dict[object, Value] = {}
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

    def kept(self, slot: int) -> Pointer:
        """Where this step's values wait between passes."""
        raise NotImplementedError

    def parts(self) -> int:
        raise NotImplementedError

    def __getitem__(self, per_row: Value) -> Value:
        """For each element here, its row's value."""
        raise NotImplementedError

    def visible(self, x: Value, fill: float) -> Value:
        """x within the rows' limits, `fill` beyond them."""
        raise NotImplementedError


Body = Callable[[Step], Value]


class Rows:
    """Iterating gives the groups of rows. A per-row value has one lane for each row of a group.

    `max`, `sums` and `each` are passes over the group's elements.
    """

    rereads_are_slow = False

    def __init__(self, frame: Frame, layout: RowLayout) -> None:
        self.frame, self.layout, self.vector = frame, layout, frame.vector(layout.real)
        self.lanes, self.length = self.vector.lanes, frame.integer("length")
        self.tensors = {
            spec[0]: Tensor(frame, number, self.vector, *spec)
            for number, spec in enumerate(layout.tensors)
        }
        self.limits: Value | None = None
        self._passes = 0

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator["Rows"]:
        raise NotImplementedError

    def _groups(self, first: Value, last: Value, per_plane: Value) -> Iterator[Value]:
        """Loop over the tasks, moving the tensors from plane to plane."""
        tensors = self.tensors.values()
        for plane, start, stop in spans(first, last, per_plane):
            offsets = plane_offsets(self.frame, plane, [tensor.record for tensor in tensors])
            for tensor, offset in zip(tensors, offsets, strict=True):
                tensor.offset = offset
            yield from loop(start, stop)

    def max(self, body: Body) -> Value:
        """Each row's largest value. A NaN may be lost."""
        (top,) = self._reduce(MAX, lambda at: [body(at)], 1, False)
        self._passes += 1
        return top

    def sums(self, body: Callable[[Step], Sequence[Value]], count: int) -> list[Value]:
        """Each row's sum of each of `count` terms. The pass hides the fetching of later data."""
        totals = self._reduce(SUM, body, count, True)
        self._passes += 1
        return totals

    def each(self, body: Callable[[Step], None]) -> None:
        raise NotImplementedError

    def limit(self, counts: Value) -> None:
        """Only so many leading elements of each row count; see `Step.visible`."""
        self.limits = counts

    def cached(self, body: Body, *, cheap: bool = False, slot: int = 0) -> Body:
        """`body`, computed in the first pass that asks and, if there is room, kept for the rest.

        A later value in the same slot replaces it. A cheap one is kept only where reading the
        tensors again would miss the cache.
        """
        keeps = self.layout.keep and (self.rereads_are_slow or not cheap)
        computed_in: list[int] = []

        def value(at: Step) -> Value:
            computed_in.append(self._passes)
            if body not in at._memo:
                if keeps and computed_in[0] != self._passes:
                    at._memo[body] = at.kept(slot).load(parts=at.parts())
                else:
                    at._memo[body] = body(at)
                    if keeps:
                        at.pending.append((lambda x: at.kept(slot).store(0, x), at._memo[body]))
            return at._memo[body]

        return value

    def load(self, name: str, data_type: DataType | None = None) -> Value:
        """A per-row tensor's values, in the arithmetic type unless another is given."""
        tensor, buffer = self.tensors[name], self._buffer(self.tensors[name].data_type, data_type)
        for part, start, count in self._parts():
            copy_rows(tensor.row(start), tensor.row_stride, count, buffer + part * self.lanes, True)
        return buffer.load(parts=self.layout.width)

    def store(self, name: str, per_row: Value) -> None:
        tensor, buffer = self.tensors[name], self._buffer(self.tensors[name].data_type)
        buffer.store(0, per_row)
        for part, start, count in self._parts():
            copy_rows(
                tensor.row(start), tensor.row_stride, count, buffer + part * self.lanes, False
            )

    def counter(self, name: str) -> Value:
        """The s32 position that a "counter" operand has in each row."""
        tensor, lanes = self.tensors[name], constants(I32, range(self.lanes))
        return Value.join(
            (lanes + self._span(part)[0]) * tensor.row_stride + tensor.offset
            for part in range(self.layout.width)
        )

    def pick(self, name: str, indices: Value) -> Value:
        """Each row's element at its s32 index. A negative index gives any value."""
        buffer = self._buffer(self.tensors[name].data_type)
        for lane, element, _ in self._elements(name, maximum(indices, 0)):
            buffer.write(lane, element.read(0, 0))
        return buffer.load(parts=self.layout.width)

    def put(self, name: str, indices: Value, per_row: Value) -> None:
        """Replace each row's element at its index, unless that is negative."""
        buffer = self._buffer(self.tensors[name].data_type)
        buffer.store(0, per_row, narrowing=Narrowing.MAY_FLUSH)
        for lane, element, index in self._elements(name, indices):
            with when(index >= 0, likely=True):
                element.write(0, buffer.read(lane, 0))

    def _elements(self, name: str, indices: Value) -> Iterator[tuple[Value, Pointer, Value]]:
        stored = self._buffer(DataType.s32, DataType.s64)
        stored.write(0, indices)
        for part, start, count in self._parts():
            for row in loop(0, count):
                lane = part * self.lanes + row
                index = stored[lane]
                yield lane, self._element(self.tensors[name], start + row, lane, index), index

    def _buffer(self, stored: DataType, loaded: DataType | None = None) -> Pointer:
        vector = self.vector.of(loaded) if loaded else self.vector
        return Pointer.stack(vector, self.layout.width * self.lanes, stored)

    def _parts(self) -> Iterator[tuple[Value, Value, Value]]:
        for part in loop(0, self.layout.width):
            yield part, *self._span(part)

    def _span(self, part: Operand) -> tuple[Value, Value]:
        """The first row that one vector of a per-row value stands for, and how many."""
        raise NotImplementedError

    def _element(self, tensor: Tensor, row: Value, lane: Value, index: Value) -> Pointer:
        return tensor.row(row) + index * tensor.step

    def _reduce(
        self,
        reduction: Reduction,
        body: Callable[[Step], Sequence[Value]],
        count: int,
        prefetch: bool,
    ) -> list[Value]:
        raise NotImplementedError
