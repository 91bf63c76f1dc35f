"""One row in the walk along rows, and one step along it."""

import enum

from prim.codegen.planning.geometry import SEGMENT_STRIDE
from prim.codegen.planning.tensors import Access, Role
from prim.codegen.rows.base import Rows, Step
from prim.codegen.rows.layout import Keep
from prim.codegen.vector.control import loop
from prim.codegen.vector.emitter import I64
from prim.codegen.vector.pointer import Pointer, copy_elements
from prim.codegen.vector.value import Value, ValueLike, as_value, maximum, minimum, where
from prim.codegen.vector.widths import UNROLL


class Row:
    """Whole vectors up to the row's limit, and then a *tail* that overlaps them as it must."""

    def __init__(self, rows: Rows, number: Value) -> None:
        self.rows = rows
        self.number = number
        """Its place in the group."""
        self.limit = rows.length
        if rows.limits is not None:
            self.limit = minimum(maximum(self.own(rows.limits).to(I64), 0), rows.length)
        self.whole = self.limit & -rows.lanes
        self.has_tail = rows.share.is_last & (self.whole < rows.length)
        self.tail_start = minimum(self.whole, rows.length - rows.lanes)

    def own(self, per_row: Value) -> Value:
        """This row's lane of a per-row value, as a scalar."""
        return self.rows.in_memory(per_row)[self.number]

    def element(self, name: str, index: ValueLike) -> Pointer:
        """The element at `index`. Unless the tensor is segmented, the next ones follow from it."""
        tensor = self.rows.tensors[name]
        row = self.rows.start + self.number
        if tensor.access is not Access.SEGMENTED:
            return tensor.along(row) + index
        first = tensor.row(row)
        segment = self.rows.frame.integer("segment")
        jumps = as_value(index) // segment * tensor.record[SEGMENT_STRIDE]
        return first + (jumps + as_value(index) % segment * tensor.step)

    def prefetch(self, position: Value) -> None:
        """The inputs of a later group, and the outputs of this one."""
        rows = self.rows
        for name, tensor in rows.tensors.items():
            if tensor.access is not Access.UNIT or name == rows.layout.streamed:
                continue
            if tensor.role is Role.IN:
                later = position + rows.frame.integer("ahead") * tensor.row_stride
                self.element(name, later).prefetch(count=UNROLL * rows.lanes)
            elif tensor.role is Role.OUT:
                self.element(name, position).prefetch(count=UNROLL * rows.lanes)


class Place(enum.Enum):
    """Where in its row a step is."""

    INSIDE = enum.auto()
    TAIL = enum.auto()
    BEYOND_LIMIT = enum.auto()


class AlongStep(Step):
    """Neighbouring vectors of one row. With `streams`, its stores skip the cache."""

    def __init__(
        self,
        row: Row,
        position: Value,
        parts: int = 1,
        place: Place = Place.INSIDE,
        streams: bool = False,
    ) -> None:
        super().__init__(row.rows, parts)
        self._row = row
        self._position = position
        self._place = place
        self._streams = streams

    def _read(self, name: str) -> Value:
        lanes = self._rows.lanes
        if self._rows.tensors[name].access is Access.SEGMENTED:
            here = self._gathered(name)
            for lane in loop(0, self.parts * lanes):
                here.write(lane, self._row.element(name, self._position + lane).read(0, 0))
        else:
            here = self._row.element(name, self._position)
        return Value.join(here.read(part * lanes, lanes) for part in range(self.parts))

    def write(self, name: str, stored: Value) -> None:
        if self._rows.tensors[name].access is Access.SEGMENTED:
            gathered = self._gathered(name)
            gathered.write(0, stored)
            for lane in loop(0, self.parts * self._rows.lanes):
                self._row.element(name, self._position + lane).write(0, gathered.read(lane, 0))
            return
        streams = self._streams and name == self._rows.layout.streamed
        self._row.element(name, self._position).write(0, stored, streaming=streams)

    def _gathered(self, name: str) -> Pointer:
        rows = self._rows
        return Pointer.stack(rows.vector, self.parts * rows.lanes, rows.tensors[name].data_type)

    def kept(self, which: int) -> Pointer:
        rows = self._rows
        declared = rows.contract.declared
        if rows.layout.keep is Keep.OUTPUT:
            return self._row.element(declared.keep_in, self._position)
        first = rows.scratch("kept", self._row.number * declared.kept + which)
        if self._place is Place.TAIL and not rows.layout.streamed:
            # A load that straddles two recent stores stalls, so the tail has a vector of its own.
            return first + self._row.whole
        return first + self._position

    def __getitem__(self, per_row: Value) -> Value:
        return self.full(self._row.own(per_row))

    def visible(self, x: Value, fill: float) -> Value:
        if self._place is Place.BEYOND_LIMIT:
            return x.like(fill)
        if self._place is Place.TAIL and self._rows.limits is not None:
            return where(self._rows.vector.first(self._row.limit - self._position), x, fill)
        return x


class PartialStep(AlongStep):
    """One vector within the row, which stores only the `count` elements from `position` on."""

    def __init__(self, row: Row, position: Value, count: Value) -> None:
        super().__init__(row, minimum(position, row.rows.length - row.rows.lanes))
        self._first = position
        self._count = count

    def write(self, name: str, stored: Value) -> None:
        lanes = self._gathered(name)
        lanes.write(0, stored)
        wanted = lanes + (self._first - self._position)
        copy_elements(wanted, self._row.element(name, self._first), self._count)
