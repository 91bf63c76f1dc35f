"""What a row kernel is written against: a group of rows, and one step of a pass over it."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prim.codegen.compiler.frame import Frame, number
from prim.codegen.planning.records import Tensor, move_to_plane, scratch_slot, tensors_of
from prim.codegen.planning.tensors import Role
from prim.codegen.rows.contract import Contract
from prim.codegen.rows.layout import Keep, Passes, RowLayout
from prim.codegen.rows.reductions import MAX, SUM, Reduction
from prim.codegen.rows.share import Share
from prim.codegen.rows.staging import copy_rows
from prim.codegen.vector.control import loop, spans, when
from prim.codegen.vector.convert import Narrowing, narrow, widen
from prim.codegen.vector.emitter import I32, builder
from prim.codegen.vector.lanes import constants
from prim.codegen.vector.pointer import Pointer
from prim.codegen.vector.value import Value, ValueLike, maximum, minimum
from prim.codegen.vector.widths import UNROLL
from prim.desc.data_type import DataType


class Patch(NamedTuple):
    """In an output, each row's element at its s32 index is to be this value. -1 is no index."""

    name: str
    indices: Value
    values: Value


class Store(NamedTuple):
    write: Callable[[Value], None]
    value: Value


class Part(NamedTuple):
    """The rows that one vector of a per-row value stands for."""

    number: ValueLike
    start: Value
    rows: Value


class Step:
    """Some vectors' worth of elements in one pass. Its stores happen after all its loads."""

    def __init__(self, rows: "Rows", parts: int) -> None:
        self._rows = rows
        self.parts = parts
        self.pending: list[Store] = []
        self.computed: dict[int, Value] = {}
        """The kept values that this step has needed so far, by their indices."""

    def load(self, name: str) -> Value:
        """The tensor's elements here, in the arithmetic type."""
        data_type = self._rows.tensors[name].data_type
        return widen(self.read(name), data_type, self._rows.vector.element)

    def is_true(self, name: str) -> Value:
        return self.read(name).to(I32, signed=False) != 0

    def read(self, name: str) -> Value:
        """The elements as they are stored."""
        self._rows.contract.read(self._rows.tensors[name].spec)
        return self._read(name)

    def store(self, name: str, x: Value, narrowing: Narrowing = Narrowing.MAY_FLUSH) -> None:
        data_type = self._rows.tensors[name].data_type
        self.pending.append(Store(lambda y: self.write(name, narrow(y, data_type, narrowing)), x))

    def add(self, name: str, x: Value) -> None:
        """Add to a SUM tensor's elements here."""
        self.store(name, self.load(name) + x)

    def full(self, scalar: ValueLike) -> Value:
        """`scalar` for each element here."""
        return self._rows.vector.full(scalar, self.parts)

    def flush(self) -> None:
        for store in self.pending:
            store.write(store.value)

    def _read(self, name: str) -> Value:
        raise NotImplementedError

    def write(self, name: str, stored: Value) -> None:
        """Store elements at once, and without converting them."""
        raise NotImplementedError

    def kept(self, which: int) -> Pointer:
        """Where this step's part of a kept value waits between passes."""
        raise NotImplementedError

    def __getitem__(self, per_row: Value) -> Value:
        """For each element here, its row's value, which must have been computed before the pass."""
        raise NotImplementedError

    def visible(self, x: Value, fill: float) -> Value:
        """x within the rows' limits, `fill` beyond them."""
        raise NotImplementedError


Term = Callable[[Step], Value]
Terms = Callable[[Step], Sequence[Value]]
Visit = Callable[[Step], None]
Body = Callable[["Rows"], None]


class Rows:
    """A group of rows. A *per-row value* is a vector with one lane for each of them.

    `max`, `sum`, `reduce` and `each` are passes over the group's elements.
    """

    start: Value
    stop: Value
    """The present group's rows within their plane."""

    def __init__(self, frame: Frame, layout: RowLayout, passes: Passes) -> None:
        self.frame = frame
        self.layout = layout
        self.contract = Contract(passes)
        self.vector = frame.vector(layout.real)
        self.lanes = self.vector.lanes
        self.length = frame.integer("length")
        self.share = Share(frame, layout.long)
        self.tensors = tensors_of(frame, self.vector, layout.tensors)
        self.limits: Value | None = None

    def max(self, term: Term) -> Value:
        """Each row's largest value. A NaN may be lost."""
        (row_max,) = self.reduce(lambda at: [term(at)], [MAX])
        return row_max

    def sum(self, term: Term) -> Value:
        (total,) = self.reduce(lambda at: [term(at)], [SUM])
        return total

    def reduce(
        self, terms: Terms, reductions: Sequence[Reduction], only: Value | None = None
    ) -> list[Value]:
        """One pass that combines each of the terms, over each row, with its own reduction.

        With a per-row condition as `only`, the other rows may be skipped, and get any result.
        """
        results = self._reduce(terms, reductions, only)
        self.contract.reduced(len(reductions))
        return results

    def each(self, visit: Visit, patch: Patch | None = None) -> None:
        """The last pass, which stores the outputs."""
        self._each(visit, patch)
        self.contract.wrote()

    def pick(self, name: str, indices: Value) -> Value:
        """Each row's element at its s32 index. A negative index gives any value."""
        which = self.contract.pick()
        if not self.layout.long or not self.contract.declared.reductions:
            return self._pick(name, indices)
        # In the later phases of shared rows the element may have been overwritten.
        saved = self.scratch("picked", which)
        with when(self.share.runs(0)):
            saved.store(0, self._pick(name, indices))
        return saved.load(parts=self.layout.width)

    def limit(self, counts: Value) -> None:
        """Only so many leading elements of each row count; see `Step.visible`."""
        self.contract.limit()
        self.limits = counts

    def cached(self, term: Term) -> Term:
        """`term`, computed in the next pass and, if there is room, kept for the later ones."""
        which = self.contract.keep()
        first_pass = self.contract.passes_done

        def value(at: Step) -> Value:
            if which not in at.computed:
                at.computed[which] = compute(at)
            return at.computed[which]

        def compute(at: Step) -> Value:
            has_room = self.layout.keep is not Keep.NOWHERE
            if self.contract.passes_done == first_pass:
                x = term(at)
                if has_room:
                    at.pending.append(Store(lambda kept: at.kept(which).store(0, kept), x))
                return x
            if has_room:
                return at.kept(which).load(parts=at.parts)
            with self.contract.nothing_kept():
                return term(at)

        return value

    def number(self, name: str) -> Value:
        """One of the launch's numbers, as an f64 scalar."""
        return number(self.frame, name)

    def full(self, scalar: ValueLike) -> Value:
        """The per-row value that is the same for every row."""
        return self.vector.full(scalar, self.layout.width)

    def load(self, name: str, data_type: DataType | None = None) -> Value:
        """A ROW tensor's values, in the arithmetic type unless another is given."""
        tensor = self.tensors[name]
        buffer = self.buffer(tensor.data_type, data_type)
        self._copy_per_row(tensor, buffer, inward=True)
        return buffer.load(parts=self.layout.width)

    def store(self, name: str, per_row: Value) -> None:
        tensor = self.tensors[name]
        buffer = self.buffer(tensor.data_type)
        buffer.store(0, per_row)
        self._copy_per_row(tensor, buffer, inward=False)

    def counter(self, name: str) -> Value:
        """The s32 value that a COUNTER has in each row."""
        tensor = self.tensors[name]
        lanes = constants(I32, range(self.lanes))
        return Value.join(
            (lanes + self.part(part).start) * tensor.row_stride + tensor.offset
            for part in range(self.layout.width)
        )

    # The rest is for the walkers.

    def walk(self, body: Body) -> None:
        """Emit the loop over this thread's groups, with `body` for each."""
        raise NotImplementedError

    def _reduce(
        self, terms: Terms, reductions: Sequence[Reduction], only: Value | None
    ) -> list[Value]:
        raise NotImplementedError

    def _each(self, visit: Visit, patch: Patch | None) -> None:
        raise NotImplementedError

    def _pick(self, name: str, indices: Value) -> Value:
        raise NotImplementedError

    def planes(self, groups_per_plane: Value) -> Iterator[tuple[Value, Value]]:
        """Move the tensors from plane to plane, giving this thread's range of groups in each."""
        tensors = self.tensors.values()
        sums = [tensor for tensor in tensors if tensor.role is Role.SUM]
        first, last = self.share.first_group, self.share.last_group
        if sums:  # the tasks are whole planes
            first, last = first * groups_per_plane, last * groups_per_plane
        for plane, start, stop in spans(first, last, groups_per_plane):
            move_to_plane(self.frame, plane, tensors)
            for tensor in sums:  # its row is padded to whole steps
                for position in loop(0, self.length, UNROLL * self.lanes):
                    tensor.row(0).store(position, self.vector.full(0.0, UNROLL))
            yield start, stop

    def scratch(self, region: str, slot: ValueLike, data_type: DataType | None = None) -> Pointer:
        data_type = data_type or self.layout.real
        return scratch_slot(self.frame, self.share.area, region, slot, data_type, self.vector)

    def start_pass(self) -> None:
        self._before_pass = builder().block

    def in_memory(self, per_row: Value) -> Pointer:
        """The lanes of a per-row value, to index in a pass. They are stored once, before it."""
        data_type = self.layout.real if per_row.element == self.vector.element else DataType.s32
        lanes = self.buffer(data_type, data_type)
        with builder().goto_block(self._before_pass):
            lanes.write(0, per_row)
        return lanes

    def buffer(self, stored: DataType, loaded: DataType | None = None) -> Pointer:
        """Room on the stack for a per-row value."""
        vector = self.vector.of(loaded) if loaded else self.vector
        return Pointer.stack(vector, self.layout.width * self.lanes, stored)

    def part(self, number: ValueLike) -> Part:
        start = self.start + number * self.lanes
        return Part(number, start, maximum(minimum(self.stop - start, self.lanes), 0))

    def parts(self) -> Iterator[Part]:
        return map(self.part, loop(0, self.layout.width))

    def _copy_per_row(self, tensor: Tensor, buffer: Pointer, inward: bool) -> None:
        for part in self.parts():
            lanes = buffer + part.number * self.lanes
            copy_rows(tensor.row(part.start), tensor.row_stride, part.rows, lanes, inward)
